"""The journal's file: what is read back after writes, compaction, damage and a torn end."""

import errno
import os
import shutil
import stat
from pathlib import Path

import pytest
from helpers import FIXTURES

from dask_drmaa.detached import saved
from dask_drmaa.detached.records import Record
from dask_drmaa.store import journal

PATH = Path("saved/journal")
RECORD = Record(log_directory=".")


def nothing():
    pass


@pytest.fixture
def writer():
    writer = journal.Writer(PATH)
    writer.replace(journal.empty())
    yield writer
    writer.close()


def add_task(writer, key, graph=b"graph"):
    """Write one task with its result, and return where the file then ends."""
    tasks, results = {key: (key, [])}, {key: (key, "file", 0, 1, 1, "int")}
    count = len(journal.read(PATH).tables["tasks"]) + 1
    progress = {"progress": {"sizes": {"tasks": count, "results": count}}}
    changes = {"graphs": {key: graph}, "tasks": tasks, "results": results, "cluster": progress}
    writer.append(changes, nothing)
    return PATH.stat().st_size


def test_changes_apply_in_order_and_the_file_is_private(writer):
    writer.append({"fired": dict.fromkeys(range(2000), True)}, nothing)
    writer.append({"fired": dict.fromkeys(range(1, 3000))}, nothing)
    assert journal.read(PATH) == ({**journal.empty(), "fired": {0: True}}, [], 0)
    assert [stat.S_IMODE(it.stat().st_mode) for it in (PATH, PATH.parent)] == [0o600, 0o700]


def test_a_file_that_is_cut_anywhere_keeps_all_that_was_written_before(writer):
    ends = [add_task(writer, key) for key in "ab"]
    whole = PATH.read_bytes()
    for size in range(len(whole) + 1):
        PATH.write_bytes(whole[:size])
        contents = journal.read(PATH)
        assert list(contents.tables["results"]) == ["a", "b"][: sum(size >= end for end in ends)]
        assert not contents.damage
    PATH.write_bytes(whole[:-3])
    assert "bytes of the journal saved/journal cannot be read" in saved.describe_damage(
        RECORD, journal.read(PATH)
    )


def test_any_damaged_byte_costs_only_its_own_entry_and_is_accounted_for(writer):
    start, end, _ = (add_task(writer, key) for key in "abc")
    whole = PATH.read_bytes()
    for position in range(start, end):
        PATH.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        contents = journal.read(PATH)
        assert {"a", "c"} <= contents.tables["results"].keys() & contents.tables["graphs"].keys()
        [(offset, size)] = contents.damage
        assert start <= offset <= position < offset + size <= end
        assert "has lost 1 of its tasks" in saved.describe_damage(RECORD, contents)


def test_a_result_never_passes_to_a_later_task_with_the_same_key(writer):
    add_task(writer, "a")
    writer.append({"tasks": {"a": ("another graph", [])}}, nothing)  # the deletions are lost
    assert journal.read(PATH).tables["results"] == {}


def test_the_file_stays_small_while_tasks_come_and_go(writer):
    add_task(writer, "stays")
    for key in range(200):
        assert add_task(writer, key, graph=bytes(100_000)) < 1.3 * 2**20
        writer.append({"tasks": {key: None}}, nothing)
    assert list(journal.read(PATH).tables["graphs"]) == ["stays"]
    assert os.listdir(PATH.parent) == ["journal"]


def test_a_failed_write_can_be_repeated(writer, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "full")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(os, "fsync", fail)
        writer.append({"fired": {"long" * 100: True}}, nothing)
    writer.append({"fired": {"a": True}}, nothing)
    assert journal.read(PATH) == ({**journal.empty(), "fired": {"a": True}}, [], 0)


def test_a_deleted_file_comes_back_but_another_writers_is_left_alone(writer):
    add_task(writer, "a")
    PATH.unlink()
    PATH.parent.rmdir()
    writer.append({"fired": {"a": True}}, nothing)
    assert list(journal.read(PATH).tables["tasks"]) == ["a"]

    successor = journal.Writer(PATH)
    successor.replace(journal.empty())
    successor.close()
    with pytest.raises(OSError, match="another scheduler has taken over"):
        writer.append({"fired": {"b": True}}, nothing)
    assert journal.read(PATH).tables == journal.empty()


def test_a_newer_format_is_refused_and_kept():
    PATH.parent.mkdir()
    PATH.write_bytes(b"dask_drmaa journal, format 2\nanything")
    with pytest.raises(ValueError, match="format 2, which needs a newer dask_drmaa"):
        saved.read(RECORD)
    saved.discard_unless_owed(RECORD)
    assert PATH.exists()


def test_a_journal_of_format_1_opens():
    PATH.parent.mkdir()
    shutil.copy(FIXTURES / "journal-1", PATH)
    report = saved.report(RECORD)
    assert report["tasks"] == {"done": 1, "failed": 1, "running": 0, "pending": 0}
    assert (report["results"], report["failures"][0]["cause"]) == (1, "ValueError('no luck')")
    assert journal.read(PATH).tables["results"] == {"a": ("1a", "0a.records", 27, 13, 28, "int")}
    assert not report["warnings"]
