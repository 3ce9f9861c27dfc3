"""Plug-ins, which are found through entry points, and only when they are needed."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from helpers import ON_LOOPBACK, ROOT

BROKEN = {
    "raises": "raise RuntimeError('no licence')",
    "exits": "raise SystemExit('no licence')",
    "mistyped": "SYSTEM = 3",
    "misnamed": "from toy import SYSTEM",
}


@pytest.fixture
def python(tmp_path):
    """Run code in a Python that has the toy plug-in and broken ones, and return its output."""
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    entries = [f"{name} = {name}:SYSTEM" for name in BROKEN] + ["local = raises:SYSTEM"]
    (info / "entry_points.txt").write_text("\n".join(["[dask_drmaa.backends]", *entries]))
    for name, text in BROKEN.items():
        Path(f"{name}.py").write_text(text)

    def run(code, **variables):
        env = {**os.environ, "PYTHONPATH": f"{tmp_path}:{ROOT / 'tests'}", **variables}
        command = [sys.executable, "-c", textwrap.dedent(code)]
        return subprocess.check_output(command, env=env, text=True, timeout=120)

    return run


OPEN = """
import asyncio, pathlib, sys
from dask_drmaa import BatchSystemError
from dask_drmaa.backends import registry
from dask_drmaa.backends.keeper.client import KeeperClient
from dask_drmaa.backends.keeper.ledger import Ledger
from dask_drmaa.backends.requests import ClusterTag

def open_backend(name):
    keeper = KeeperClient(Ledger(name, None, ClusterTag("tag", pathlib.Path("private"))), 60)
    try:
        return asyncio.run(keeper.open()).system
    except BatchSystemError as error:
        return error
    finally:
        keeper.discard()
"""


def test_a_built_in_backend_costs_no_scan_and_no_dask(python):
    code = """
print(open_backend(registry.check_backend("local")), registry.check_dialect("slurm"))
import dask_drmaa.backends.keeper.server
print({"importlib.metadata", "dask", "toy"} & set(sys.modules))
"""
    assert python(OPEN + code) == "local processes slurm\nset()\n"


def test_a_broken_plugin_fails_only_those_who_ask_for_it(python):
    output = python(f"""
        from dask_drmaa import BatchSystemError, DRMAACluster
        for backend in ("local", *{list(BROKEN)}):
            try:
                DRMAACluster(backend=backend, scheduler_options={ON_LOOPBACK}).close()
                print(backend, "works")
            except BatchSystemError as error:
                print(error)
    """).splitlines()
    assert output[0] == "local works"
    reasons = ["no licence", "no licence", "named 'mistyped'", "named 'misnamed'"]
    for line, name, reason in zip(output[1:], BROKEN, reasons, strict=True):
        assert f"The backend {name!r} cannot be loaded from {name}:SYSTEM" in line
        assert reason in line


def test_auto_tries_a_plugin_whose_command_is_there(python, tmp_path):
    variables = {"DRMAA_LIBRARY_PATH": "/none", "TOY_SPOOL": str(tmp_path)}
    code = OPEN + "print(open_backend('auto'))"
    assert python(code, PATH=str(ROOT / "tests/toy"), **variables) == "Toy 1.0\n"
    error = python(code, PATH="", **variables)
    assert "toy: There is no toyq on the PATH" in error
    assert "raises: The backend 'raises' cannot be loaded" in error


def test_a_plugins_name_and_variables_count_like_built_in_ones(python):
    code = """
        from dask_drmaa.backends import registry
        print(registry.site_environment()["TOY_SPOOL"], registry.in_a_job({"TOY_JOB_ID": "1+1"}))
        print(registry.check_backend("toy"))
        try:
            registry.check_backend("toi")
        except ValueError as error:
            print(error)
    """
    expected = "/spool True\ntoy\nthere is no such choice. Did you mean 'toy'?\n"
    assert python(code, TOY_SPOOL="/spool") == expected
