"""Defaults from Dask's configuration, in files as people save them."""

import math
from dataclasses import replace

import dask.config
import pytest

from dask_drmaa.config import defaults, options, registration

pytestmark = pytest.mark.core


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(text="", variables=None, /, **keywords):
        (tmp_path / "drmaa.yaml").write_bytes(text.encode())
        for name, value in (variables or {}).items():
            monkeypatch.setenv(name, value)
        with dask.config.set(dask.config.collect([tmp_path])):
            return options.parse(defaults.combine(keywords))

    return read


def test_a_sites_file(read):
    text = """\ufeffdrmaa:\r
  cores: 4\r
  memory: 8e9\r
  walltime: "10:00:00"\r
  account: "0123"\r
  queue:\r
  job-script-prologue: module load python\r
  job_extra_directives: [-V]\r
  scheduler-options: {dashboard-address: ":8000"}\r
  env: {OMP_NUM_THREADS: 2}\r
  security: no\r
"""
    cluster, job = read(text, cores=2, env={"MINE": "x"})
    assert (job.cores, job.memory, job.walltime) == (2, 8 * 10**9, 36000)
    assert (job.account, job.queue) == ("0123", None)
    assert job.job_script_prologue == ("module load python",)
    assert job.job_extra_directives == ("-V",)
    assert job.env == {"OMP_NUM_THREADS": "2", "MINE": "x"}
    assert (cluster.scheduler_options, cluster.security) == ({"dashboard_address": ":8000"}, False)


def test_environment_variables_win_over_files_and_none_over_both(read):
    env = {"DASK_DRMAA__JOB_NAME": "mine", "DASK_DRMAA__WALLTIME": "10:00:00"}
    env |= {"DASK_DRMAA__ENV__MY_SETTING": "1", "DASK_DRMAA__TEMPLATE__JOINFILES": "True"}
    env |= {"DASK_DRMAA__RESOURCES__GPU": "1"}
    cluster, job = read("drmaa: {job-name: site, memory: 1GB}", env, memory=None)
    assert (job.job_name, job.walltime, job.memory) == ("mine", 36000, None)
    assert (job.env, job.resources) == ({"MY_SETTING": "1"}, {"GPU": 1})
    assert cluster.template == {"joinFiles": True}


def test_a_site_can_put_each_detached_scheduler_in_a_job(read):
    text = "drmaa:\n  unused-timeout: .inf\n  scheduler-job: {walltime: 2d, job-name: boss}\n"
    cluster, _ = read(text, scheduler_job={"memory": "4GiB"})
    assert cluster.scheduler_job == {"walltime": "2d", "job_name": "boss", "memory": "4GiB"}
    assert cluster.unused_timeout == math.inf
    assert read(text, scheduler_job=False)[0].scheduler_job is None


def test_a_variable_that_looks_like_a_number_stays_as_written(read):
    _, job = read("", {"DASK_DRMAA__ACCOUNT": "12e34", "DASK_DRMAA__ENV__VERSION": "3.10"})
    assert (job.account, job.env) == ("12e34", {"VERSION": "3.10"})


def test_a_sites_paths_can_name_each_users_directories(read):
    text = "drmaa:\n  log-directory: /scratch/${ME}/logs\n  python: /home/$ME/python\n"
    cluster, job = read(text, {"ME": "ada"})
    assert (cluster.log_directory, job.python) == ("/scratch/ada/logs", ("/home/ada/python",))


def test_a_site_can_place_and_size_the_store(read):
    cluster, _ = read(
        "drmaa:\n  store-directory: /scratch/$ME\n  max-store: 2 TiB\n", {"ME": "ada"}
    )
    assert (cluster.store_directory, cluster.max_store) == ("/scratch/ada", 2 * 2**40)
    assert read("", {"DASK_DRMAA__MAX_STORE": "0"})[0].max_store == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("walltime: 10:00:00", r"drmaa\.walltime: 36000 is a bare number.*in quotes"),
        ("account: 0123", r"drmaa\.account: 83 is a bare number"),
        (
            "scheduler-job: {account: 0123}",
            r"drmaa\.scheduler-job: .*account=83: 83 is a bare number",
        ),
        ("scheduler-job: {waltime: 2d}", r"drmaa\.scheduler-job: .*Did you mean 'walltime'"),
        ("env: {VERSION: 3.10}", r"drmaa\.env: 3.1 is a bare number"),
        ("log-directory: $NOT_SET/logs", r"drmaa\.log-directory: .*NOT_SET is not set"),
        ("env-extra: [x]", r"drmaa\.env-extra: .*use job_script_prologue"),
        ("walltme: 1h", r"drmaa\.walltme: there is no such key; Did you mean 'walltime'"),
        ("memory: 8", r"drmaa\.memory: .*8GiB"),
        ("template: {jobNam: x}", r"drmaa\.template: .*Did you mean 'jobName'"),
        ("job-script-prologue: [{echo a: b}]", r"drmaa\.job-script-prologue: .*give text"),
        ("slurm: {cores: 4}", r"drmaa\.slurm: .*remove that level"),
        ("partition: main", r"drmaa\.partition: .*use queue="),
        ("{qos: high, cores: 0, time: 1h}", r"--qos=.*\n.*drmaa\.cores: .*\n.*use walltime="),
        ("template: {jobNam: x, joinFiles: 7}", "'jobName'.*\nBad joinFiles"),
        ("- cores", "drmaa must hold keys"),
    ],
)
def test_a_mistake_names_its_key(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(f"drmaa:\n  {text}\n")


def test_blank_values_are_unset_even_under_keys_that_we_lack(read):
    _, job = read("drmaa: {local-directory: '', queue: '', shebang: null, job-cls: }")
    assert (job.local_directory, job.queue) == ("$TMPDIR", None)
    assert read(local_directory="")[1].local_directory == "$TMPDIR"


def test_directives_in_braces_are_directives(read):
    _, job = read("drmaa: {job-extra-directives: {-p main, --comment: two words}}")
    assert job.job_extra_directives == ("-p main", "--comment 'two words'")


def test_workers_get_changed_settings_and_none_of_the_drivers_keys():
    secret = {"distributed.comm.tls.scheduler.key": "secret", "scheduler": "threads"}
    with dask.config.set({**secret, "array.chunk-size": "7MiB", "odd": object()}):
        passed = defaults.snapshot()
    assert passed["array"] == {"chunk-size": "7MiB"}
    assert not passed.keys() & {"scheduler", "odd"}
    assert "secret" not in str(passed)


def test_each_keyword_has_its_true_default_in_dasks_configuration():
    registered = {key.replace("-", "_"): value for key, value in registration.DEFAULTS.items()}
    dicts = {"env", "resources", "scheduler_job", "scheduler_options", "template"}
    assert registered.keys() == options.CHECKS.keys() - dicts
    cluster, job = options.parse(registered)
    plain, _ = options.parse({"log_directory": options.ClusterOptions.log_directory})
    assert (cluster, job) == (replace(plain, token=cluster.token), options.JobOptions())
