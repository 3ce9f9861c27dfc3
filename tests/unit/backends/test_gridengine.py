"""What the Grid Engine session keeps in memory, over more arrays than a test cell could run."""

from pathlib import Path

from dask_drmaa.backends.gridengine.session import GridEngineSession
from dask_drmaa.backends.requests import NATIVE_ARGUMENTS, ClusterTag, Submission


def test_unchecked_requests_are_forgotten_with_their_arrays(commands):
    commands("qconf", "exit 1")
    commands("qstat", "echo '<queue><job_info/></queue>'")
    session = GridEngineSession()
    submission = Submission({NATIVE_ARGUMENTS: ["-w", "n", "-l", "mem_free=1G"]}, 1, "dask-ab-1")
    for array in range(1000):
        session.submitted([f"{array}.1"], submission)
    session.poll(["999.1"], ClusterTag("dask-ab-", Path()))
    assert list(session._unchecked) == ["999"]
