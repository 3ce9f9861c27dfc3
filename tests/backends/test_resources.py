"""Each request is read back from the batch system, and each job's insides from the job."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import dask
import psutil
import pytest
from cells import wait_until
from helpers import keeper_of, names

HOLD = {"jobSubmissionState": "drmaa_hold"}


def described(system, **keywords):
    [job_id] = system.cluster(template=HOLD).start_workers(**keywords)
    return " ".join(system.cell.describe(job_id).split()) + " "


@contextlib.contextmanager
def consumable(cell, *resources):
    """Grid Engine resources that are counted per slot, for a while."""
    before = cell.run("qconf", "-sc")
    kept = [line for line in before.splitlines() if line.split()[0] not in resources]
    rows = [
        f"{name} {name} {'INT' if name == 'gpu' else 'MEMORY'} <= YES YES 0 0" for name in resources
    ]
    values = ",".join(f"{name}={8 if name == 'gpu' else '64G'}" for name in resources)
    Path("complexes").write_text("\n".join([*kept, *rows, ""]))
    cell.run("qconf", "-Mc", "complexes")
    cell.run("qconf", "-rattr", "queue", "complex_values", values, "all.q")
    try:
        yield
    finally:
        cell.run("qconf", "-rattr", "queue", "complex_values", "NONE", "all.q")
        Path("complexes").write_text(before)
        cell.run("qconf", "-Mc", "complexes")


@pytest.mark.on("batch")
def test_the_same_keywords_get_the_right_job_everywhere(system):
    keywords = {"cores": 4, "memory": "8GiB", "walltime": "2h", "account": "physics"}
    expected = {
        "gridengine": ["smp range: 4", "mem_free=8192M", "h_rt=7200", "account: physics", "all.q"],
        "slurm": [
            *("CPUs/Task=4 ", "NumTasks=1 ", "MinMemoryNode=8G ", "TimeLimit=02:00:00 "),
            *("Account=physics ", "Partition=other.q ", "gpu:1 "),
        ],
        "htcondor": [
            *("RequestCpus = 4 ", "RequestMemory = 8192 ", "AllowedExecuteDuration = 7200 "),
            *('AcctGroup = "physics" ', "RequestGPUs = 1 "),
        ],
        "pbs": ["select = 1:ncpus=4:mem=8192mb:ngpus=1 ", "= 02:00:00 ", "= physics ", "= other "],
    }[system.name.partition("-")[0]]
    keywords |= {
        "pbs": {"queue": "other", "gpus": 1},
        "gridengine": {"queue": "all.q"},
        "htcondor": {"gpus": 1},
    }.get(system.name.partition("-")[0], {"queue": "other.q", "gpus": 1})
    description = described(system, **keywords)
    assert [text for text in expected if text not in description] == []


def test_grid_engine_consumables_are_divided_by_slots_and_rounded_up(system):
    with consumable(system.cell, "virtual_free", "gpu"), system.cluster(template=HOLD) as cluster:
        [job_id] = cluster.start_workers(cores=3, memory="1000MiB", gpus=3)
        assert "gpu=1,virtual_free=334M" in system.cell.describe(job_id)


def test_an_unclear_grid_engine_site_names_the_setting_that_is_needed(system):
    with pytest.raises(ValueError, match="gpu_resource="):
        system.cluster(gpus=1)
    unclear = pytest.raises(ValueError, match=r"virtual_free, h_vmem.*memory_resource=")
    with consumable(system.cell, "virtual_free", "h_vmem"), unclear:
        system.cluster(memory="1GiB")
    system.cell.add_environment("threads", "$pe_slots")
    try:
        with pytest.raises(ValueError, match=r"smp, threads.*parallel_environment="):
            system.cluster(cores=4)
        assert "smp range: 4" in described(system, cores=4, parallel_environment="smp")
    finally:
        system.cell.run("qconf", "-dp", "threads")
    assert not list(Path().glob("dask-logs/*/*.err"))


def test_an_address_space_limit_does_not_kill_a_healthy_python(system):
    def work(_):
        import numpy

        return numpy.ones((2000, 2000)).dot(numpy.ones(2000)).sum()

    with consumable(system.cell, "h_vmem"):
        cluster, client = system.running(1, cores=4, memory="1GiB")
        assert client.gather(client.map(work, range(8))) == [4e6] * 8
        assert [worker.memory_limit for worker in cluster.scheduler.workers.values()] == [2**30]
        worker = psutil.Process(client.submit(os.getpid).result())
        limit = worker.rlimit(psutil.RLIMIT_AS)[0]
        job = worker.parents()[1].children(recursive=True)
        assert (
            sum(process.memory_info().vms for process in [worker.parents()[1], *job])
            < limit
            < 2**33
        )
        cluster.close()


@pytest.mark.on("batch")
def test_a_users_native_option_wins_and_caps_the_workers_memory(system):
    native, present, absent = {
        "gridengine": (["-l mem_free=600M"], "mem_free=600M", "8192"),
        "slurm": (["--mem-per-cpu=300"], "MinMemoryCPU=300M", "MinMemoryNode"),
        "htcondor": ({"request_memory": "600MB"}, "RequestMemory = 600\n", "Memory = 8192"),
        "pbs": (["-l select=1:ncpus=2:mem=600mb"], "mem = 600mb", "8192mb"),
    }[system.name.partition("-")[0]]
    cluster, _ = system.running(2, cores=2, processes=2, memory="8GiB", job_extra_directives=native)
    description = system.cell.describe(*cluster.workers)
    assert present in description
    assert absent not in description
    assert sum(worker.memory_limit for worker in cluster.scheduler.workers.values()) == 600 * 2**20


@pytest.mark.on("batch")
def test_a_name_given_as_a_native_option_wins(system):
    native = {"slurm": "-J chosen", "htcondor": "batch_name = chosen"}
    native = native.get(system.name.partition("-")[0], "-N chosen")
    assert "chosen" in described(system, job_extra_directives=native)


@pytest.mark.on("gridengine", "slurms")
def test_several_nodes_bring_a_warning(system, warned):
    native = "-pe mpi 4" if system.name == "gridengine" else "--nodes=1-2"
    described(system, job_extra_directives=native)
    assert len(warned("only the first")) == 1


@pytest.mark.on("gridengine", "slurm")
def test_scale_counts_cores_and_memory_in_whole_jobs(system):
    cluster = system.cluster(cores=4, processes=2, memory="8GiB", template=HOLD)
    for amount, jobs in [
        ({"cores": 9}, 3),
        ({"memory": "33GiB"}, 5),
        ({"n": 3}, 2),
        ({"jobs": 1}, 1),
    ]:
        cluster.scale(**amount)
        wait_until(lambda jobs=jobs: len(system.queue()) == len(cluster.workers) == jobs)
    cluster.scale_up(1)
    cluster.scale_up(4)
    wait_until(lambda: len(system.queue()) == 2)


@pytest.mark.on("slurms")
def test_fifty_slurm_jobs_are_one_array_and_one_command(system, calls):
    cluster = system.cluster(template=HOLD)
    cluster.scale(50)
    array = min(wait_until(lambda: cluster.workers)).partition("_")[0]
    assert set(cluster.workers) == set(system.queue()) == {f"{array}_{n}" for n in range(1, 51)}
    cluster.stop_workers(f"{array}_7", sync=True)
    assert len(system.queue()) == 49
    cluster.close()
    through_commands = system.name == "slurm"
    assert (calls().count("sbatch"), calls().count("scancel")) == (
        through_commands,
        2 * through_commands,
    )


@pytest.mark.core
@pytest.mark.on("all")
def test_a_job_has_the_drivers_configuration_and_scratch_space_of_its_own(system, tmp_path):
    with dask.config.set({"array.chunk-size": "7MiB", "mine.depth": 3}):
        cluster = system.cluster(
            cores=2,
            env={"MKL_NUM_THREADS": 5},
            job_script_prologue=[f"export TMPDIR={tmp_path}/on-$DRMAA_JOB_ID", "mkdir $TMPDIR"],
            job_script_epilogue=f"echo $drmaa_status > {tmp_path}/epilogue",
        )
    [job_id] = cluster.start_workers()
    cluster.wait_for_workers(1, timeout=90)
    [(config, threads, scratch)] = (
        system.client(cluster)
        .run(
            lambda dask_worker: (
                [dask.config.get(key) for key in ("array.chunk-size", "mine.depth")],
                [os.environ[f"{library}_NUM_THREADS"] for library in ("OMP", "OPENBLAS", "MKL")],
                dask_worker.local_directory,
            )
        )
        .values()
    )
    assert (config, threads) == (["7MiB", 3], ["1", "1", "5"])
    assert Path(scratch).is_relative_to(tmp_path / f"on-{job_id}")
    cluster.close()
    assert not list((tmp_path / f"on-{job_id}").iterdir())
    assert (tmp_path / "epilogue").read_text() == "0\n"


@pytest.mark.on("gridengine", "slurm", "slurm-drmaa")
def test_a_cluster_can_be_made_inside_a_job(system):
    program = """if True:
        import os
        from dask_drmaa import DRMAACluster
        with DRMAACluster(n_workers=1, memory="1GiB") as cluster, cluster.get_client() as client:
            names = ["SLURM_MEM_PER_CPU", "GLIBC_TUNABLES", "DRMAA_JOB_ID"]
            print(*client.gather(client.map(os.getenv, names)), *cluster.workers)
    """
    site = {name: value for name, value in os.environ.items() if re.match("SGE_|DASK_", name)}
    outer, client = system.running(1, env=site)
    output = client.submit(subprocess.check_output, [sys.executable, "-c", program], text=True)
    *inherited, seen_inside, job_id = output.result(120).split()
    assert inherited == ["None", "None"]
    assert seen_inside == job_id not in outer.jobs


def test_a_job_imports_dask_once_and_its_nannies_still_restart(system):
    cluster, client = system.running(3, cores=3, processes=3, env={"PYTHONPROFILEIMPORTTIME": 1})
    before = set(client.run(os.getpid).values())
    client.restart()
    assert len(set(client.run(os.getpid).values()) - before) == 3
    [job] = cluster.jobs.values()
    assert len(re.findall(r"(?m)\| +distributed\.worker$", Path(job.stderr).read_text())) == 1
    server = psutil.Process(min(client.run(os.getppid).values()))
    assert server.num_threads() == 1
    assert len(names(cluster)) == 3


def test_the_keeper_is_light_and_apart(system):
    system.cluster(template=HOLD).start_workers(10)
    keeper = keeper_of()
    assert os.getpgid(keeper.pid) != os.getpgid(0)
    libraries = " ".join(region.path for region in keeper.memory_maps())
    assert "libdrmaa" in libraries
    assert not re.search("numpy|msgpack|tornado", libraries)
    assert "libdrmaa" not in " ".join(region.path for region in psutil.Process().memory_maps())


def limits(cluster):
    return [worker.memory_limit / 2**20 for worker in cluster.scheduler.workers.values()]


@pytest.mark.on("slurms")
@pytest.mark.parametrize(
    ("keywords", "each"),
    [
        ({}, 1000),
        ({"memory": "8GiB", "job_extra_directives": "--mem=16384"}, 8192),
        ({"memory": "8GiB", "job_mem": "16GiB"}, 4096),
        ({"memory": "8GiB", "job_directives_skip": "--mem"}, 1000),
        ({"worker_extra_args": "--memory-limit=1500MiB"}, 1500),
    ],
    ids=str,
)
def test_the_workers_memory_limits_fit_what_slurm_granted(system, keywords, each):
    cluster, _ = system.running(2, cores=2, processes=2, **keywords)
    assert limits(cluster) == [each] * 2


@pytest.mark.parametrize(("limit", "each"), [({"h_rss": "500M"}, 500), ({"h_vmem": "2G"}, 1024)])
def test_the_workers_memory_limits_fit_a_grid_engine_queues_limit(system, limit, each):
    with system.cell.queue_with(**limit):
        cluster, _ = system.running(2, cores=2, processes=2)
    assert limits(cluster) == [each] * 2


@pytest.mark.on("htcondor")
def test_htcondor_gets_defaults_that_python_runs_on(system):
    cluster, _ = system.running(1)
    assert limits(cluster) == [2048]
    assert "RequestDisk = 1048576" in system.cell.describe(*cluster.workers)


@pytest.mark.on("gridengine", "slurm")
def test_gpus_that_were_granted_are_dealt_out(system):
    # Grid Engine 8.1.9 has no resource maps, so the variable of its forks is passed in.
    native = "--gres=gpu:2" if system.name == "slurm" else "-v 'SGE_HGR_gpu=gpu1 gpu3'"
    _, client = system.running(2, cores=2, processes=2, job_extra_directives=native)
    seen = sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values())
    assert seen == (["0", "1"] if system.name == "slurm" else ["1", "3"])


def test_one_gpu_fits_a_job_of_six_slots(system):
    with consumable(system.cell, "gpu"), system.cell.queue_with(complex_values="gpu=1"):
        system.running(1, cores=6, gpus=1)[0].close()
