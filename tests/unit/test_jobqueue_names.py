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


def test_a_job_class_takes_only_what_has_an_effect():
    job_class = jobqueue.SLURMCluster.job_cls
    with pytest.raises(TypeError, match=r"_script_template would have no effect.*job_extra_dir"):
        job_class._script_template = ""
    with pytest.raises(ValueError, match="Bad submit_command"):
        job_class.submit_command = ""
    with pytest.raises(TypeError, match=r"cluster.job_script\(\)"):
        job_class(cores=1)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("from dask_drmaa.jobqueue.core import Job", "slurm.SLURMJob"),
        ("from dask_drmaa.jobqueue import MoabCluster", "DRMAACluster"),
    ],
)
def test_a_name_that_we_lack_says_what_to_use(line, advice):
    with pytest.raises(ImportError, match=advice):
        exec(line)
    assert not hasattr(importlib.import_module(line.split()[1]), "anything")
