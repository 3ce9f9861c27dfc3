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
        (lambda: cluster.start_workers(nativeSpecification="-t 1-5"), "cannot be used for workers"),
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


@pytest.mark.on("local")
def test_absurd_amounts_and_bad_limits_are_refused_by_name(system):
    cluster, huge = system.cluster(memory="1GiB"), 10**5000
    for call, message in [
        (lambda: system.cluster(gpus=10**9, cores=2, processes=2), "gpus=.* at most 1,000"),
        (lambda: system.cluster(nodes=10**9), "nodes=.* at most 100,000"),
        (lambda: system.cluster(n_workers=10**400), "n_workers=1e.400.* at most"),
        (lambda: system.cluster(resources={"A": 10**400}), "Bad resources="),
        (lambda: cluster.add_pool("wide", cores=10**9), "cores=.* at most 100,000"),
        (lambda: cluster.scale(10**400), "n=1e.400.* at most"),
        (lambda: cluster.scale(10**12), "max_jobs is 10,000"),
        (lambda: cluster.scale(cores=huge), "cores=1e.5000"),
        (lambda: cluster.start_workers(huge), "n=1e.5000"),
        (lambda: cluster.adapt(maximum_cores=huge), "maximum_cores=1e.5000"),
        (lambda: system.cluster(task_timeout=0), "Bad task_timeout=0"),
        (lambda: system.cluster(task_timeout=True), "Bad task_timeout=True"),
        (lambda: system.cluster(task_duration="long"), "Bad task_duration='long'"),
        (lambda: system.cluster(task_duration="2h", task_timeout="1h"), "Bad task_duration"),
        (lambda: system.cluster(task_duration="1h", walltime="1h"), "Bad task_duration"),
        (lambda: system.cluster(max_memory=8), "Bad max_memory=8"),
        (lambda: system.cluster(memory="8GiB", max_memory="4GiB"), "Bad max_memory: 4 GiB"),
        (lambda: cluster.add_pool("low", max_memory="500MiB"), "Bad max_memory: 500 MiB"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not cluster.jobs
