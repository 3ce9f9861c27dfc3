"""What ``dask_drmaa.jobqueue`` exports, and what it says of the names that it lacks."""

import importlib

import pytest

from dask_drmaa import jobqueue

KINDS = {
    "gridengine": jobqueue.SGECluster,
    "slurm": jobqueue.SLURMCluster,
    "pbs": jobqueue.PBSCluster,
    "htcondor": jobqueue.HTCondorCluster,
}


def test_exports():
    assert sorted(jobqueue.__all__) == sorted(
        it.__name__ for it in [*KINDS.values(), jobqueue.LSFCluster]
    )


def test_an_attribute_that_we_lack_says_what_to_use():
    with pytest.raises(AttributeError, match="put a wrapper"):
        jobqueue.SLURMCluster.job_cls.submit_command = "mine"


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("from dask_drmaa.jobqueue.slurm import SLURMCluster, SLURMJob", "job_extra_directives="),
        ("from dask_drmaa.jobqueue.core import Job", "job_extra_directives="),
        ("from dask_drmaa.jobqueue import MoabCluster", "DRMAACluster"),
    ],
)
def test_a_name_that_we_lack_says_what_to_use(line, advice):
    with pytest.raises(ImportError, match=advice):
        exec(line)
    assert not hasattr(importlib.import_module(line.split()[1]), "anything")
