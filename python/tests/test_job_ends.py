"""How an unchanged job starts, restarts and ends."""

import textwrap

import jobs
from mxcomm._job import store
from test_job_launch import python

STEP = """
def step():
    model = nn.parallel.DistributedDataParallel(nn.Linear(256, 256))
    model(torch.randn(4, 256)).sum().backward()
"""
GRADIENTS = {("gradients", "all_reduce", "mx4:16")}


def run(text, **options):
    return jobs.run_text(STEP + textwrap.dedent(text), **options)


def test_ranks_meet_after_a_restart_and_after_a_group_that_one_made_alone():
    script = """
        rank = int(os.environ["RANK"])
        if rank == 0:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            dist.destroy_process_group()
        keys = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        for attempt in range(2):  # The second finds the keys of the first.
            dist.init_process_group("gloo", store=dist.PrefixStore("job", keys), rank=rank, world_size=2)
            step()
            dist.barrier()
            if attempt == 0:
                for key in keys.list_keys() if rank == 0 else ():
                    if "mxcomm" not in key and key.startswith("job"):
                        keys.delete_key(key)
                dist.barrier()
            dist.destroy_process_group()
    """
    ended = run(script, env=lambda rank: {"TORCHELASTIC_RESTART_COUNT": rank})
    assert ended.compressed() == GRADIENTS and not ended.report["notes"]
    assert ended.row(target="gradients")["calls"] == 2


def test_rank_0_leaves_while_its_peer_waits_for_it():
    script = """
        import atexit
        from mxcomm._job import store

        dist.init_process_group("gloo")
        step()
        if dist.get_rank() == 0:
            store._TIME_TO_ACCOUNT = 3600
            atexit._run_exitfuncs()
            sys.exit(3)
        dist.barrier()
    """
    ended = run(script, fails=True)
    assert ended.codes[0] == 3 and store._TIME_TO_END <= 5
    assert "only 1 of 2 ranks had ended" in ended.report["notes"][0]


def test_groups_of_one_name_add_up():
    script = """
        dist.init_process_group("gloo")
        for group in [dist.new_group() for _ in range(3)]:
            for _ in range(5):
                dist.all_reduce(torch.ones(1 << 15), group=group)
    """
    row = run(script, options=["--observe"]).row(call="all_reduce")
    assert (row["calls"], row["sent_inside"]) == (15, 2 * 15 << 17)


def test_forked_ranks_and_a_call_that_nobody_waits_for(tmp_path):
    script = """
        import subprocess, mxcomm

        def join(rank, name):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/{name}", rank=rank, world_size=2)

        def train(rank):
            join(rank, "forked")
            step()
            assert mxcomm.stats()["gradients.all_reduce"].codec == "rot4"
            dist.destroy_process_group()

        if sys.argv[1:]:
            mxcomm.install(observe=True)
            join(rank := int(sys.argv[1]), "unwaited")
            dist.barrier()
            time.sleep(rank)
            dist.all_reduce(torch.ones(1 << 20), async_op=True)
        else:
            mxcomm.install({"gradients": "rot4"})
            torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
            ranks = [subprocess.Popen([sys.executable, __file__, rank]) for rank in "01"]
            print([rank.wait() for rank in ranks])
    """
    (tmp_path / "train.py").write_text(jobs.IMPORTS + STEP + textwrap.dedent(script))
    done = python(tmp_path, "train.py")
    assert (done.returncode, done.stdout) == (0, "[0, 0]\n"), done.stderr
