"""Text from logs, tasks and batch systems reaches a terminal without its control codes."""

import sys

import pytest

from dask_drmaa import SubmissionError, WorkerStartError

CODES = r"\033]0;title\007\033[2J\r\302\233"
SHOWN = r"\x1b]0;title\x07\x1b[2J"
FAILING = f"printf '{CODES}\\n' >&2; false"


def check(text):
    assert SHOWN in text
    assert not set(text) & set("\x1b\x07\r\x9b")


def run(system, *arguments):
    command = system.spawn(sys.executable, "-m", "dask_drmaa", *arguments)
    return "".join(command.communicate())


@pytest.mark.on("local")
def test_a_jobs_log(system):
    cluster = system.cluster(n_workers=1, job_script_prologue=[FAILING])
    with pytest.raises(WorkerStartError) as raised:
        cluster.wait_for_workers(1, timeout=90)
    check(str(raised.value))
    check("".join(cluster.get_logs().values()))


@pytest.mark.on("slurm")
def test_a_refusal(system, commands, warned):
    commands("sbatch", f"printf 'sbatch: error: Invalid account {CODES}\\n' >&2; exit 1")
    cluster = system.cluster(n_workers=1)
    with pytest.raises(SubmissionError) as raised:
        cluster.wait_for_workers(1, timeout=90)
    check(str(raised.value))
    check(run(system, "1"))


@pytest.mark.on("local+process")
def test_the_log_of_a_detached_cluster(system):
    client = system.client(system.cluster(name="night"))
    client.run_on_scheduler(lambda: print("\x1b]0;title\x07\x1b[2J\x9b", flush=True))
    check(run(system, "logs", "night"))
