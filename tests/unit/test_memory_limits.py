"""A worker's memory limit follows the limits that its job was started with."""

import subprocess
import sys


def test_a_limit_for_each_slot_counts_for_all_of_a_workers_cores():
    program = "from dask_drmaa.node import memory; print(memory.limit('auto', 'ulimit', 1))"
    command = f'ulimit -m 1024; DRMAA_SLOTS=8 {sys.executable} -c "{program}"'
    assert int(subprocess.check_output(["bash", "-c", command])) == 8 * 2**20
