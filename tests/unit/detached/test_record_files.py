"""Reading, claiming and removing the records of detached clusters."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import FORMAT_1, STATE, run, stored_record

from dask_drmaa import DRMAACluster, SubmissionError, WorkerStartError
from dask_drmaa.detached import records
from dask_drmaa.detached.records import Record


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../up", "a/b", "/etc", "a b", "-x", "é", "a\n", "x" * 300, None]
)
def test_a_name_is_never_a_path(name):
    for use in (DRMAACluster.detached, DRMAACluster.from_name, records.clear):
        with pytest.raises(ValueError, match="Bad name"):
            use(name)
    assert list(Path().iterdir()) == []


def test_every_field_of_format_1_is_read_and_written_back():
    stored_record()
    assert json.loads(records.read("night").encoded()) == json.loads(FORMAT_1.read_text())


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("SubmissionError", SubmissionError),
        ("FileExistsError", FileExistsError),
        ("", WorkerStartError),
        ("UnicodeEncodeError", WorkerStartError),  # this class cannot be made from a message
    ],
)
def test_a_failed_start_raises_the_recorded_kind_of_error(error, kind):
    stored_record(address="", ending="No luck.", error=error, swept=True, keys={})
    with pytest.raises(kind, match=r"'night' has failed to start\. No luck"):
        DRMAACluster.from_name("night")


def test_an_unknown_name_gets_a_hint_and_a_newer_format_is_left_alone():
    path = stored_record(format=2)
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
    path = stored_record(**damage if isinstance(damage, dict) else {})
    if not isinstance(damage, dict):
        path.unlink() if damage is None else path.write_bytes(damage)
    with pytest.raises(ValueError, match=r"'night' is damaged.*run: dask-drmaa stop night"):
        records.read_now("night")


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


def test_a_hint_says_which_names_are_not_running():
    stored_record(ending="It was killed.")
    with pytest.raises(ValueError, match=r"Choose from: night\. Not running: night\."):
        records.read("xyz")


def test_one_resume_wins_and_a_late_one_never_does():
    records.claim(ended := Record("night", "0123abcd", ending="It was killed."))
    claims = [Record("night", records.next_token(ended), pid=number) for number in range(16)]
    with ThreadPoolExecutor(16) as threads:
        won = list(threads.map(records.claim_after, [ended] * 16, claims))
    assert [records.read("night").pid] == [it.pid for it in itertools.compress(claims, won)]
    assert records.claim_after(claims[0], last := Record("night", records.next_token(claims[0])))
    assert not records.claim_after(ended, claims[0])
    assert [path.name for path in (STATE / "night").iterdir()] == [last.token]
