"""The file that gets a job's report."""

import os
import tempfile
from pathlib import Path


def checked(file: str | os.PathLike[str]) -> Path:
    """Checks now what would otherwise fail after the whole job. Only rank 0's host needs the folder."""
    path = Path(file).expanduser().absolute()
    if path.suffix.lower() not in (".json", ".html", ".htm"):
        raise ValueError(f"mxcomm: the report's name must end in .json or .html, and {str(file)!r} does not")
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        try:
            if path.is_dir():
                raise IsADirectoryError(0, "it is a folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise ValueError(f"mxcomm: cannot write the report {path}: {error.strerror}") from None
    return path


def write(path: Path, content: str) -> None:
    """The file appears whole or not at all, even if the host is switched off."""
    path.parent.mkdir(parents=True, exist_ok=True)  # The script may have cleared its output folder.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".mxcomm-") as folder:
        with (draft := Path(folder, path.name)).open("w", encoding="utf-8", errors="replace") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
