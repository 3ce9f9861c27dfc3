"""The journal's file: a log of changes to a few **tables**, each of which is a dict.

The file is the line ``HEADER``, followed by **entries**. An entry is ``_MARKER``, the length and
the CRC-32 of its content as little-endian numbers of 64 and 32 bits, and then that content: a
pickle of ``{table: {key: value}}``. A value of None deletes its key. After damage, reading goes on
at the next marker that begins an intact entry.

The pickles hold only built-in types, so reading needs neither Dask nor the user's modules. The
tables, in the order in which they are written:

``sources``
    By path: the pinned source, and whether it is in use.
``graphs``
    By a random id: the pickled definitions of a batch of tasks.
``fired``, ``awaited``
    The keys that were given to ``fire_and_forget``, and those of clients' futures at a hand-over.
``tasks``
    By key: the id of its graph, and the keys of its inputs.
``results``
    By key: the id of its graph, its record's file, offset and size, and the result's size and type.
``failures``
    By key: the id of its graph, what ``failures()`` shows, and the exception and traceback.
``datasets``
    By name: the keys and the serialized value.
``cluster``
    The entries ``pools``, ``plugins``, ``usage``, ``warnings`` and ``progress``.

All functions here block.
"""

import contextlib
import io
import itertools
import os
import pickle
import re
import struct
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from ..errors import newer_format
from ..utils import permissions
from .records import Progress

FORMAT = 1
HEADER = f"dask_drmaa journal, format {FORMAT}\n".encode()
#: The directory, in a detached cluster's log directory, that has all which outlives its scheduler.
DIRECTORY = "saved"
TABLES = ("sources", "graphs", "fired", "awaited", "tasks", "results", "failures", "datasets",
          "cluster")  # fmt: skip

_MARKER = b"\xd7\x4a\x9e\x03journal\xf1"
_ENTRY_HEADER = struct.Struct(f"<{len(_MARKER)}sQI")
#: An entry has at most this many changes, so that damage costs little and pickling one is quick.
_CHANGES_PER_ENTRY = 500
#: The file is compacted when it is twice as large as after the last time, and larger than this.
_LEAST_TO_COMPACT = 2**20

Tables = dict[str, dict[Any, Any]]


def empty() -> Tables:
    return {name: {} for name in TABLES}


class Contents(NamedTuple):
    """The tables after all intact entries."""

    tables: Tables
    #: The offset and size of each damaged range that has intact entries after it.
    damage: list[tuple[int, int]]
    #: The bytes after the last intact entry, as when the scheduler was killed while it wrote.
    torn_bytes: int


def read(path: Path) -> Contents:
    """Read a journal. Raise ``ValueError`` if it has a newer format."""
    data = path.read_bytes()
    if (found := re.match(rb"dask_drmaa journal, format (\d+)\n", data)) and int(found[1]) > FORMAT:
        raise newer_format(path, int(found[1]))
    return _decode(data)


def _decode(data: bytes) -> Contents:
    tables, damage, end = empty(), [], min(len(HEADER), len(data))
    position = data.find(_MARKER)
    while 0 <= position <= len(data) - _ENTRY_HEADER.size:
        _, size, checksum = _ENTRY_HEADER.unpack_from(data, position)
        start = position + _ENTRY_HEADER.size
        content = memoryview(data)[start : start + size]
        if not size or len(content) < size or crc32(content) != checksum:
            position = data.find(_MARKER, position + 1)
            continue
        if position > end:
            damage.append((end, position - end))
        for name, changes in pickle.loads(content).items():
            tables[name].update(changes)
            for key in [key for key, value in changes.items() if value is None]:
                del tables[name][key]
        end = start + size
        position = data.find(_MARKER, end)
    # What belongs to an earlier task with the same key is left if its deletion was damaged.
    graph_of = {key: graph for key, (graph, _) in tables["tasks"].items()}
    for name in ("results", "failures"):
        tables[name] = {key: it for key, it in tables[name].items() if graph_of.get(key) == it[0]}
    in_use = set(graph_of.values())
    tables["graphs"] = {key: it for key, it in tables["graphs"].items() if key in in_use}
    return Contents(tables, damage, len(data) - end)


def _encode(tables: Mapping[str, Mapping[Any, Any]]) -> Iterator[bytes]:
    """Yield the entries for these changes. Each source and graph has its own, being large."""
    changes = ((name, item) for name in TABLES[2:] for item in tables.get(name, {}).items())
    batches = iter(lambda: list(itertools.islice(changes, _CHANGES_PER_ENTRY)), [])
    large = ([(name, item)] for name in TABLES[:2] for item in tables.get(name, {}).items())
    for batch in itertools.chain(large, batches):
        entry: Tables = {}
        for name, (key, value) in batch:
            entry.setdefault(name, {})[key] = value
        content = pickle.dumps(entry, protocol=5)
        yield _ENTRY_HEADER.pack(_MARKER, len(content), crc32(content)) + content


class Writer:
    """Appends to a journal. One thread at a time may use it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: io.FileIO | None = None
        #: The file's size after the last complete write, and after the last compaction.
        self._size = self._compact_size = 0

    def replace(self, tables: Tables, progress: Progress = lambda: None) -> None:
        """Begin a new file with these tables. It takes the old one's place when it is on disk."""
        permissions.make_private_directory(self.path.parent)
        descriptor, draft = tempfile.mkstemp(prefix=".", dir=self.path.parent)
        file = io.FileIO(descriptor, "r+")
        try:
            _write(file, itertools.chain([HEADER], _encode(tables)), progress)
            os.replace(draft, self.path)
        except BaseException:
            file.close()
            Path(draft).unlink(missing_ok=True)
            raise
        self.close()
        self._file, self._size, self._compact_size = file, file.tell(), file.tell()
        _sync_directory(self.path.parent)

    def append(self, changes: Tables, progress: Progress, has_shrunk: bool = False) -> None:
        """Write changes to disk. After an ``OSError``, the same changes may be written again.

        ``has_shrunk`` says that much has been deleted, so that compacting is worth it.
        """
        if (file := self._file) is None:
            raise FileNotFoundError(f"{self.path} has not been begun")
        try:
            is_deleted = False
            if not os.path.samestat(os.stat(self.path), os.fstat(file.fileno())):
                raise FileExistsError(f"another scheduler has taken over {self.path}")
        except FileNotFoundError:
            is_deleted = True
        file.truncate(file.seek(self._size))
        _write(file, _encode(changes), progress)
        self._size = file.tell()
        is_large = self._size > max(0 if has_shrunk else 2 * self._compact_size, _LEAST_TO_COMPACT)
        if is_deleted or is_large:
            file.seek(0)
            # Damage stays where it is, so that the next scheduler can say what it has cost.
            if not (contents := _decode(file.readall())).damage or is_deleted:
                self.replace(contents.tables, progress)
            self._compact_size = self._size

    def close(self) -> None:
        if self._file:
            self._file.close()


def _write(file: io.FileIO, parts: Iterator[bytes], progress: Progress) -> None:
    for part in (memoryview(it) for it in parts):
        while part:
            part = part[file.write(part[: 2**24]) :]
            progress()
    os.fsync(file.fileno())


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    with contextlib.suppress(OSError):  # not every file system can
        os.fsync(descriptor)
    os.close(descriptor)
