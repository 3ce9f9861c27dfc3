"""Account for the store's space: where each record is, and where the next ones go. No I/O.

Files only grow. A record is **live** until it is removed, and its bytes are then **garbage**. That
space comes back when the file is **compacted**: its live records are copied, and it is deleted.

A file has one writer at a time, who first reserves the space. So the store never exceeds its limit,
and has only as many files that still grow as there have been writers at once. Its space::

    |<------------------------------ limit ------------------------------>|
    |<--------------------- capacity -------------------->| max_file_size |
    |<------------- size -------------->|<----- free ---->|  (to compact) |
    |   live   |  garbage  |  reserved  |
"""

import os
import secrets
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from .records import HEADER, Location

_K = TypeVar("_K", bound=Hashable)

#: A file grows to this fraction of the limit, unless one record is larger. As much space again is
#: kept free, so that a full store can still be compacted.
_FILE_FRACTION = 1 / 32
#: A file is worth compacting if this fraction of it is garbage, and that is not just a few records.
_GARBAGE_FRACTION = 1 / 4
_LEAST_GARBAGE = 2**16


@dataclass(eq=False)
class File(Generic[_K]):
    """One of the store's files."""

    path: str
    #: The most bytes that the file may have now, with any space that is reserved.
    size: int = len(HEADER)
    #: Where its last record ends.
    written: int = 0
    #: The keys and the bytes of its live records.
    keys: set[_K] = field(default_factory=set)
    live: int = 0
    is_being_written: bool = False
    #: A sealed file gets no more records.
    is_sealed: bool = False
    #: Whether a record has come or gone since the last call of ``Index.choose_to_compact``.
    has_changed: bool = True

    @property
    def garbage(self) -> int:
        return self.size - len(HEADER) - self.live


class Index(Generic[_K]):
    """The files of a store, and the location of each key's record. Sizes are in bytes."""

    def __init__(self, directory: str, limit: int) -> None:
        self.directory, self.limit = directory, limit
        self.locations: dict[_K, Location] = {}
        self.files: dict[str, File[_K]] = {}
        #: The sums of the files' sizes, and of their live records.
        self.size = self.live = 0
        #: Called with a key whose record has come, moved or gone.
        self.on_change: Callable[[_K], object] = lambda _: None

    @property
    def max_file_size(self) -> int:
        return int(self.limit * _FILE_FRACTION)

    @property
    def capacity(self) -> int:
        """The most that new records may fill."""
        return self.limit - self.max_file_size

    @property
    def free(self) -> int:
        """The space that can be reserved for new records now."""
        return self.capacity - self.size - len(HEADER)

    @property
    def written(self) -> int:
        """The bytes that are in the files, without the space that is reserved."""
        return sum(file.written for file in self.files.values())

    def reserve(self, size: int) -> Location:
        """Reserve space at the end of a file, until ``finish`` is called with the result."""
        for file in self.files.values():
            if (
                not (file.is_being_written or file.is_sealed)
                and file.size + size <= self.max_file_size
            ):
                break
        else:
            file = File(os.path.join(self.directory, f"{secrets.token_hex(6)}.records"))
            self.files[file.path] = file
            self.size += file.size
        space = Location(file.path, file.size, size)
        file.is_being_written = True
        self._resize(file, space.end)
        return space

    def finish(self, space: Location, used: int | None) -> None:
        """Give back the part of a reservation that was not used.

        None means that the writer has failed or gone. The file is then sealed, since nobody knows
        where it ends.
        """
        file = self.files[space.path]
        file.is_being_written = False
        if used is None:
            file.is_sealed = True
        else:
            self._resize(file, space.offset + used)

    def add(self, key: _K, location: Location) -> None:
        """Note a key's record. An earlier one becomes garbage."""
        self.remove(key)
        file = self.files[location.path]
        self.locations[key] = location._replace(path=file.path)  # all share one string
        file.keys.add(key)
        file.written = max(file.written, location.end)
        self._count(file, location.size)
        self.on_change(key)

    def remove(self, key: _K) -> None:
        if location := self.locations.pop(key, None):
            file = self.files[location.path]
            file.keys.remove(key)
            self._count(file, -location.size)
            self.on_change(key)

    def adopt(self, path: str, size: int) -> None:
        """Add a file that an earlier scheduler has left. It gets no more records."""
        self.files[path] = File(path, max(size, len(HEADER)), is_sealed=True)
        self.size += self.files[path].size

    def choose_to_compact(self, is_urgent: bool) -> list[File[_K]]:
        """Return the files to compact, those with the largest share of garbage first.

        A file that has changed since the last call is left alone, since its other records may soon
        go too. If space is urgently needed, any garbage will do.
        """
        chosen = []
        for file in [file for file in self.files.values() if not file.is_being_written]:
            has_much = file.garbage >= max(_GARBAGE_FRACTION * file.size, _LEAST_GARBAGE)
            if not file.keys or (has_much and not file.has_changed) or (is_urgent and file.garbage):
                chosen.append(file)
            file.has_changed = False
        return sorted(chosen, key=lambda file: file.live / file.size)

    def can_copy(self, file: File[_K]) -> bool:
        """Return whether there is space for a copy of the file's live records."""
        return self.size + len(HEADER) + file.live <= self.limit

    def forget(self, file: File[_K]) -> None:
        """Note that a file without live records has been deleted."""
        self.size -= self.files.pop(file.path).size

    def _resize(self, file: File[_K], size: int) -> None:
        self.size, file.size = self.size + size - file.size, size

    def _count(self, file: File[_K], change: int) -> None:
        self.live, file.live, file.has_changed = self.live + change, file.live + change, True
