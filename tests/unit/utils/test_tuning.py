"""A worker reuses freed buffers only while it has room, and soon gives them back."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import resource, sys, time, psutil
from dask_drmaa.utils import tuning

def faults():
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt

def megabytes():
    return psutil.Process().memory_info().rss / 1e6

tuning.reuse_buffers(int(sys.argv[1]))
time.sleep(1)
before = faults()
for _ in range(1000):
    b"x" * 1_000_000
print("reused" if faults() - before < 100_000 else "returned")

before = megabytes()
pairs = [(b"x" * 1_000_000, b"x" * 1000) for _ in range(200)]
pairs = [small for _, small in pairs]  # these keep the heap from shrinking
while megabytes() > before + 20:
    time.sleep(0.1)
"""


@pytest.mark.parametrize(
    ("limit", "threshold", "outcome"),
    [(10**10, "65536", "reused"), (10**7, "65536", "returned"), (10**10, "0", "returned")],
)
def test_buffers_are_reused_unless_memory_is_short_or_the_user_has_chosen(
    limit, threshold, outcome
):
    env = {**os.environ, "MALLOC_TRIM_THRESHOLD_": threshold}
    command = [sys.executable, "-c", PROGRAM, str(limit)]
    assert subprocess.check_output(command, env=env, text=True, timeout=60).strip() == outcome
