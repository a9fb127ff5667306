"""NVIDIA's driver, called directly: which GPU this is, and how fast it copies."""

import ctypes
import os
from collections.abc import Callable
from typing import Any

# Far larger than a GPU's cache, and enough copies to hide the wait at their end.
COPY_BYTES, REHEARSAL_BYTES, COPIES = 2**30, 2**12, 10
ATTRIBUTES = {"multiprocessors": 16, "capability_major": 75, "capability_minor": 76}


class Driver:
    """The one that Pullback would open. Its failures are `OSError`."""

    def __init__(self) -> None:
        self.path = os.environ.get("PULLBACK_CUDA_DRIVER") or "libcuda.so.1"
        self._library = ctypes.CDLL(self.path)
        self.call("cuInit", 0)
        self.device = self.get(ctypes.c_int, "cuDeviceGet", 0)

    def call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._library, name)(*arguments):
            raise OSError(f"{name} of {self.path} gave error {code}")

    def get(self, kind: Any, name: str, *arguments: Any) -> Any:
        result = kind()
        self.call(name, ctypes.byref(result), *arguments)
        return result

    def describe(self) -> dict[str, Any]:
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name) - 1, self.device)
        return {
            "name": name.value.decode(),
            "simulated": hasattr(self._library, "pullbackSimulatorGet"),
            "driver": self.path,
            "cuda_version": self.get(ctypes.c_int, "cuDriverGetVersion").value,
            "memory_bytes": self.get(ctypes.c_size_t, "cuDeviceTotalMem_v2", self.device).value,
            **{
                key: self.get(ctypes.c_int, "cuDeviceGetAttribute", k, self.device).value
                for key, k in ATTRIBUTES.items()
            },
        }


def copy_model(size: int) -> Callable[[], None]:
    """A step of `COPIES` copies of `size` bytes within the GPU."""
    driver, count = Driver(), ctypes.c_size_t(size)
    driver.call("cuCtxSetCurrent", driver.get(ctypes.c_void_p, "cuDevicePrimaryCtxRetain", driver.device))
    source, target = (driver.get(ctypes.c_uint64, "cuMemAlloc_v2", count) for _ in range(2))
    driver.call("cuMemsetD8_v2", source, ctypes.c_ubyte(0x5A), count)

    def step() -> None:
        for _ in range(COPIES):
            driver.call("cuMemcpyDtoDAsync_v2", target, source, count, None)
        driver.call("cuCtxSynchronize")

    return step
