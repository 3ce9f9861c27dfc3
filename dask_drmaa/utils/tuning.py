"""Tune memory management, in processes that are ours alone. The user's own stays as it is."""

import ctypes
import gc
import os
import threading
import time

import psutil

# Parameters of glibc's mallopt(), and their values under Dask and while buffers are reused.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_DASK_DEFAULTS = {_M_TRIM_THRESHOLD: 2**16, _M_MMAP_THRESHOLD: 2**17}
_REUSING = {_M_TRIM_THRESHOLD: 2**23, _M_MMAP_THRESHOLD: 2**22}
#: Buffers are reused only while the worker is below this fraction of its memory limit.
_ROOMY_FRACTION = 0.25


def collect_garbage_rarely() -> None:
    """Spare a scheduler most garbage collections, which otherwise take a sixth of its time.

    Not for a worker, where a task's garbage may hold large arrays, and little is to be gained.
    """
    gc.freeze()
    gc.set_threshold(50_000, *gc.get_threshold()[1:])


def reuse_buffers(memory_limit: int) -> None:
    """Let a worker with ample memory keep freed buffers of up to 4 MB for reuse.

    Dask has glibc return each one to the kernel at once, and a shuffle then spends much of its
    time on page faults. This does nothing without glibc, or if the user has tuned it.
    """
    libc = ctypes.CDLL(None)
    tuned = {name: value for name, value in os.environ.items() if name.endswith("_THRESHOLD_")}
    is_untouched = tuned == {"MALLOC_TRIM_THRESHOLD_": str(_DASK_DEFAULTS[_M_TRIM_THRESHOLD])}
    if is_untouched and memory_limit and hasattr(libc, "malloc_trim"):
        arguments = libc, memory_limit
        threading.Thread(
            target=_manage_heap, args=arguments, name="drmaa-trim", daemon=True
        ).start()


def _manage_heap(libc: ctypes.CDLL, memory_limit: int) -> None:
    """Twice a second, give back free memory and choose the thresholds. Use at most 1% of a core."""
    process = psutil.Process()
    while True:
        began = time.thread_time()
        libc.malloc_trim(ctypes.c_size_t(0))
        is_roomy = process.memory_info().rss < _ROOMY_FRACTION * memory_limit
        for parameter, value in (_REUSING if is_roomy else _DASK_DEFAULTS).items():
            libc.mallopt(parameter, value)
        time.sleep(max(0.5, 100 * (time.thread_time() - began)))
