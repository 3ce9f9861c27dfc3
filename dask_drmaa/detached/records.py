"""Read and write the records of detached clusters. This imports no Dask, so that listing is quick.

A cluster has the directory ``<name>/<token>``. Its maker writes ``start.json`` there, and then its
service ``record.json``, which is the one that counts. Only renames change who has a name,
since those are atomic over NFS too.
"""

import contextlib
import errno
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

from ..errors import suggestion
from ..utils import atomic, checks
from .record import BEAT_SECONDS, FORMAT, Record, root

_FILES = ("record.json", "start.json")


class NoRecordError(ValueError):
    """No cluster has that name."""


class DamagedRecordError(ValueError):
    """The name is taken, but what it stands for cannot be read."""


def checked(name: object) -> str:
    """A name is never a path."""
    return str(checks.one("name", "" if name is None else name, _name))


def _name(value: object) -> str:
    if len(name := checks.name(value)) > 100:
        raise ValueError("give at most 100 characters")
    return name


def names() -> list[str]:
    return sorted(directory.name for directory in root().glob("[!.]*") if directory.is_dir())


# Reading


def read(name: str) -> Record:
    """The service mends a damaged record, so this gives it the time to."""
    try:
        return read_now(name)
    except (DamagedRecordError, OSError):  # NFS fails a read of a file that is being replaced
        time.sleep(1.5 * BEAT_SECONDS)
        return read_now(name)


def read_now(name: str) -> Record:
    directory = root() / checked(name)
    for path in (path for file in _FILES for path in directory.glob(f"[!.]*/{file}")):
        with contextlib.suppress(FileNotFoundError):  # it has just been removed
            return _decoded(path)
    if any(directory.glob("*")):
        raise _damaged(directory.name, directory)
    others = [other for other in names() if other != name]
    hint = suggestion(name, others) if others else "None is running."
    raise NoRecordError(f"There is no detached cluster named {name!r}. {hint}")


def copies(name: str) -> dict[str, Record | None]:
    """By token: the record from any file that is whole."""
    found: dict[str, Record | None] = {}
    for directory in (root() / checked(name)).glob(8 * "[0-9a-f]"):
        found[directory.name] = None
        for file in reversed(_FILES):
            with contextlib.suppress(OSError, ValueError):
                found[directory.name] = _decoded(directory / file)
    return found


def _decoded(path: Path) -> Record:
    name, token = path.parts[-3:-1]
    try:
        fields = json.loads(path.read_bytes())
        version = fields.pop("format")
        if version == FORMAT and _is_whole(record := Record(**fields), name, token):
            return record
    except (AttributeError, KeyError, TypeError, ValueError):
        raise _damaged(name, path) from None
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(f"{path} has format {version}, which needs a newer dask_drmaa.")
    raise _damaged(name, path)


def _is_whole(record: Record, name: str, token: str) -> bool:
    usual = vars(Record())
    return (
        all(type(value) is type(usual[key]) for key, value in vars(record).items())
        and (record.name, record.token) == (name, token)
        # Cleaning up deletes these directories, and cancels whatever has these tags.
        and all(token in prefix and token in private for prefix, private in record.tags)
    )


def _damaged(name: str, path: Path) -> DamagedRecordError:
    return DamagedRecordError(
        f"The record of the cluster {name!r} is damaged ({path}). "
        f"To clear it, run: dask-drmaa stop {name}"
    )


def last_beat(record: Record) -> float:
    """When its record was last touched. Opening the file gets past the cache of an NFS client."""
    with contextlib.suppress(OSError), open(record.directory / _FILES[0]) as file:
        return os.fstat(file.fileno()).st_mtime
    return record.made_at


# Writing


def claim(record: Record) -> bool:
    """Take the name, unless it is taken."""
    root().mkdir(parents=True, exist_ok=True)
    root().chmod(0o700)
    draft = Path(tempfile.mkdtemp(prefix=".", dir=root()))
    try:
        (draft / record.token).mkdir(0o700)
        atomic.write(draft / record.token / _FILES[1], record.encoded(), durable=True)
        draft.rename(record.directory.parent)  # this replaces a directory only if that is empty
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
            raise
    # NFS may repeat a rename that has worked, and report the failure of the second try.
    return record.directory.exists()


def write(record: Record, as_maker: bool = False) -> None:
    atomic.write(record.directory / _FILES[as_maker], record.encoded(), durable=True)
    if record.swept:  # those files may hold keys
        for path in set(record.directory.glob("[!.]*")) - {record.directory / _FILES[0]}:
            path.unlink(missing_ok=True)


def refresh(record: Record) -> None:
    """For the service: show that it lives, and put right whatever has happened to its record."""
    path = record.directory / _FILES[0]
    if path.exists() and path.read_bytes() == record.encoded():
        os.utime(path)
    elif record.directory.exists() or (not record.ending and claim(record)):
        write(record)
        if record.address and not record.swept:  # a second copy, in case of damage
            write(record, as_maker=True)


def remove(record: Record) -> None:
    """This leaves alone a later cluster of that name."""
    _discard(record.directory)
    with contextlib.suppress(OSError):
        record.directory.parent.rmdir()


def clear(name: str) -> None:
    """Free the name, whatever has it."""
    _discard(root() / checked(name))


def _discard(directory: Path) -> None:
    with (
        contextlib.suppress(FileNotFoundError),
        tempfile.TemporaryDirectory(prefix=".", dir=root(), ignore_cleanup_errors=True) as bin,
    ):
        directory.rename(Path(bin, "record"))
