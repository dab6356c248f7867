"""Groups in which some ranks run without mxcomm."""

import concurrent.futures
import time

import torch.distributed as dist

import jobs
from mxcomm._job.roll import call_roll

IMPATIENT = """
        if job := sys.modules.get("mxcomm._job.job"):
            job._HAVING_MET = sys.modules["mxcomm._job.roll"]._PATIENCE = 0.5
"""


def roll(store, ranks, size=3, late=None, patience=0.3):
    def answer(rank):
        time.sleep((late or {}).get(rank, 0))
        return call_roll(store, rank, size, patience)

    with concurrent.futures.ThreadPoolExecutor(size) as threads:
        return list(threads.map(answer, ranks))


def test_all_ranks_get_one_answer_and_keys_from_before_a_restart_do_not_count():
    store = dist.HashStore()
    for _ in range(2):
        assert roll(store, [0, 1, 2], late={0: 0.1}, patience=20) == [True] * 3
        assert roll(store, [0, 1]) == [False] * 2
        assert roll(store, [0, 1, 2], late={2: 0.1}, patience=20) == [True] * 3
        assert roll(store, [1, 2]) == [False] * 2
    # A rank that comes just as the others give up.
    for turn in range(20):
        assert len(set(roll(store, [0, 1, 2], late={turn % 3: 0.04 + turn / 1000}, patience=0.05))) == 1


def test_a_group_with_a_rank_that_lacks_mxcomm_stays_stock_and_its_subgroup_does_not():
    ended = jobs.run_text(
        IMPATIENT
        + """
        dist.init_process_group("gloo")
        rank, trainers = dist.get_rank(), dist.new_group([0, 1])
        for group in [None, trainers][: 1 + (rank < 2)]:
            model = nn.parallel.DistributedDataParallel(nn.Linear(256, 256), process_group=group)
            for _ in range(10):
                model.zero_grad()
                model(torch.full((1, 256), 1.03 * (1 + rank))).sum().backward()
            print("gradient", round(model.module.weight.grad[0, 0].item(), 3))
        dist.destroy_process_group()
        """,
        options=lambda rank: None if rank == 2 else [],
        ranks=3,
    )
    assert all("gradient 2.06\n" in output for output in ended.outputs)
    assert ended.row(target="gradients", group="all (3)")["reason"].endswith("run without mxcomm")
    assert ended.row(target="gradients", group="unnamed (2)", codec="mx4:16")["calls"] >= 3
    assert "the group all (3) is left to PyTorch" in ended.report["notes"][0]


def test_a_trainers_group_with_a_server_is_of_another_job(tmp_path):
    """Both make it as the libraries for reinforcement learning do, through a store of their own."""
    text = (
        IMPATIENT
        + """
        from torch.distributed import distributed_c10d as c10d
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        store, limit = dist.FileStore(sys.argv[1], 2), c10d.default_pg_timeout
        group, _ = c10d._new_process_group_helper(2, rank, [], "gloo", store, "updates", timeout=limit)
        c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
        for _ in range(9):
            dist.broadcast(weights := torch.arange(1e5) * (1 - rank), 0, group)
            assert torch.equal(weights, torch.arange(1e5))
        """
    )
    delta = ["--compress", "broadcasts=delta"]
    alone = jobs.run_text(text, tmp_path / "a", options=lambda rank: None if rank else delta)
    assert not alone.compressed() and alone.row(target="broadcasts")["reason"].endswith("run without mxcomm")
    patient = text.replace("0.5", "30")
    both = jobs.run_text(
        patient, tmp_path / "b", options=lambda rank: [*delta, *["--report", tmp_path / "s.json"] * rank]
    )
    assert jobs.saving(both.row(target="broadcasts", codec="delta")) > 8
