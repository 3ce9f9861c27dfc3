"""A reader sees a file's old content or its new content, and nothing in between."""

import errno
import os
import stat

import pytest

from dask_drmaa.utils import atomic


@pytest.fixture
def path(tmp_path):
    """A file that anyone may read, alone in its directory."""
    path = tmp_path / "record.json"
    path.write_bytes(b"old")
    path.chmod(0o644)
    return path


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_new_file_is_private_and_no_draft_is_left(tmp_path):
    atomic.write(tmp_path / "key", b"secret")
    [written] = tmp_path.iterdir()
    assert (written.name, written.read_bytes(), mode_of(written)) == ("key", b"secret", 0o600)


@pytest.mark.parametrize("mode", [0o400, 0o666, 0o700], ids=oct)
def test_the_mode_is_the_one_given_whatever_the_umask_and_the_old_file_say(path, mode):
    atomic.write(path, b"new", mode=mode)
    assert (path.read_bytes(), mode_of(path)) == (b"new", mode)


def test_a_reader_that_has_the_file_open_keeps_the_old_content(path):
    with path.open("rb") as reader:
        atomic.write(path, b"new and longer")
        assert (reader.read(), path.read_bytes()) == (b"old", b"new and longer")


def test_a_symbolic_link_is_replaced_and_not_followed(path):
    link = path.with_name("link")
    link.symlink_to(path)
    atomic.write(link, b"new")
    assert (link.is_symlink(), link.read_bytes(), path.read_bytes()) == (False, b"new", b"old")


@pytest.mark.parametrize(("durable", "expected"), [(True, [(b"new", b"old")]), (False, [])])
def test_a_durable_write_is_synced_before_it_gets_its_name(path, monkeypatch, durable, expected):
    synced = []

    def fsync(descriptor):
        synced.append((os.pread(descriptor, 100, 0), path.read_bytes()))

    monkeypatch.setattr(os, "fsync", fsync)
    atomic.write(path, b"new", durable=durable)
    assert synced == expected


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "Full"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("step", ["chmod", "fsync", "replace"])
def test_a_failed_write_leaves_the_old_file_and_no_draft(path, monkeypatch, step, error):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(os, step, fail)
        atomic.write(path, b"new", durable=True)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")
