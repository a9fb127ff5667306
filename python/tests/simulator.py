"""The controls of the simulated CUDA driver, which tests/cuda_simulator/README.md lists."""

import collections
import contextlib
import ctypes
import functools

from support import SIMULATED_DRIVER

COUNTERS = (
    "waits",
    "launch_calls",
    "kernels_run",
    "graph_launches",
    "graph_instantiations",
    "node_updates",
    "copies_to_host",
    "copies_to_device",
    "module_loads",
    "links",
    "most_threads",
)
Counts = collections.namedtuple("Counts", COUNTERS)


@functools.cache
def _library():
    library = ctypes.CDLL(str(SIMULATED_DRIVER))
    library.pullbackSimulatorGet.restype = ctypes.c_int64
    return library


def get(name):
    return _library().pullbackSimulatorGet(name.encode())


def put(name, value):
    _library().pullbackSimulatorSet(name.encode(), ctypes.c_int64(value))


def count(action):
    """What the driver is asked to do while `action` runs."""
    for name in COUNTERS:
        put(name, 0)
    action()
    return Counts(*map(get, COUNTERS))


@contextlib.contextmanager
def failing(number, for_good):
    """That allocation from now runs out of memory and, `for_good`, so do all after it."""
    name = "fail_allocations" if for_good else "fail_allocation"
    put(name, number)
    try:
        yield
    finally:
        put(name, 0)


@contextlib.contextmanager
def leaving(free_bytes):
    """As if another program took all the rest of the device."""
    whole = get("memory")
    put("memory", get("bytes_allocated") + free_bytes)
    try:
        yield
    finally:
        put("memory", whole)
