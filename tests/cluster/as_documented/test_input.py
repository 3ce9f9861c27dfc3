"""Good input is read as people mean it. Bad input raises before anything is started."""

import pytest

from dask_drmaa import DRMAACluster

pytestmark = pytest.mark.core


def test_bad_calls_are_refused_and_change_nothing(system):
    cluster = system.cluster(template={"jobSubmissionState": "drmaa_hold"})
    job_ids = cluster.start_workers(2)
    for call, message in [
        (lambda: cluster.scale(10**9), "1,000,000,000 jobs, and max_jobs is 10,000"),
        (lambda: cluster.start_workers(9999), "10,001 jobs"),
        (lambda: cluster.adapt(minimum=10**9), "max_jobs"),
        (lambda: cluster.scale(-1), "n=-1"),
        (lambda: cluster.scale(1, jobs=1), "one of"),
        (lambda: cluster.scale(memory="1GB"), "with memory="),
        (lambda: cluster.start_workers(nativeSpec="-V"), "Did you mean 'nativeSpecification'"),
        (lambda: cluster.start_workers(job_name="1st"), "Did you mean 'dask-1st'"),
        (lambda: cluster.start_workers(nativeSpecification="-t 1-5"), "the cluster's to set"),
        (lambda: cluster.start_workers(args=["--name", "x"]), "named after their jobs"),
        (lambda: cluster.adapt(maximun=3), "Did you mean 'maximum'"),
        (lambda: cluster.adapt(minimum=3, maximum=2), "above the maximum"),
        (lambda: cluster.add_pool("default"), "already has"),
        (lambda: cluster.add_pool("gpu", gpu=1), "Did you mean 'gpus'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    cluster.template["joinfiles"] = True
    with pytest.raises(TypeError, match="Did you mean 'joinFiles'"):
        cluster.scale(3)
    assert list(cluster.workers) == list(system.queue()) == job_ids


def test_a_log_directory_that_cannot_be_made_is_named(system):
    with pytest.raises(ValueError, match="log_directory: cannot create /proc/"):
        DRMAACluster(log_directory="/proc/logs")
