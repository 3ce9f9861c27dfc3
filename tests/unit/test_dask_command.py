"""``dask drmaa`` is our command, and ``dask config list`` shows our defaults."""

import subprocess
import sys

import yaml
from helpers import run


def dask(*arguments):
    command = [sys.executable, "-m", "dask", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def test_dask_drmaa_has_the_same_output_and_status_as_our_own_command():
    for arguments in (["start", "--help"], ["--coers", "4"]):
        ours, through_dask = run(*arguments), dask("drmaa", *arguments)
        assert ours.stdout or ours.stderr
        assert {**vars(through_dask), "args": ours.args} == vars(ours)


def test_dask_config_list_shows_the_defaults_under_the_users_settings(monkeypatch):
    monkeypatch.setenv("DASK_DRMAA__MAX_JOBS", "7")
    section = yaml.safe_load(dask("config", "list").stdout)["drmaa"]
    section = {key.replace("_", "-"): value for key, value in section.items()}
    assert (section["max-jobs"], section["max-store"]) == (7, "10GiB")


def test_other_dask_commands_import_little_of_ours():
    code = "import sys, dask_drmaa.dask_cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "dask_drmaa.dask_cli" in modules
    assert not {"distributed", "dask_drmaa.backends", "dask_drmaa.cli"}.intersection(modules)
