"""The records of detached clusters: who can read them, and what happens when they are wrong."""

import shutil
import stat
from pathlib import Path

import pytest
from cells import wait_until
from helpers import STATE, run, stored_record

from dask_drmaa import DRMAACluster
from dask_drmaa.detached import records


@pytest.mark.on("slurm")
def test_a_damaged_record_is_listed_and_stop_clears_it(system):
    stored_record().write_text("{")
    assert "is damaged" in run("list").stderr
    assert "is cleared" in run("stop", "night").stdout
    assert list(STATE.iterdir()) == []


@pytest.mark.on("local+process")
def test_a_live_record_is_private_and_is_rewritten_after_damage(system, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    address = system.cluster(name="night").scheduler_address
    paths = list(Path("state").rglob("*"))
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths} == {0}
    assert {path.name for path in paths if path.is_file()} == {"start.json", "record.json"}
    for path in filter(Path.is_file, paths):
        path.write_text("{")
    with DRMAACluster.from_name("night") as cluster:
        assert cluster.scheduler_address == address
    shutil.rmtree("state")
    wait_until(records.names)
