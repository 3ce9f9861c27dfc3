"""A worker's memory limit follows the limits that its job was started with."""

import subprocess
import sys

PROGRAM = "from dask_drmaa.node import servers; print(servers.memory_limit('auto', 'ulimit', 1))"


def test_a_limit_for_one_slot_is_multiplied_by_the_slots_of_the_job():
    command = f'ulimit -m 1024; DRMAA_SLOTS=8 {sys.executable} -c "{PROGRAM}"'
    assert int(subprocess.check_output(["bash", "-c", command])) == 8 * 2**20


def test_a_limit_for_the_whole_job_is_divided_among_its_workers():
    command = f'ulimit -m {8 * 2**20}; DRMAA_SLOTS= {sys.executable} -c "{PROGRAM[:-3]}4))"'
    assert int(subprocess.check_output(["bash", "-c", command])) == 2 * 2**30
