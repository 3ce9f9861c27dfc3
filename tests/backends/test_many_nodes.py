"""Jobs of several nodes. Slurm has its three on one host, and the other systems have two hosts."""

import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from cells import wait_until
from distributed import get_worker
from helpers import address_of, gated, is_alive, names, node_processes, run, stopped

from dask_drmaa import SubmissionError, WorkerStartError
from dask_drmaa.jobqueue import SLURMCluster

pytestmark = pytest.mark.on("wide")

ITEMS = list(range(8))


def processes_of(cluster, client, name):
    address = address_of(cluster, name)
    return node_processes(client.run(os.getpid, workers=[address])[address])


def host_of(cluster, name):
    return cluster.scheduler.workers[address_of(cluster, name)].extra["job_host"]


def scattered(cluster, client, name):
    return client.scatter(ITEMS, workers=[address_of(cluster, name)])


@pytest.mark.on("wide", "slurm-drmaa", "local")
def test_every_node_gets_workers_and_all_that_they_need(system, warned):
    def facts():
        worker = get_worker()
        print(f"printed by {worker.name}", flush=True)
        scratch = re.match(r".*/dask-\w{6}/", worker.local_directory)[0]
        seen = (
            os.environ["GREETING"],
            os.getcwd(),
            worker.state.nthreads,
            worker.address.split(":")[0],
        )
        return worker.name, os.environ["DRMAA_NODE"], scratch, os.getppid(), seen

    nodes, sizes = system.cell.wide["nodes"], {"cores": 4, "processes": 2, "memory": "2GiB"}
    prologue = """export GREETING="it's $NAME\""""
    cluster, client = system.running(
        2 * nodes, **system.cell.wide, **sizes, env={"NAME": "a b"}, job_script_prologue=prologue
    )
    [job] = cluster.workers.values()
    assert list(system.queue()) == [job.job_id]
    rows = sorted(
        client.submit(facts, workers=[name], pure=False).result() for name in names(cluster)
    )
    assert [row[:2] for row in rows] == [
        (f"{job.job_id}-{number}", str(number // 2)) for number in range(2 * nodes)
    ]
    scratch, fork_servers = ({row[column] for row in rows} for column in (2, 3))
    assert len(scratch) == len(fork_servers) == nodes
    assert {row[4] for row in rows} == {("it's a b", os.getcwd(), 2, "drmaa")}
    assert {worker["memory_limit"] for worker in cluster.controller.workers().values()} == {2**30}
    if system.name != "local":
        assert {host_of(cluster, name) for name in names(cluster)} == set(system.cell.nodes)

    cluster.close()
    second = Path(job.stdout.replace(".out", ".node1.out")).read_text()
    assert re.findall(r"-(\d)$", second, re.MULTILINE) in (["2", "3"], ["3", "2"])
    assert (job.exit_status, warned()) in [(0, []), (None, [])]
    assert not any(map(os.path.exists, scratch))


@pytest.mark.on("slurm")
def test_each_node_deals_out_its_own_gpus_and_sizes_count_all_nodes(system):
    cluster = system.cluster(nodes=2, queue="wide.q", cores=2, processes=2, memory="2GiB", gpus=2)
    with system.cell.partition("wide.q", State="DOWN"):
        for amount, jobs in [({"n": 5}, 2), ({"cores": 9}, 3), ({"memory": "4GiB"}, 1)]:
            cluster.scale(**amount)
            wait_until(lambda jobs=jobs: len(system.queue()) == jobs == len(cluster.workers))
    cluster.wait_for_workers(4, timeout=90)
    gpus = system.client(cluster).run(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
    assert sorted(gpus.values()) == ["0", "0", "1", "1"]


@pytest.mark.on("slurm")
def test_adapting_and_shrinking_work_in_whole_jobs(system):
    cluster = system.cluster(nodes=2, queue="wide.q", nanny=False)
    client, (task, starts, finish) = system.client(cluster), gated("gate")
    cluster.adapt(maximum_jobs=3)
    futures = client.map(task, range(4))
    wait_until(lambda: len(starts()) == 4)
    assert len(system.queue()) == 2
    cluster.scale(jobs=1)
    finish()
    wait_until(lambda: len(system.queue()) == 1)
    assert (client.gather(futures), starts(), len(names(cluster))) == ([0, 1, 2, 3],) * 2 + (2,)


@pytest.mark.parametrize("node", [0, 1])
def test_losing_a_node_keeps_the_data_of_the_others(system, warned, node):
    cluster, client = system.running(2, **{**system.cell.wide, "nodes": 2})
    [job] = cluster.workers.values()
    lost, kept = f"{job.job_id}-{node}", f"{job.job_id}-{1 - node}"
    data, host = scattered(cluster, client, kept), host_of(cluster, lost)
    for process in processes_of(cluster, client, lost):
        process.kill()
    wait_until(lambda: job.state == "ended")
    assert (client.gather(data), len(names(cluster)), job.reason) == (ITEMS, 2, "lost contact")
    assert len(warned(f"Job {job.job_id} has lost workers on its node {host},")) == 1


@pytest.mark.on("slurm")
@pytest.mark.parametrize("node", [0, 1], ids=["with the job script", "other"])
def test_a_job_outlives_a_node_that_slurm_marks_as_down(system, node):
    cluster, client = system.running(2, nodes=2, queue="wide.q")
    [job] = cluster.workers.values()
    lost = f"{job.job_id}-{node}"
    data = scattered(cluster, client, f"{job.job_id}-{1 - node}")
    processes = processes_of(cluster, client, lost)
    with system.cell.node_down(host_of(cluster, lost), [processes[0].parent(), *processes]):
        wait_until(lambda: job.state == "ended", 90)
        assert (client.gather(data), len(names(cluster))) == (ITEMS, 2)


@pytest.mark.on("slurm")
def test_the_others_work_on_beside_a_frozen_node_while_the_successor_waits(system, monkeypatch):
    def note_any_thaw():
        subprocess.Popen(["bash", "-c", "trap '' TERM; trap ': > thawed' CONT; sleep 600 & wait"])

    monkeypatch.setattr("dask_drmaa.control.frozen.SILENT_SECONDS", 3)
    monkeypatch.setattr("dask_drmaa.control.frozen.NANNY_SECONDS", 3)
    monkeypatch.setattr("dask_drmaa.state.workers.EXIT_SECONDS", 2)
    cluster, client = system.running(2, nodes=2, queue="wide.q")
    [job] = cluster.workers.values()
    client.run(note_any_thaw, workers=[address_of(cluster, f"{job.job_id}-1")])
    with stopped(processes := processes_of(cluster, client, f"{job.job_id}-1")):
        with system.cell.partition("wide.q", State="DOWN"):
            wait_until(lambda: sorted(system.queue().values()) == ["queued", "running"])
            results = client.map(abs, ITEMS)
            assert (client.gather(results), job.state) == (ITEMS, "running")
        wait_until(lambda: not any(map(is_alive, processes)))
    assert (client.gather(results), Path("thawed").exists()) == (ITEMS, False)


def test_a_node_that_fails_to_start_is_named_with_its_log(system, warned):
    prologue = '[ "$DRMAA_NODE" != 1 ] || { echo no licence here >&2; false; }'
    cluster = system.cluster(**{**system.cell.wide, "nodes": 2}, job_script_prologue=prologue)
    cluster.scale(jobs=1)
    with pytest.raises(WorkerStartError, match="3 submissions in a row had a node that") as error:
        cluster.wait_for_workers(3, timeout=120)
    host, log = re.search(r"(?s)The node (\S+) failed.*End of (\S+):", str(error.value)).groups()
    assert f"started on {host}\nno licence here" in Path(log).read_text()
    assert "no licence here" in str(error.value)
    assert re.search(r"failed to start.*\nIts log is \S+node1.err", warned("without all")[0])
    wait_until(lambda: len(system.queue()) == 1)
    assert system.client(cluster).submit(abs, -1).result() == 1


@pytest.mark.on("slurm")
def test_a_job_hands_over_to_a_successor_only_when_that_has_all_its_nodes(system, warned):
    hangs_once = '[ "$DRMAA_NODE" != 1 ] || ! mkdir hung || sleep 300'
    keywords = {"job_script_prologue": hangs_once, "start_timeout": 15, "nanny": False}
    cluster, client = system.running(1, nodes=2, queue="wide.q", **keywords)
    [job] = cluster.workers.values()
    data = client.scatter(ITEMS)
    wait_until(lambda: not job.status.addresses)
    assert (client.gather(data), len(names(cluster))) == (ITEMS, 2)
    assert "failed to start. It had no worker after start_timeout=" in warned("without all")[0]


@pytest.mark.on("wide", "local")
def test_when_no_node_starts_the_error_has_the_cause_and_the_status(system):
    cluster = system.cluster(**system.cell.wide, job_script_prologue="no-such-command")
    cluster.scale(1)
    cause = r"(?s)status 127.*The node \S+ failed to start \(as did.*no-such-command: command not"
    with pytest.raises(WorkerStartError, match=cause):
        cluster.wait_for_workers(1, timeout=120)
    assert sum("no-such-command" in log for log in cluster.get_logs().values()) >= 6


@pytest.mark.on("slurm")
def test_a_death_names_the_node_and_its_log(system):
    cluster, client = system.running(2, nodes=2, queue="wide.q")
    [job] = cluster.workers.values()
    host = host_of(cluster, name := f"{job.job_id}-1")
    cluster.scheduler.allowed_failures = 0
    with pytest.raises(Exception, match=rf"(?s)on {host}\. It exited with status 3.*node1\.err"):
        client.submit(os._exit, 3, workers=[name]).result()


@pytest.mark.on("slurm")  # PBS gives the jobs of root no time between SIGTERM and SIGKILL
def test_a_cancelled_job_hands_over_from_all_its_nodes(system):
    cluster, client = system.running(4, **{**system.cell.wide, "nodes": 2}, nanny=False)
    job = next(iter(cluster.workers.values()))
    data = scattered(cluster, client, f"{job.job_id}-1")
    processes = processes_of(cluster, client, f"{job.job_id}-1")
    system.cell.cancel(job.job_id)
    wait_until(lambda: job.state == "ended" and not any(map(is_alive, processes)))
    assert (client.gather(data), job.reason) == (ITEMS, "killed from outside")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_jobs_shell_alone_starts_the_handover(system, number):
    cluster, client = system.running(2, **{**system.cell.wide, "nodes": 2}, nanny=False)
    [job] = cluster.workers.values()
    data = scattered(cluster, client, f"{job.job_id}-1")
    if system.name == "slurm":
        subprocess.run(["scancel", "--batch", f"--signal={number:d}", job.job_id], check=True)
    else:
        shells = [
            proc for proc in psutil.process_iter(["cmdline"]) if os.getcwd() in str(proc.info)
        ]
        shells = [shell for shell in shells if "-job.sh" in str(shell.info)]
        min(shells, key=lambda shell: shell.pid).send_signal(number)
    wait_until(lambda: job.state == "ended" and len(names(cluster)) == 2)
    assert client.gather(data) == ITEMS


@pytest.mark.on("slurm", "two-gridengine")
def test_a_wide_job_is_replaced_before_its_walltime(system, warned):
    walltime = "1m" if system.name == "slurm" else "40s"
    wide = {**system.cell.wide, "nodes": 2}
    cluster, client = system.running(2, **wide, walltime=walltime, max_idle="inf", nanny=False)
    [job] = cluster.workers.values()
    data = scattered(cluster, client, f"{job.job_id}-1")
    wait_until(lambda: job.state == "ended", 90)
    assert (client.gather(data), job.reason, warned()) == (ITEMS, "walltime", [])


def test_the_doctor_checks_the_launcher(system):
    queue = ["--queue", "wide.q"] if system.name == "slurm" else []
    done = run("doctor", "--nodes", "2", *queue)
    assert re.search(r"ok +launcher: (srun|qrsh|pbsdsh) has started \S+, \S+\n", done.stdout)
    assert done.returncode == 0, done.stdout


@pytest.mark.on("slurm")
def test_the_doctor_shows_the_words_of_a_launcher_that_fails(system, commands):
    commands("srun", "echo steps are not allowed here >&2; exit 1")
    done = run("doctor", "--nodes", "2", "--queue", "wide.q")
    assert re.search(
        r"(?s)FAILED  launcher.*srun has started 0 of 2.*not allowed here", done.stdout
    )


@pytest.mark.on("slurm")
def test_native_options_that_grant_other_nodes_than_asked_are_named(system):
    cluster = system.cluster(nodes=2, queue="wide.q", job_extra_directives="-N 3")
    cluster.scale(1)
    with pytest.raises(WorkerStartError, match="You gave nodes=2, but the job has 3"):
        cluster.wait_for_workers(1, timeout=120)


@pytest.mark.on("slurm")
def test_more_nodes_than_the_partition_allows_is_an_error(system):
    with system.cell.partition("wide.q", MaxNodes=1):
        cluster = system.cluster(nodes=2, queue="wide.q", n_workers=1)
        with pytest.raises(SubmissionError, match=r"will never start: Partition(Config|Node)"):
            cluster.wait_for_workers(1, timeout=60)


@pytest.mark.on("slurm")
def test_native_tasks_that_spill_onto_a_second_node_bring_the_warning(system, warned):
    system.cluster(queue="wide.q", job_extra_directives="--ntasks=40", n_workers=1)
    wait_until(lambda: warned("give their number in nodes="))


@pytest.mark.on("slurm")
def test_a_switched_cluster_takes_nodes_too(system):
    cluster, _ = system.running(
        2, kind=SLURMCluster, nodes=2, cores=1, memory="1GB", queue="wide.q"
    )
    assert len(system.queue()) == len(cluster.workers) == 1


@pytest.mark.on("gridengine")
def test_grid_engine_says_which_parallel_environment_it_needs(system):
    for named in (None, "smp", "mpi"):
        with pytest.raises(ValueError, match=r"nodes=2 needs .* control_slaves TRUE .* cores=4"):
            system.cluster(nodes=2, cores=4, parallel_environment=named)


@pytest.mark.on("htcondor")
def test_htcondor_refuses_before_anything_is_submitted(system):
    with pytest.raises(ValueError, match="Bad nodes=2: HTCondor has no launcher"):
        system.cluster(nodes=2, n_workers=2)
    assert system.queue() == {}
