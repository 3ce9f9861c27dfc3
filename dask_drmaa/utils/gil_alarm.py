"""End this process if a deadline passes while one thread holds the GIL and never lets go.

No Python code can run then, so the kernel's timer has to do it. ``faulthandler`` catches SIGALRM,
dumps the stacks of all threads, and lets the signal end the process. A thread keeps putting the
timer off, which it can do only while the GIL is being passed around.
"""

import faulthandler
import signal
import threading
import time
from collections.abc import Hashable

#: How long past a deadline the GIL may stay held.
GRACE_SECONDS = 5


class GilAlarm:
    """Holds deadlines on the monotonic clock. Until it is given one, it changes nothing."""

    def __init__(self, stack_file: int) -> None:
        self._stack_file, self._is_installed = stack_file, False
        self._deadlines: dict[Hashable, float] = {}
        self._lock = threading.Lock()

    def add(self, owner: Hashable, deadline: float) -> None:
        if not self._is_installed:
            self._is_installed = True
            faulthandler.register(signal.SIGALRM, self._stack_file, chain=True)
            threading.Thread(target=self._put_off, name="drmaa-alarm", daemon=True).start()
        with self._lock:
            self._deadlines[owner] = deadline
            self._set_timer()

    def remove(self, owner: Hashable) -> None:
        with self._lock:
            del self._deadlines[owner]
            self._set_timer()

    def _put_off(self) -> None:
        while True:
            time.sleep(0.5)
            with self._lock:
                if self._deadlines:
                    self._set_timer()

    def _set_timer(self) -> None:
        seconds = 0.0  # this turns the timer off
        if self._deadlines:
            seconds = max(0, min(self._deadlines.values()) - time.monotonic()) + GRACE_SECONDS
        signal.setitimer(signal.ITIMER_REAL, min(seconds, 1e8))  # the kernel's range is limited
