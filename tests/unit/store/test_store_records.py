"""A record gives back exactly what was written, or an error."""

import os
import pickle
import threading
import tracemalloc
import zlib

import numpy
import pytest

from dask_drmaa.store import records
from dask_drmaa.store.records import HEADER, DamagedError, Location

MIB = 2**20


def nothing():
    pass


def write(*values, size=2**40, path="a.records"):
    outcomes = records.write(values, Location(path, len(HEADER), size), nothing)
    return [None if it.offset is None else Location(path, it.offset, it.size) for it in outcomes]


def read(*locations):
    values, errors = records.read(dict(enumerate(locations)), records.load, nothing)
    return [values[n] if n in values else type(errors[n]) for n in range(len(locations))]


def test_a_file_has_format_1():
    write(7)
    block = pickle.dumps(7, protocol=5)
    checksum = zlib.crc32(b"a.records@27" + block)
    expected = len(block).to_bytes(4, "little") + checksum.to_bytes(4, "little") + block
    with open("a.records", "rb") as file:
        assert file.read() == b"dask_drmaa store, format 1\n" + expected


@pytest.mark.parametrize(
    "array",
    [
        numpy.arange(2 * MIB),
        numpy.asfortranarray(numpy.arange(12).reshape(3, 4)),
        numpy.arange(12).reshape(3, 4)[::2, ::-1],
        numpy.arange(12, dtype=">i4")[::2],
        numpy.ones(4, [("a", ">f8"), ("b", "<i2")])[::2],
        numpy.arange(3)[None],
        numpy.empty((0, 3)),
        numpy.array(5),
        numpy.array(["2027-01-01"], "datetime64[D]"),
        numpy.array([{}, None]),
        numpy.ma.masked_equal([1, 2], 2),
        numpy.broadcast_to(numpy.arange(3)[:, None], (2, 3, 4)),
    ],
)
def test_an_array_comes_back_the_same(array):
    [back] = read(*write(array))
    assert (type(back), back.dtype, back.shape) == (type(array), array.dtype, array.shape)
    assert (back.tolist(), back.flags.writeable) == (array.tolist(), array.flags.writeable)


@pytest.mark.parametrize("source", [b"ab", bytearray(b"ab"), numpy.ones((2, 3))])
def test_a_memoryview_comes_back_the_same(source):
    view = memoryview(source)
    [back] = read(*write(view))
    assert (back.format, back.readonly, back.tolist()) == (
        view.format,
        view.readonly,
        view.tolist(),
    )


def test_a_broadcast_array_stays_small():
    [location] = write([numpy.broadcast_to(1.0, (10**6, 10**6))])
    assert (location.size < 1000, read(location)[0][0].shape) == (True, (10**6, 10**6))


@pytest.mark.parametrize("make", [bytes, lambda size: numpy.ones(size, "uint8")])
def test_a_large_value_is_never_in_memory_twice(make):
    value = make(40 * MIB)
    tracemalloc.start()
    try:
        locations = write(value)
        assert tracemalloc.get_traced_memory()[1] < 4 * MIB
        assert len(read(*locations)[0]) == 40 * MIB
        assert tracemalloc.get_traced_memory()[1] < 48 * MIB
    finally:
        tracemalloc.stop()


class Raises:
    def __init__(self, error):
        self.error = error

    def __reduce__(self):
        raise self.error


def test_a_value_that_does_not_fit_or_cannot_be_pickled_leaves_the_others_whole():
    late = [bytes(100_000), threading.Lock()]
    values = [1, bytes(MIB), late, Raises(OSError()), Raises(SystemExit()), ValueError(2)]
    outcomes = records.write(values, Location("a.records", len(HEADER), 200_000), nothing)
    assert [it.is_storable for it in outcomes] == [True, True, False, False, False, True]
    assert outcomes[1].offset is None and outcomes[1].size == write(bytes(MIB), path="b")[0].size
    first, last = (Location("a.records", it.offset, it.size) for it in outcomes[::5])
    assert (repr(read(first, last)), os.path.getsize("a.records")) == (
        "[1, ValueError(2)]",
        last.end,
    )


def test_an_error_of_the_file_system_is_not_blamed_on_the_value():
    with pytest.raises(OSError, match="No space left"):
        write(bytes(8 * MIB), path="/dev/full")


def test_any_changed_byte_or_cut_is_noticed_and_spares_the_other_records():
    locations = write("first", "second", "third")
    with open("a.records", "rb") as file:
        whole = file.read()
    for position in range(locations[1].offset, locations[1].end):
        for byte in {0, 255, whole[position] ^ 1} - {whole[position]}:
            with open("a.records", "wb") as file:
                file.write(whole[:position] + bytes([byte]) + whole[position + 1 :])
            assert read(*locations) == ["first", DamagedError, "third"]
        with open("a.records", "wb") as file:
            file.write(whole[:position])
        assert read(*locations) == ["first", DamagedError, DamagedError]


def test_an_intact_record_in_the_wrong_place_is_noticed():
    first, second = write("one", "two")
    [other] = write("six", path="b.records")
    os.replace("a.records", "b.records")
    assert read(other, first) == [DamagedError, FileNotFoundError]
    with open("b.records", "rb") as source, open("a.records", "wb") as file:
        whole = source.read()
        file.write(whole[: first.offset] + whole[second.offset :] + whole[first.offset : first.end])
    assert read(first, second) == [DamagedError, DamagedError]


def test_a_copy_has_the_intact_records_and_does_not_launder_a_damaged_one():
    locations = write("first", bytes(9 * MIB), "third")
    with open("a.records", "r+b") as file:
        file.seek(6 * MIB)
        file.write(b"X")
    outcomes = records.copy(locations, Location("b.records", len(HEADER), 10 * MIB), nothing)
    assert outcomes[1].offset is None
    assert read(*(Location("b.records", *it[:2]) for it in outcomes[::2])) == ["first", "third"]


def test_a_reference_reads_the_file_or_says_why_it_cannot():
    reference = records.reference(*write("value"))
    assert pickle.loads(reference) == "value"
    os.remove("a.records")
    with pytest.raises(OSError, match="cannot be read from the store on this host"):
        pickle.loads(reference)
