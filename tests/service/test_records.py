"""The records of detached clusters: who can read them, and what happens when they are wrong."""

import json
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cells import wait_until
from helpers import run

from dask_drmaa import DRMAACluster
from dask_drmaa.service import records
from dask_drmaa.service.record import Record

STATE = Path(".local/state/dask-drmaa")
FORMAT_1 = Path(__file__).with_name("record-1.json")


def stored(**changes):
    path = STATE / "night/0123abcd/record.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({**json.loads(FORMAT_1.read_text()), **changes}))
    return path


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../up", "a/b", "/etc", "a b", "-x", "é", "a\n", "x" * 300, None]
)
def test_a_name_is_never_a_path(name):
    for use in (DRMAACluster.detached, DRMAACluster.from_name, records.clear):
        with pytest.raises(ValueError, match="Bad name"):
            use(name)
    assert list(Path().iterdir()) == []


def test_format_1_is_read_whole():
    stored()
    assert json.loads(records.read("night").encoded()) == json.loads(FORMAT_1.read_text())


def test_an_unknown_name_gets_a_hint_and_a_newer_format_is_left_alone():
    path = stored(format=2)
    with pytest.raises(ValueError, match="Did you mean 'night'"):
        DRMAACluster.from_name("nihgt")
    assert "format 2, which needs a newer dask_drmaa" in run("stop", "night").stderr
    assert path.exists()


@pytest.mark.parametrize(
    "damage",
    [b"", b'{"format": 1', b"\xff\x00", b"[]", b'{"format": 1}', {"pid": "12"}, {"format": "1"},
     {"tags": [["dask-0123abcd-", "/"]]}, {"tags": [[1]]}, {"token": "other"}, None],
)  # fmt: skip
def test_any_damage_is_named_with_the_way_to_clear_it(damage):
    path = stored(**damage if isinstance(damage, dict) else {})
    if not isinstance(damage, dict):
        path.unlink() if damage is None else path.write_bytes(damage)
    with pytest.raises(ValueError, match=r"'night' is damaged.*run: dask-drmaa stop night"):
        records.read_now("night")


@pytest.mark.on("slurm")
def test_a_damaged_record_is_listed_and_stop_clears_it(system):
    stored().write_text("{")
    assert "is damaged" in run("list").stderr
    assert "is cleared" in run("stop", "night").stdout
    assert list(STATE.iterdir()) == []


def test_one_claim_wins_and_a_late_removal_spares_the_next():
    claims = [Record("night", f"token{number}") for number in range(16)]
    with ThreadPoolExecutor(16) as threads:
        won = list(threads.map(records.claim, claims))
    assert won.count(True) == 1
    winner = claims[won.index(True)]
    records.remove(winner)
    assert records.claim(Record("night", "next"))
    records.remove(winner)
    assert records.read("night").token == "next"
    assert [path.name for path in STATE.iterdir()] == ["night"]


@pytest.mark.on("local+process")
def test_a_live_record_is_private_and_is_mended(system, tmp_path, monkeypatch):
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
