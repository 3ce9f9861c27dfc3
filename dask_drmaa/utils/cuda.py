"""Ask NVIDIA's driver whether this process can still use its GPUs.

After an error such as an illegal memory access, every later CUDA call in the process fails. Only a
new process helps. CuPy, PyTorch, JAX and Numba all use each device's *primary context*.
"""

import ctypes
import os

_LIBRARY = "libcuda.so.1"
_SUCCESS, _NOT_READY = 0, 600


def loaded_driver() -> ctypes.CDLL | None:
    """Return the driver's library if a task has loaded it. This never loads it."""
    try:
        return ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)
    except OSError:
        return None


def context_error(driver: ctypes.CDLL) -> str:
    """Return the name of the error that has broken a context, or an empty string."""
    count = ctypes.c_int()
    driver.cuDeviceGetCount(ctypes.byref(count))  # it stays 0 if CUDA has not been initialised
    for number in range(count.value):
        if (status := _query(driver, number)) not in (_SUCCESS, _NOT_READY):
            name = ctypes.c_char_p()
            driver.cuGetErrorName(status, ctypes.byref(name))
            return (name.value or b"").decode() or f"CUDA error {status}"
    return ""


def _query(driver: ctypes.CDLL, number: int) -> int:
    """Return the status of a device's primary context, without creating one or waiting for it."""
    device, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), number)
    driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active))
    if not is_active.value:
        return _SUCCESS
    context = ctypes.c_void_p()
    if status := driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        return int(status)
    if not (status := driver.cuCtxPushCurrent_v2(context)):
        status = driver.cuStreamQuery(None)
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    driver.cuDevicePrimaryCtxRelease_v2(device)
    return int(status)
