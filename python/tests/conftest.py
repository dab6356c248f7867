import shutil
import subprocess

import pytest

pytest.register_assert_rewrite("support")

import support  # noqa: E402


def pytest_sessionstart():
    # Without Go, the tests use a library that was built elsewhere.
    if shutil.which("go"):
        command = [
            "go",
            "build",
            "-buildvcs=false",
            "-buildmode=c-shared",
            "-o",
            "python/mxcomm/libmxcomm.so",
        ]
        subprocess.run([*command, "./cmd/libmxcomm"], cwd=support.ROOT, check=True)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(2).run(function, *args)` calls a module-level function on two ranks that tests share.

    `ranks.close()` ends them all, to make room for a large job.
    """
    jobs = {}

    def get(size, backend="gloo"):
        if (size, backend) not in jobs or not jobs[size, backend].processes:
            jobs[size, backend] = support.Ranks(size, backend)
        return jobs[size, backend]

    def close():
        while jobs:
            jobs.popitem()[1].close()

    get.close = close
    yield get
    close()


@pytest.fixture(autouse=True)
def _fresh_state():
    support.reset()
