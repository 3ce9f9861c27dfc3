"""Keep a service's record true and fresh, from a thread that a busy scheduler does not hold up."""

import logging
import threading

from . import records
from .record import BEAT_SECONDS, Record

logger = logging.getLogger("dask_drmaa")


class Heartbeat:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._woken, self._writing = threading.Event(), threading.Lock()
        self.wake = self._woken.set
        self._beating, self._failing = True, False

    def __enter__(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._record.keys, self._record.key_files = {}, {}
        self.beat(last=True)

    def _run(self) -> None:
        while self._beating:
            self.beat()
            self._woken.wait(BEAT_SECONDS)
            self._woken.clear()

    def beat(self, last: bool = False) -> None:
        if not self._writing.acquire(timeout=BEAT_SECONDS):  # the file system hangs
            return
        try:
            if self._beating:
                records.refresh(self._record)
            self._failing = False
        except OSError as error:
            if not self._failing:
                logger.warning("Cannot write the cluster's record: %s", error)
            self._failing = True
        finally:
            self._beating = self._beating and not last
            self._writing.release()
