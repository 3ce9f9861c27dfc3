"""Requests for many nodes, launchers' words, and grants that our batch systems cannot give."""

import os
import subprocess
from pathlib import Path

import pytest
from cells import wait_until
from helpers import ON_LOOPBACK

from dask_drmaa import BatchSystemError, DRMAACluster
from dask_drmaa.backends import registry
from dask_drmaa.backends.gridengine.dialect import SiteConfig
from dask_drmaa.backends.registry import DIALECTS
from dask_drmaa.backends.requests import Site
from dask_drmaa.backends.slurm.dialect import Srun
from dask_drmaa.backends.system import Allocation, Node
from dask_drmaa.config import options, places
from dask_drmaa.jobscript import logs

GIB = 2**30
SITE = {"environments": ("smp",), "resources": {"m_mem_free": "YES"}}


def request(dialect, backend, *native, wide=None, **keywords):
    wide = wide or {"fill": "$fill_up", "each4": "4", "each8": "8"}
    config = SiteConfig(wide_environments=wide, **SITE) if dialect == "gridengine" else None
    site = Site(backend, dialect, config=config)
    keywords = {"nodes": 3, "cores": 4, "memory": "8GiB", **keywords}
    job = options.parse({**keywords, "job_extra_directives": native})[1]
    return DIALECTS[dialect](site).translate(job)


@pytest.mark.parametrize(
    ("dialect", "backend", "native"),
    [
        ("gridengine", "drmaa", "-pe each4 12 -l m_mem_free=2048M"),
        ("slurm", "slurm", "--nodes=3 --ntasks-per-node=1 --no-kill --cpus-per-task=4 --mem=8192"),
        ("pbspro", "pbs", "failures=all -l select=3:ncpus=4:mem=8192mb,place=scatter"),
        ("torque", "drmaa", "-l nodes=3:ppn=4,mem=24576mb"),
        ("lsf", "lsf", "-n 12 -M 8192MB -R 'span[ptile=4] rusage[mem=8192MB/host]'"),
    ],
)
def test_sizes_are_asked_for_each_node(dialect, backend, native):
    made = request(dialect, backend)
    assert (made.native[-len(native) :], made.warnings) == (native, ())


@pytest.mark.parametrize(
    ("dialect", "native"),
    [
        ("gridengine", "-pe fill 12 -l m_mem_free=1G"),
        ("pbspro", "-l select=3:ncpus=4:mem=4gb:model=rome"),
        ("torque", "-l mem=12gb"),
    ],
)
def test_the_memory_of_a_native_request_is_read_for_one_node(dialect, native):
    made = request(dialect, "drmaa", native)
    assert (made.memory, made.warnings) == (4 * GIB, ())


def test_only_a_named_environment_may_have_a_rule_that_is_not_fixed():
    assert "-pe fill 12" in request("gridengine", "drmaa", parallel_environment="fill").native
    for keywords in (
        {"cores": 5},
        {"parallel_environment": "each8"},
        {"wide": {"a": "4", "b": "4"}},
    ):
        with pytest.raises(ValueError, match="Name one with parallel_environment="):
            request("gridengine", "drmaa", **keywords)


def test_htcondor_refuses_several_nodes():
    with pytest.raises(ValueError, match="Bad nodes=3: HTCondor has no launcher"):
        request("htcondor", "htcondor")


def test_a_log_tells_which_nodes_of_the_last_run_have_ended():
    log = """Its nodes are x y
Node 0 has ended
Its nodes are a b c d e f
srun: error: n[2-3],n5: tasks 1-2,4: Exited with exit code 1
srun: error: f: task 5: Killed
srun: error: Node failure on d
"""
    assert logs.read_log(log) == (list("abcdef"), {1, 2, 4, 5})


def test_records_are_read_as_bash_writes_them():
    lines = [
        logs.STARTED.echo(job="$job", host="n1"),
        logs.NODES.echo(hosts="n1 n2"),
        logs.NODE_ENDED.echo(number="1"),
        logs.EXITED.echo(job="$job", status="3"),
    ]
    script = f"job='7[1].a'; {{ {'; '.join(lines)}; }} 2> log; {logs.EXITED.sed()} log"
    assert subprocess.check_output(["/bin/bash", "-c", script], text=True) == "3\n"
    assert (logs.start_host("log", "7[1].a"), logs.exit_status("log", "7[1].a")) == ("n1", 3)
    assert logs.exit_status("log", "71.a") is None
    assert logs.read_log(Path("log").read_text()) == (["n1", "n2"], {1})


def test_slurms_grant_may_differ_by_node(commands, monkeypatch):
    shown = """JobId=8 ArrayJobId=7
   JobState=PENDING
JobId=7 ArrayJobId=7 JobName=scan StartTime=noon
   JobState=RUNNING TimeLimit=1-00:00:00 StartTime=100 EndTime=700
   Nodes=a,b CPU_IDs=0-15 Mem=4096 GRES=gpu:a100:2(IDX:0-1),gpu:1g.5gb:1(IDX:4),nic:4
   Nodes=c CPU_IDs=0-1,4 Mem=0 GRES=
"""
    Path("shown").write_text(shown)
    commands("scontrol", "[ $2 = hostnames ] && echo ${3//,/ } || cat shown")
    env = {"JOB_ID": "7", "JOB_CPUS_PER_NODE": "8(x2),3", "JOB_NODELIST": "a,b,c"}
    for name, value in {
        **{f"SLURM_{k}": v for k, v in env.items()},
        "SLURMD_NODENAME": "b",
    }.items():
        monkeypatch.setenv(name, value)
    granted = registry.read_allocation()
    wide = [("a", 8, 4 * GIB, 3, False, None), ("b", 8, 4 * GIB, 3, True, None)]
    assert (granted.nodes, granted.ends) == ([*wide, ("c", 3, None, 0, False, None)], 700)
    Path("shown").write_text(shown.replace("RUNNING", "TIMEOUT"))
    with pytest.raises(BatchSystemError, match="job 7, has ended"):
        registry.read_allocation()


def test_an_allocation_of_lsf_on_stubs(commands, monkeypatch):
    commands("bjobs", "echo 02:00:00/hostA")
    commands("blaunch", 'echo "$1 $2 $3" >> launched; shift 3; exec "$@"')
    Path("hosts").touch()
    env = {"MCPU_HOSTS": "n1 1 n2 2 n1 2", "JOBID": "5", "DJOB_HOSTFILE": "hosts"}
    for name, value in env.items():
        monkeypatch.setenv(f"LSB_{name}", value)
    assert registry.read_allocation().ends == os.path.getmtime("hosts") + 7200
    with DRMAACluster(backend="allocation", nanny=False, scheduler_options=ON_LOOPBACK) as cluster:
        wait_until(lambda: len(cluster.observed) == 2)
        assert [worker["nthreads"] for worker in cluster.controller.workers().values()] == [2, 2]
    assert set(Path("launched").read_text().splitlines()) == {f"-no-shell -z n{n}" for n in (1, 2)}


@pytest.mark.parametrize(
    ("node", "asked", "expected"),
    [
        ((1, 1 * GIB, 0), {}, [(1, GIB // 2, ())]),
        ((128, 512 * GIB, 2), {}, [(127, 508 * GIB, (0, 1))]),
        ((4, None, 0), {"memory": GIB}, [(3, None, ())]),
        ((4, 8 * GIB, 1), {"cores": 1}, [(1, 2 * GIB, (0,))] * 3),
        ((8, 8 * GIB, 2), {"cores": 1, "gpus": 1}, [(1, 3 * GIB, (0,)), (1, 3 * GIB, (1,))]),
        ((8, 8 * GIB, 0), {"cores": 1, "memory": 4 * GIB}, [(1, 6 * GIB, ())]),
    ],
)
def test_the_drivers_node_is_divided_with_room_for_the_driver(node, asked, expected):
    granted = Allocation("Slurm", "1", Srun(), [Node("a", *node, True)], None, 0)
    made, _ = places.divide(granted, asked)
    assert [(place.cores, place.memory, place.gpus) for place in made] == expected
