"""Look after the store's files from the scheduler's process, whether or not a job is up."""

import contextlib
import math
import os
import shutil
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from time import monotonic

from distributed.scheduler import TaskState

from ...store import records, watchdog
from ...store.index import File
from ...store.records import Location, Progress
from .catalog import Catalog
from .saving import Saver

#: The store takes at most this fraction of the space that its file system would otherwise have.
_DISK_FRACTION = 0.5
#: After a compaction has failed, as on a full disk, no record is copied for this long.
_PAUSE_SECONDS = 30


class Upkeep:
    """Notices files that have gone, and gives back the space of released results."""

    def __init__(
        self, catalog: Catalog, saver: Saver, create_directory: Callable[[], None]
    ) -> None:
        self._catalog, self._saver, self._index = catalog, saver, catalog.index
        self._create_directory = create_directory
        #: When the last complete check began.
        self.checked_at = -math.inf
        self._paused_until = -math.inf

    async def check(self) -> None:
        """Give up the records that are no longer in their files, while workers may have copies."""
        catalog, index, began = self._catalog, self._index, monotonic()
        ends = {file: file.written for file in index.files.values() if file.keys}
        try:
            measure = partial(self._measure, list(ends))
            sizes, free = await watchdog.run(measure, self._note_stall)
        except OSError as error:
            self._note_trouble(error.strerror or str(error))
            return
        catalog.is_readable, self.checked_at = True, began
        index.limit = int(min(catalog.max_store, _DISK_FRACTION * (index.size + free)))
        for file in [file for file, end in ends.items() if sizes[file] < end]:
            file.is_sealed = True
            locations = {task: index.locations[task] for task in file.keys}
            if lost := {task: it for task, it in locations.items() if it.end > sizes[file]}:
                why = f"{file.path} has been deleted or cut short"
                catalog.warn(f"has lost results: {why}")
                catalog.lose(lost, why)
                self._saver.save(lost)

    def _measure(
        self, files: Iterable[File[TaskState]], progress: Progress
    ) -> tuple[dict[File[TaskState], int], float]:
        """Return the sizes of these files, and the free bytes of their file system."""
        self._create_directory()
        sizes = dict.fromkeys(files, 0)
        for file in sizes:
            # Unless the file is opened, NFS may give a size that is a minute old.
            with contextlib.suppress(FileNotFoundError), open(file.path, "rb") as opened:
                sizes[file] = os.fstat(opened.fileno()).st_size
            progress()
        disk = shutil.disk_usage(self._index.directory)
        return sizes, disk.free if disk.total else math.inf  # some file systems report no size

    def _note_stall(self, seconds: int) -> None:
        self._note_trouble(f"no answer in {seconds} s")

    def _note_trouble(self, error: str) -> None:
        self._catalog.is_readable = False
        self._catalog.warn(f"cannot be read ({error})")

    async def compact(self) -> None:
        """Delete the files that have no live record, and compact those that are worth it."""
        catalog, index = self._catalog, self._index
        needed, catalog.space_needed = catalog.space_needed, 0
        if not catalog.is_readable:
            return
        for file in index.choose_to_compact(is_urgent=needed > index.free):
            if 0 < needed <= index.free:
                break
            may_copy = index.can_copy(file) and monotonic() >= self._paused_until
            if not file.is_being_written and (may_copy or not file.keys):
                try:
                    await self._compact(file)
                except OSError as error:
                    catalog.warn(f"cannot give back space ({error.strerror or error})")
                    self._paused_until = monotonic() + _PAUSE_SECONDS
                    return

    async def _compact(self, file: File[TaskState]) -> None:
        file.is_sealed = True
        if file.keys:
            await self._move({task: self._index.locations[task] for task in file.keys}, file.live)
        if self._catalog.flush_journal:  # or it would still point to this file
            await self._catalog.flush_journal()
        delete = partial(Path(file.path).unlink, missing_ok=True)
        await watchdog.run(lambda _: delete(), watchdog.give_up)
        self._index.forget(file)

    async def _move(self, locations: dict[TaskState, Location], size: int) -> None:
        """Copy records to another file, and give up those that are damaged."""
        index, tasks = self._index, sorted(locations, key=locations.__getitem__)
        space, used = index.reserve(size), None
        try:
            copy = partial(records.copy, [locations[task] for task in tasks], space)
            outcomes = await watchdog.run(copy, watchdog.give_up)
            used = sum(outcome.size for outcome in outcomes)
        finally:
            index.finish(space, used)
        for task, outcome in zip(tasks, outcomes, strict=True):
            if outcome.offset is not None and index.locations.get(task) == locations[task]:
                index.add(task, Location(space.path, outcome.offset, outcome.size))
        if damaged := [task for task in tasks if index.locations.get(task) == locations[task]]:
            why = f"{locations[damaged[0]].path} is damaged"
            self._catalog.warn(f"has lost a result: {why}")
            self._catalog.lose(locations, why)
            self._saver.save(damaged)
