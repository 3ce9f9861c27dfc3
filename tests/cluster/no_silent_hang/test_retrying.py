"""Jobs that have worked ride out trouble, and a request that can never be served says so."""

import re
import shutil
from pathlib import Path

import pytest
from cells import wait_until
from helpers import is_alive, keeper_of, names, states, stays

from dask_drmaa import SubmissionError, WorkerStartError
from dask_drmaa.backends.keeper.client import KeeperClient
from dask_drmaa.jobscript.files import ClusterFiles

pytestmark = pytest.mark.on("gridengine", "slurms", "pbs")


def lose_the_worker(system, cluster):
    """Returns when it has gone."""
    [lost] = names(cluster)
    system.cell.cancel(lost)
    wait_until(lambda: lost not in names(cluster))


@pytest.mark.core
def test_a_job_is_replaced_after_a_spell_of_refusals(system, warned):
    cluster, client = system.running(1)
    with system.cell.closed():
        lose_the_worker(system, cluster)
        future = client.submit(abs, -1)
        wait_until(lambda: warned("Trying again for up to 0:30:00"))
        stays(lambda: future.status == "pending", 8)
    assert future.result(90) == 1
    assert len(warned("refused")) == 1


def test_tasks_wait_out_a_spell_of_failed_starts(system, warned):
    cluster, client = system.running(1, job_script_prologue="test ! -e broken")
    Path("broken").touch()
    lose_the_worker(system, cluster)
    future = client.submit(abs, -1)
    wait_until(lambda: sum(job.exit_status == 1 for job in cluster.jobs.values()) > 3, 90)
    Path("broken").unlink()
    assert future.result(90) == 1
    [warning] = warned("never connected")
    assert "Trying again" in warning


@pytest.mark.on("slurm")
@pytest.mark.parametrize("error", [SubmissionError, WorkerStartError])
def test_it_gives_up_with_the_cause_after_the_retry_timeout(system, error):
    cluster, client = system.running(1, job_script_prologue="test ! -e broken", retry_timeout=6)
    Path("broken").touch()
    cause = "exit status 1"
    if error is SubmissionError:
        cause = "inactive or drain"
        system.stack.enter_context(system.cell.closed())
    lose_the_worker(system, cluster)
    with pytest.raises(error, match=r"tried for 0:00:06 \(retry_timeout=") as raised:
        client.submit(abs, -1).result(90)
    assert cause in str(raised.value)


@pytest.mark.on("slurm")
def test_a_changed_template_has_never_worked_and_fails_fast(system):
    cluster, _ = system.running(1)
    cluster.template["nativeSpecification"] = "-p mian"
    cluster.scale(2)
    with pytest.raises(SubmissionError, match=r"(?s)Invalid partition.*all\.q.*other\.q"):
        cluster.wait_for_workers(2, timeout=60)


@pytest.mark.on("slurms")
def test_a_closed_queue_is_no_error_for_the_first_job_either(system, warned):
    with system.cell.closed():
        cluster = system.cluster(n_workers=1)
        wait_until(lambda: warned("Trying again"))
    cluster.wait_for_workers(1, timeout=90)


def test_a_deleted_log_directory_is_made_again(system, warned):
    cluster, _ = system.running(1)
    shutil.rmtree("dask-logs")
    cluster.scale(2)
    cluster.wait_for_workers(2, timeout=90)
    with system.cell.full():  # and so it is for a job that is already queued
        cluster.start_workers()
        shutil.rmtree("dask-logs")
        wait_until(lambda: list(Path().glob("dask-logs/*/private/*job.sh")))
    cluster.wait_for_workers(3, timeout=90)
    assert (len(cluster.jobs), warned()) == (3, [])
    assert [each.stat().st_mode & 0o777 for each in Path().glob("dask-logs/*/private")] == [0o700]


@pytest.mark.on("slurm")
def test_an_error_of_the_file_system_is_tried_again(system, monkeypatch):
    errors = [OSError(116, "Stale file handle")] * 2

    def store(self, files, real=ClusterFiles.store):
        if errors:
            raise errors.pop()
        real(self, files)

    monkeypatch.setattr(ClusterFiles, "store", store)
    system.running(1)
    assert not errors


@pytest.mark.on("slurm")
def test_a_keeper_that_cannot_be_started_is_tried_again(system, monkeypatch):
    errors = [OSError(11, "Resource temporarily unavailable")]

    def start(self, real=KeeperClient._start):
        if errors:
            raise errors.pop()
        return real(self)

    cluster = system.cluster()
    monkeypatch.setattr(KeeperClient, "_start", start)
    (keeper := keeper_of()).kill()
    wait_until(lambda: not is_alive(keeper))
    cluster.scale(1)
    cluster.wait_for_workers(1, timeout=90)
    assert not errors


@pytest.mark.parametrize(
    ("request_", "limit"),
    [
        ({"cores": 128}, r"all\.q: 32 (cores|slots)|workq: ncpus=32"),
        ({"cores": 128, "memory": "1GiB"}, r"all\.q: 32 (cores|slots)|workq: ncpus=32"),
        ({"memory": "100TiB"}, r"all\.q: .* \d+ MiB|workq: .*mem=64000mb"),
        ({"walltime": "11m", "memory": "1GiB"}, r"(all\.q: .*time limit |walltime=)(0*:)?10:00"),
    ],
    ids=str,
)
def test_a_request_that_can_never_be_served_raises_with_the_limit(system, request_, limit):
    with system.cell.longest_time(10):
        cluster = system.cluster(**request_, n_workers=2)
        future = system.client(cluster).submit(abs, -1)
        for wait in (lambda: cluster.wait_for_workers(1, timeout=60), lambda: future.result(60)):
            with pytest.raises(SubmissionError, match=limit):
                wait()
    wait_until(lambda: not system.queue())
    assert len(cluster.jobs) <= 2


@pytest.mark.on("slurm")
def test_a_partitions_own_limit_is_named_beside_the_request(system):
    with system.cell.partition(MaxCPUsPerNode=4), pytest.raises(SubmissionError) as raised:
        system.cluster(cores=8, n_workers=1).wait_for_workers(1, timeout=60)
    assert re.search(r"(?s)all\.q: [^\n]*MaxCPUsPerNode=4.*--cpus-per-task=8", str(raised.value))


@pytest.mark.on("slurm")
def test_a_script_that_is_too_large_for_sbatch_is_refused_at_once(system):
    with pytest.raises(ValueError, match="less than 4 MiB"):
        system.cluster(job_script_prologue="#" * 5 * 10**6)


@pytest.mark.on("gridengine")
def test_a_job_that_grid_engine_did_not_check_may_still_wait(system, warned):
    with system.cell.full():
        cluster = system.cluster(cores=2, memory="1GiB", walltime="1h", n_workers=1)
        wait_until(lambda: any(job.detail for job in cluster.workers.values()))
        assert (states(cluster), warned()) == (["queued"], [])
    cluster.wait_for_workers(1, timeout=90)


@pytest.mark.on("slurms")
def test_a_sites_own_refusal_is_final_whatever_it_advises(system, monkeypatch):
    plugin = """
        function slurm_job_modify() return slurm.SUCCESS end
        function slurm_job_submit()
            slurm.log_user("give --account and try again") return slurm.ERROR
        end
    """
    with type(system.cell)(plugin) as cell:
        monkeypatch.setenv("SLURM_CONF", cell.env["SLURM_CONF"])
        with system.cluster(n_workers=1) as cluster, pytest.raises(SubmissionError) as raised:
            cluster.wait_for_workers(1, timeout=60)
    assert "give --account" in str(raised.value)


@pytest.mark.on("gridengine", "slurm")
@pytest.mark.parametrize("whose", ["user", "site"])
def test_an_error_finds_the_log_wherever_options_put_it(system, commands, tmp_path, whose):
    Path("elsewhere").mkdir()
    native = "-e elsewhere/%x-%j-%N" if system.name == "slurm" else f"-e {tmp_path}/elsewhere"
    if whose == "site":
        commands("sbatch", f'exec $real "${{@:1:$#-1}}" {native} "${{@: -1}}"')
        native = "" if system.name == "slurm" else "-j y"
    failing = "echo no such module >&2; exit 4"
    cluster = system.cluster(job_extra_directives=native, job_script_prologue=failing, n_workers=1)
    with pytest.raises(WorkerStartError, match=r"(?s)End of \S+:.*no such module") as raised:
        cluster.wait_for_workers(1, timeout=120)
    assert "wrote nothing" not in str(raised.value)
    assert all("no such module" in Path(job.stderr).read_text() for job in cluster.jobs.values())
