"""Times of kernel launches, which `ti.init(kernel_profiler=True)` records: `ti.profiler`."""

import dataclasses as _dataclasses
import typing as _typing

from pullback import _warnings
from pullback.taichi._base import _errors, _reports, _state


@_dataclasses.dataclass(frozen=True)
class _Summary:
    """The launches of one kernel. Times are in milliseconds."""

    counter: int = 0
    min: float = 0.0
    avg: float = 0.0
    max: float = 0.0


def _timings() -> dict[str, list[float]]:
    context = _state.context()
    if context.timings is None:
        _warnings.warn("nothing was recorded; turn the profiler on with ti.init(kernel_profiler=True)")
        return {}
    with context.runtime:
        return context.timings.rows()


def query_kernel_profiler_info(name: str) -> _Summary:
    """The `counter` of a kernel's launches, and their `min`, `avg` and `max` in milliseconds.

    Its reverse is named `name + ".grad"`, and its launches in forward mode `name + ".dual"`.
    """
    times = [1e3 * seconds for seconds in _timings().get(name, ())]
    return _Summary(len(times), min(times), sum(times) / len(times), max(times)) if times else _Summary()


def get_kernel_profiler_total_time() -> float:
    """In seconds."""
    return sum(map(sum, _timings().values()), 0.0)


def clear_kernel_profiler_info() -> None:
    _timings().clear()


def print_kernel_profiler_info(mode: str = "count") -> None:
    """Prints a line for each kernel, the costliest first, or with `mode="trace"` for each launch."""
    if mode not in ("count", "trace"):
        raise ValueError(f"mode is {mode!r} but must be 'count' or 'trace'")
    timings = _timings()
    rows = [(name, part) for name, times in timings.items() for part in ([times] if mode == "count" else zip(times))]
    if mode == "count":
        rows.sort(key=lambda row: -sum(row[1]))
    print(f"{'total ms':>10} {'count':>8} {'min ms':>10} {'avg ms':>10} {'max ms':>10}  kernel")
    for name, times in rows:
        total, least, most = (1e3 * reduce(times) for reduce in (sum, min, max))
        print(f"{total:10.3f} {len(times):8} {least:10.3f} {total / len(times):10.3f} {most:10.3f}  {name}")


def __getattr__(name: str) -> _typing.NoReturn:
    raise _errors.missing_attribute("ti.profiler", name, globals())


print_scoped_profiler_info = _reports.print_scoped_profiler_info
clear_scoped_profiler_info = _reports.clear_scoped_profiler_info
print_memory_profiler_info = _reports.print_memory_profiler_info
