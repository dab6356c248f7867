"""The three sentences with which a job's report opens, and the trial's verdict."""

from typing import Any

Report = dict[str, Any]

_OUTCOMES = {
    "faster": "The job goes on with {} compressed.",
    "slower": "The job goes on stock.",
    "within the noise": "That is within the noise, so the job goes on exact.",
    "too few steps": "The trial could time too few steps, so the job goes on exact.",
    "no traffic": "The trial has found nothing to compress so far.",
    "unfinished": "The trial has not ended.",
}


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.{0 if seconds >= 0.1 else 1}f} ms"


def lines(report: Report) -> dict[str, str]:
    return {"Coverage": _coverage(report), "Step": _step(report), "Quality": _quality(report)}


def verdict(report: Report) -> str:
    sentences = [f"mxcomm verdict: {_step(report)}", _quality(report), *repetition(report)]
    return "\n  ".join(sentences)


def repetition(report: Report) -> list[str]:
    if (options := report["step"].get("options")) is None:
        return []
    return [f"To repeat this choice with no trial: {options or 'give no option.'}"]


def _coverage(report: Report) -> str:
    place = "between hosts" if report["total"]["stock_between"] else "inside the job's one host"
    verb = "serve" if report["mode"] == "compress" else "can serve"
    sentence = f"Codecs {verb} {report['covered']:.0%} of the bytes {place}."
    if fast := sorted({row["target"] for row in report["traffic"] if row["fast_network"]}):
        sentence += (
            f" With 400 Gbit/s or more for each GPU a codec cannot pay, so {' and '.join(fast)} stay stock "
            "unless --compress names them."
        )
    return sentence


def _step(report: Report) -> str:
    step = report["step"]
    stock, compressed = step["stock_seconds"], step["compressed_seconds"]
    ending = _OUTCOMES.get(step.get("outcome"), "").format(" and ".join(step["kept"]))
    if stock and compressed:
        ratio = f"{max(stock, compressed) / min(stock, compressed):.2f} times"
        ours = f"{duration(compressed)} compressed, {ratio} {'faster' if compressed <= stock else 'slower'}"
        if step["measured"]:
            return f"A step takes {duration(stock)} stock and {ours}. {ending}"
        return f"A step takes {duration(stock)} stock. Predicted: {ours}."
    if stock:
        return f"A step takes {duration(stock)} stock. {ending or 'There is no compressed step to compare.'}"
    if compressed:
        return f"A step takes {duration(compressed)} compressed. {ending or '--trial would time stock too.'}"
    return ending if ending and step["steps"] else "No step was timed, since no optimizer took two."


def _quality(report: Report) -> str:
    quality, step, sentences = report["quality"], report["step"], []
    is_decided = "options" in step
    if (error := quality["gradient_error"]) is not None and is_decided and "gradients" not in step["kept"]:
        sentences.append(
            f"Gradients are exact since the trial, in which their relative error was {error:.3f}."
        )
    elif error is not None:
        subject = (
            "The optimizer's gradient has"
            if quality["measured"]
            else "Predicted: the optimizer's gradient gets"
        )
        near = sorted(quality["trained_at"], key=lambda run: abs(run["error"] - error))[:2]
        first, second = sorted(near, key=lambda run: run["error"])
        sentences.append(
            f"{subject} a relative error of {error:.3f}. In our runs of a small GPT, errors of "
            f"{first['error']} and {second['error']} raised the final loss by "
            f"{first['loss_increase']:.2%} and {second['loss_increase']:.2%}."
        )
    for target, once in quality["rounded"].items():
        if not is_decided or target in step["kept"]:
            verb = "would be" if report["predicted"] else "is"
            size = "" if once is None else f", with a relative error of {once:.3f} each time"
            sentences.append(f'The target "{target}" {verb} rounded{size}.')
    return " ".join(sentences) or "Nothing is rounded."
