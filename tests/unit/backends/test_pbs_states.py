"""The PBS session on answers of sites that have several servers, or that add nodes on demand."""

from pathlib import Path

import pytest
from cells import wait_until
from helpers import ON_LOOPBACK

from dask_drmaa import DRMAACluster
from dask_drmaa.backends.pbs.session import PBSSession
from dask_drmaa.backends.requests import ClusterTag

NEVER = "Can Never Run: Insufficient amount of resource: "


@pytest.fixture(autouse=True)
def pbs(commands):
    """qstat shows the file ``job``, which qdel empties."""
    server = "echo 'Server: s'; echo '    pbs_version = 20'"
    answers = f"--version) echo pbs_version;; -Bf) {server};; -Qf) ;; *) cat job;;"
    commands("qstat", f"case $1 in {answers} esac")
    commands("qsub", "echo 5.server")
    commands("qdel", "touch deleted; : > job")
    for name in ("qselect", "pbsnodes"):
        commands(name, "true")


def shown(**attributes):
    lines = [f"    {name} = {value}\n" for name, value in {"job_state": "Q", **attributes}.items()]
    Path("job").write_text("".join(["Job Id: 5.server\n", *lines]))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"job_state": "M", "substate": 92}, {"state": "ended"}),
        ({"job_state": "M", "substate": 94, "queue": "q@far"}, {"detail": "moved to q@far"}),
        ({"job_state": "Z"}, {"state": "held", "detail": "in the unknown state Z"}),
        ({"comment": NEVER + "compute_node (tbd != job5)"}, {"lacks_node": True}),
        ({"comment": NEVER + "mem (R: 8gb A: 0kb T: 0kb)"}, {"lacks_node": True}),
        ({"comment": "Can Never Run: Not enough total nodes available"}, {"lacks_node": True}),
        ({"comment": NEVER + "ncpus (R: 128 A: 0 T: 40)"}, {"unschedulable": True}),
    ],
)
def test_states(attributes, expected):
    shown(**attributes)
    report = PBSSession().poll(["5.server"], ClusterTag("dask-ab-", Path())).reports["5.server"]
    assert {name: getattr(report, name) for name in expected} == expected


def test_a_job_waits_with_a_warning_for_a_node_that_a_cloud_has_yet_to_start(warned):
    shown(comment=NEVER + "compute_node (tbd != job5)")
    with DRMAACluster(backend="pbs", job_arrays=False, scheduler_options=ON_LOOPBACK) as cluster:
        cluster.scale(1)
        wait_until(lambda: warned("tbd != job5"))
        shown(job_state="R", exec_host="new/0")
        wait_until(lambda: cluster.jobs["5.server"].state == "starting")
        assert (len(warned()), Path("deleted").exists()) == (1, False)
