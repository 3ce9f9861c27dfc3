"""Write values to a store file as checksummed records, and read them back.

A file is the line ``HEADER``, followed by records. A **record** is one pickled value, cut into
**blocks**. Each block has its length and a CRC-32 in front of it, as two little-endian 32-bit
numbers. The CRC covers the file's name, the record's offset and all of the record's blocks so far,
so a block that is intact but in the wrong place is noticed too.

Values are streamed. Neither writing nor reading makes a second copy of one in memory, and pickle
never sees a byte that has not been checked.

All functions here block, and call ``progress()`` whenever they get further. See ``watchdog``.
"""

import contextlib
import ctypes
import io
import mmap
import os
import pickle
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeVar

import cloudpickle
from zlib_ng.zlib_ng import crc32

_K = TypeVar("_K")
_T = TypeVar("_T")

FORMAT = 1
HEADER = f"dask_drmaa store, format {FORMAT}\n".encode()

_BLOCK_HEADER = struct.Struct("<II")
#: Blocks are large because after each one, a thread may wait 5 ms to get the GIL back.
_BLOCK_BYTES = 4 * 2**20
#: Data is synced this often, so that no single step takes long on a slow file system.
_SYNC_BYTES = 256 * 2**20

Progress = Callable[[], object]


class DamagedError(Exception):
    """A record is not what was written."""


class Location(NamedTuple):
    """A range of bytes in a file: a record, or the space that is reserved for some."""

    path: str
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class Outcome(NamedTuple):
    """What came of writing one value."""

    #: The record's offset, or None if it was not written.
    offset: int | None = None
    #: The record's size, also if it did not fit.
    size: int = 0
    #: False if the value cannot be pickled, or the record to be copied is damaged.
    is_storable: bool = True


def _first_checksum(path: str, offset: int) -> int:
    return crc32(f"{os.path.basename(path)}@{offset}".encode())


# Writing


class _RecordWriter:
    """What pickle writes one record to. Past the end of ``space``, it only counts the bytes."""

    def __init__(self, file: BinaryIO, space: Location, progress: Progress) -> None:
        self._file, self._limit, self._progress = file, space.end, progress
        self._offset = self._end = self._synced = file.tell()
        self._checksum = _first_checksum(space.path, self._offset)
        #: The file system's error. It tells that error from one that pickling has raised.
        self.error: OSError | None = None

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        for start in range(0, len(view), _BLOCK_BYTES):
            block = view[start : start + _BLOCK_BYTES]
            self._end += _BLOCK_HEADER.size + len(block)
            if self._end <= self._limit:
                self._write_block(block)
            self._progress()

    def _write_block(self, block: memoryview) -> None:
        self._checksum = crc32(block, self._checksum)
        try:
            self._file.write(_BLOCK_HEADER.pack(len(block), self._checksum))
            self._file.write(block)
            if self._end > self._synced + _SYNC_BYTES:
                os.fsync(self._file.fileno())
                self._synced = self._end
        except OSError as error:
            self.error = error
            raise

    def finish(self, is_complete: bool) -> Outcome:
        """Return the outcome, and remove a record that is incomplete or does not fit."""
        if is_complete and self._end <= self._limit:
            return Outcome(self._offset, self._end - self._offset)
        self._file.truncate(self._file.seek(self._offset))
        return Outcome(size=self._end - self._offset) if is_complete else Outcome(is_storable=False)


@contextlib.contextmanager
def _appending(space: Location) -> Iterator[BinaryIO]:
    """Open a file at its reserved space. Afterwards the data is on disk, for all hosts to read."""
    is_new = space.offset == len(HEADER)
    descriptor = os.open(space.path, os.O_WRONLY | (os.O_CREAT if is_new else 0), 0o600)
    with open(descriptor, "wb", buffering=2**20) as file:
        if is_new:
            file.write(HEADER)
        file.seek(space.offset)
        yield file
        file.flush()
        os.fsync(descriptor)


def write(values: Iterable[object], space: Location, progress: Progress) -> list[Outcome]:
    """Write a record for each value that fits in ``space``. After an ``OSError``, none counts."""
    outcomes = []
    with _appending(space) as file:
        for value in values:
            writer = _RecordWriter(file, space, progress)
            try:
                _Pickler(writer, protocol=5).dump(value)
            except BaseException:  # a class's own __reduce__ may raise anything
                if writer.error:
                    raise
                outcomes.append(writer.finish(is_complete=False))
            else:
                outcomes.append(writer.finish(is_complete=True))
    return outcomes


def copy(locations: Sequence[Location], space: Location, progress: Progress) -> list[Outcome]:
    """Copy records of one file to ``space``, except those that are damaged."""
    outcomes = []
    with open(locations[0].path, "rb") as source, _appending(space) as file:
        for location in locations:
            writer, is_intact = _RecordWriter(file, space, progress), True
            try:
                for block in Reader(source, location, progress).blocks():
                    writer.write(block)
            except DamagedError:
                is_intact = False
            outcomes.append(writer.finish(is_intact))
    return outcomes


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Preserve what plain pickle would lose, and a transfer between workers does not."""
        numpy = sys.modules.get("numpy")
        if numpy and type(value) is numpy.ndarray and value.size:
            if 0 in value.strides and not value.flags.writeable:  # broadcast, as from da.ones
                distinct = value[tuple(slice(None if step else 1) for step in value.strides)]
                return numpy.broadcast_to, (distinct.copy(), value.shape)
            if not (value.dtype.isnative or value.flags.forc):  # NumPy would swap its bytes
                return value.copy().__reduce_ex__(5)
        if type(value) is memoryview:  # cloudpickle would turn it into bytes
            if value.format == "B" and value.ndim == 1:
                return memoryview, (bytes(value) if value.readonly else bytearray(value),)
            return memoryview.cast, (memoryview(bytearray(value)), value.format, value.shape)
        return super().reducer_override(value)


# Reading


def read(
    locations: Mapping[_K, Location], decode: Callable[["Reader"], _T], progress: Progress
) -> tuple[dict[_K, _T], dict[_K, Exception]]:
    """Return the values that could be read, and an error for each of the others.

    Each file is opened once, and anew for each call, which makes NFS fetch what has been added.
    """
    values: dict[_K, _T] = {}
    errors: dict[_K, Exception] = {}
    for path, keys in by_file(locations).items():
        try:
            with open(path, "rb") as file:
                for key in keys:
                    try:
                        values[key] = decode(Reader(file, locations[key], progress))
                    except Exception as error:
                        errors[key] = error
        except OSError as error:
            errors.update(dict.fromkeys(keys, error))
    return values, errors


def by_file(locations: Mapping[_K, Location]) -> dict[str, list[_K]]:
    """Group the keys by the path of their file, each group in the order of its offsets."""
    groups: dict[str, list[_K]] = {}
    for key in sorted(locations, key=locations.__getitem__):
        groups.setdefault(locations[key].path, []).append(key)
    return groups


class Reader(io.RawIOBase):
    """One record as a stream. A read returns at most one block, after checking its CRC."""

    def __init__(self, file: io.BufferedReader, location: Location, progress: Progress) -> None:
        self._file, self._location, self._progress = file, location, progress
        self._position = file.seek(location.offset)
        self._checksum = _first_checksum(location.path, location.offset)
        #: The part of the last block for which the caller had no room.
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._rest and self._position < self._location.end:
            header = self._file.read(_BLOCK_HEADER.size).ljust(_BLOCK_HEADER.size, b"\0")
            size, checksum = _BLOCK_HEADER.unpack(header)
            if size <= len(buffer):  # read straight into the caller's memory
                _ask_for_huge_pages(buffer)
                return len(self._read_block(memoryview(buffer), size, checksum))
            spare = memoryview(bytearray(min(size, _BLOCK_BYTES)))
            self._rest = self._read_block(spare, size, checksum)
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    def _read_block(self, buffer: memoryview, size: int, checksum: int) -> memoryview:
        block = buffer[: self._file.readinto(buffer[:size])]
        self._checksum = crc32(block, self._checksum)
        if not size or len(block) < size or self._checksum != checksum:
            raise DamagedError(f"{self._location.path} is damaged near byte {self._position}")
        self._position += _BLOCK_HEADER.size + size
        self._progress()
        return block

    def blocks(self) -> Iterator[memoryview]:
        """Yield the blocks. Each is valid only until the next is taken."""
        buffer = memoryview(bytearray(min(self._location.size, _BLOCK_BYTES)))
        while size := self.readinto(buffer):
            yield buffer[:size]


def _ask_for_huge_pages(buffer: Any) -> None:
    """Ask Linux for huge pages, as NumPy does. Page faults take most of a large load's time."""
    if len(buffer) > _BLOCK_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(page, ctypes.c_size_t(len(buffer)), mmap.MADV_HUGEPAGE)


def load(reader: Reader) -> Any:
    """Decode a record by unpickling it."""
    return pickle.load(io.BufferedReader(reader))


def pickled(reader: Reader) -> bytearray:
    """Decode a record only as far as its pickle, for another process to load."""
    whole = bytearray()
    for block in reader.blocks():
        whole += block
    return whole


def verify(reader: Reader) -> None:
    """Decode nothing, so that a record is only read and checked."""
    for _ in reader.blocks():
        pass


def reference(location: Location) -> bytes:
    """Return a short pickle that reads the record's value in whichever process loads it."""
    return pickle.dumps(_Reference(location))


class _Reference(NamedTuple):
    location: Location

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_reference, tuple(self.location)


def _load_reference(path: str, offset: int, size: int) -> Any:
    try:
        with open(path, "rb") as file:
            return load(Reader(file, Location(path, offset, size), progress=lambda: None))
    except (DamagedError, OSError) as error:
        raise OSError(
            "This result is too large to pass through the scheduler, and cannot be read from the "
            f"store on this host ({error}). Use client.gather(futures, direct=True) while a "
            "worker is up, or give the scheduler more memory."
        ) from None
