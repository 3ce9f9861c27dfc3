"""Good input is read as people mean it. Bad input raises before anything is started."""

import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import psutil
import pytest

from dask_drmaa import DRMAACluster
from dask_drmaa.backends import registry
from dask_drmaa.config import options
from dask_drmaa.utils import units

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    ("given", "size"),
    [
        *[(text, 8 * 10**9) for text in ("8GB", "8 gb", "8e9", 8e9, 8_000_000_000, "8000000000 B")],
        *[(text, 8 * 2**30) for text in ("8GiB", " 8 GiB ", "8g", "8G", "8Gi", "8192M")],
        ("1.5GB", 1_500_000_000),
        (".5TiB", 2**39),
    ],
)
def test_sizes(given, size):
    assert units.size(given) == size


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *[(text, 5400) for text in ("90m", "1.5h", "01:30:00", "1h30m", "1 hour 30 min", "5400s")],
        (timedelta(minutes=90), 5400),
        ("2-00:00:00", 172800),
        ("48:00:00", 172800),
        ("2 days", 172800),
    ],
)
def test_times(given, seconds):
    assert units.duration(given) == seconds


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"core": 4}, "Unknown keyword 'core'. Did you mean 'cores'"),
        ({"wall_time": "1h"}, "Did you mean 'walltime'"),
        ({"template": {"jobname": "x"}}, "attribute 'jobname'. Did you mean 'jobName'"),
        ({"template": {"hardWallclockTimeLimit": 60}}, "use walltime="),
        ({"backend": "slurn"}, "backend='slurn'.*Did you mean 'slurm'"),
        ({"scheduler_options": {"prot": 1}}, "'prot'. Did you mean 'port'"),
        ({"scheduler_options": {"interface": "l0o"}}, "Did you mean 'lo'"),
        ({"worker_extra_args": ["--nthread", "2"]}, "Did you mean '--nthreads'"),
        ({"worker_extra_args": ["--nthreads", "two"]}, "not a valid integer"),
        ({"worker_extra_args": "--nworkers=2"}, "use processes="),
        *[({"cores": bad}, "cores=.*whole number, 1 or more") for bad in (0, -1, 1.5, True, "x")],
        ({"cores": 2, "processes": 3}, "Did you mean cores=3"),
        ({"cores": 2, "processes": 2, "nanny": False}, "needs nannies"),
        *[({"memory": bad}, '"8GB", "8GiB"') for bad in (8, "8", "8000", -1e9, "lots", "1e999GB")],
        *[({"walltime": bad}, '"90m"') for bad in ("10:00", 60, "60", "0s", "1:99:00", "5 mo", "")],
        ({"store_directory": "s3://bucket/x"}, "is a URL"),
        *[({"max_store": bad}, '"8GiB".*or 0 for no store') for bad in (10, -1, "lots", True)],
        ({"queue": "a -l gpu=8"}, "queue=.*one word"),
        ({"account": "a\nb"}, "account=.*one word"),
        ({"job_name": "$(id)"}, "job_name="),
        ({"env": {"A;id": "x"}}, "'A;id' cannot be the name"),
        ({"env": {"A": "secret\0"}}, "^Bad env: for A, a NUL"),
        ({"env": ["A=1"]}, "give a dict"),
        ({"env": {"A": "x" * 10**6}}, "for A, that is 1,000,002 bytes.*less than 128 KiB"),
        ({"env": {f"A{n}": "x" * 10**5 for n in range(11)}}, "less than 1,024 KiB"),
        ({"template": {"jobEnvironment": {"A": "é" * 10**5}}}, "less than 128 KiB"),
        ({"job_extra_directives": ["-v A=" + "x" * 10**5] * 2}, "less than 128 KiB"),
        ({"template": {"nativeSpecification": "-v A=" + "x" * 10**6}}, "less than 128 KiB"),
        ({"worker_extra_args": ["--preload", "x" * 10**6]}, "less than 128 KiB"),
        ({"worker_extra_args": ["--preload", "x" * 10**5] * 30}, "less than 1,024 KiB"),
        ({"template": {"args": ["--preload", "x" * 10**6]}}, "less than 128 KiB"),
        ({"resources": {"GPU": "one"}}, "resources="),
        ({"script": "missing.sh"}, "no file .*missing.sh"),
        ({"security": "yes please"}, "distributed.Security"),
        ({"n_workers": 10**9}, "max_jobs is 10,000"),
        ({"connection_file": __file__}, "exists"),
        ({"shebang": "#!/bin/zsh"}, "use login_shell=True"),
        ({"partition": "a", "cores": 0}, "use queue=.*\nBad cores"),
        ({"job_extra": "-V"}, "'job_extra' here: use job_extra_directives="),
        ({"env_extra": ["true"]}, "'env_extra' here: use job_script_prologue="),
        ({"extra": ["--no-nanny"]}, "'extra' here: use worker_extra_args="),
        ({"header_skip": ["--mem"]}, "'header_skip' here: use job_directives_skip="),
        ({"cleanup_interval": 100}, "'cleanup_interval' here: .*leave it out"),
        ({"copy_script": False}, "'copy_script' here: .*remoteCommand"),
        ({"preexec_commands": ["true"]}, "'preexec_commands' here: use job_script_prologue="),
        ({"ip": "127.0.0.1"}, "'ip' here: use host in scheduler_options="),
        ({"hostname": "localhost"}, "'hostname' here: use contact_address in scheduler_options="),
        ({"diagnostics_port": None}, "'diagnostics_port' here: use dashboard_address="),
        ({"dialect": "slurn"}, "dialect='slurn'.*Did you mean 'slurm'"),
        ({"scheduler_options": {"protocol": "tcp"}}, "security=False"),
        ({"scheduler_options": {"contact_address": "a:b"}}, "contact_address 'a:b'"),
    ],
)
def test_bad_keywords_are_named_before_anything_starts(keywords, message):
    before = psutil.Process().children()
    with pytest.raises((TypeError, ValueError), match=message):
        DRMAACluster(**{"backend": "local", **keywords})
    assert set(psutil.Process().children()) <= set(before)
    assert not list(Path().iterdir())


def test_importing_starts_nothing_and_needs_no_library():
    program = (
        "import sys, threading, psutil, dask_drmaa.cli\n"
        "assert 'dask' not in sys.modules\n"
        "from dask_drmaa import *\n"
        "print('drmaa' in sys.modules, threading.active_count(), psutil.Process().children())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False 1 []\n"


def test_a_system_that_is_registered_after_the_import_can_be_chosen(monkeypatch):
    monkeypatch.setattr(registry, "backend_names", lambda: ["toy"])
    monkeypatch.setattr(registry, "drmaa_dialect_names", lambda: ["toy"])
    cluster, _ = options.parse({"backend": "toy", "dialect": "toy"})
    assert (cluster.backend, cluster.dialect) == ("toy", "toy")


def test_importing_the_keywords_asks_the_registry_nothing():
    program = (
        "from dask_drmaa.backends import registry\n"
        "del registry.backend_names, registry.drmaa_dialect_names, registry.foreign_options\n"
        "import dask_drmaa.config.defaults"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_importing_a_cluster_passes_on_the_error_for_a_dask_that_lacks_a_member():
    program = """if True:
        import distributed
        del distributed.Client._handle_cancelled_keys
        for name in ("DRMAACluster", "SGECluster", "jobqueue"):
            try:
                exec(f"from dask_drmaa import {name}")
            except ImportError as error:
                print(error)
    """
    errors = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert errors.count("lacks Client._handle_cancelled_keys") == 3
    assert errors.count("The versions that work are") == 3
