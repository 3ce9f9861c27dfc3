"""The index keeps the store within its limit and in few files, whatever the order of events."""

import itertools
from random import Random

import pytest

from dask_drmaa.store.index import Index
from dask_drmaa.store.records import HEADER, Location

LIMIT = 32 * 2**20
WRITERS = 4


def compact(index, is_urgent):
    for file in index.choose_to_compact(is_urgent):
        file.is_sealed = True
        if file.keys:
            assert index.can_copy(file)
            space = index.reserve(file.live)
            assert index.size <= LIMIT
            offset = space.offset
            for key in list(file.keys):
                index.add(key, Location(space.path, offset, index.locations[key].size))
                offset = index.locations[key].end
            index.finish(space, space.size)
        index.forget(file)


@pytest.mark.parametrize("seed", range(5))
def test_records_never_overlap_and_their_space_comes_back(seed):
    random, index, writing = Random(seed), Index("store", LIMIT), []
    for key in range(3000):
        size = random.randrange(1, 200_000)
        if len(writing) < WRITERS and size <= index.free:
            writing.append(index.reserve(size))
            assert len({space.path for space in writing}) == len(writing)
        if writing and random.random() < 0.8:
            space = writing.pop(random.randrange(len(writing)))
            used = None if random.random() < 0.01 else random.randint(1, space.size)
            if used:
                index.add(key, space._replace(size=used))
            index.finish(space, used)
        if index.locations and random.random() < 0.4:
            index.remove(random.choice(list(index.locations)))
        if key % 20 == 0:
            compact(index, is_urgent=size > index.free)
        assert index.size == sum(file.size for file in index.files.values()) <= LIMIT
        assert len(index.files) <= 64 + WRITERS

    ordered = sorted(index.locations.values())
    assert index.live == sum(it.size for it in ordered) > 0.8 * LIMIT
    assert all(len(HEADER) <= it.offset < it.end <= index.files[it.path].size for it in ordered)
    assert all(a.path != b.path or a.end <= b.offset for a, b in itertools.pairwise(ordered))

    for space in writing:
        index.finish(space, None)
    for key in list(index.locations):
        index.remove(key)
    compact(index, is_urgent=False)
    assert (index.files, index.size, index.live) == ({}, 0, 0)


def test_a_file_is_compacted_only_when_its_records_have_stopped_going():
    index = Index("store", LIMIT)
    space = index.reserve(300_000)
    for key in range(3):
        index.add(key, Location(space.path, space.offset + key * 100_000, 100_000))
    index.finish(space, 300_000)
    assert (
        index.choose_to_compact(False)
        == index.choose_to_compact(False)
        == index.choose_to_compact(True)
        == []
    )
    index.remove(0)
    assert index.choose_to_compact(False) == []
    assert index.choose_to_compact(False) == list(index.files.values())
