"""From `ti.init`'s `arch` to the device that kernels run on."""

from __future__ import annotations

import enum
import functools
import os
import platform
import sys
from typing import Any

from pullback import _core


class Arch(enum.Enum):
    x64, arm64, cuda, vulkan, metal, opengl, amdgpu, gles, dx11, dx12 = range(1, 11)
    # Another name for that of this machine.
    cpu = arm64 if platform.machine() in ("aarch64", "arm64") else x64


@functools.cache
def _announce(text: str) -> None:
    print(f"[Pullback] {text}", file=sys.stderr)


def choices_for(arch: object) -> list[Arch]:
    """In order of preference. As in Taichi, TI_ARCH overrides the argument."""
    if name := os.environ.get("TI_ARCH", "").strip():
        arch = Arch.x64 if name == "x86_64" else Arch.__members__.get(name)
        if arch is None:
            raise _core.InvalidArgument(f"TI_ARCH is {name!r} but must be one of {', '.join(Arch.__members__)}")
    choices: list[Any] = list(arch) if isinstance(arch, list | tuple) else [Arch.cpu if arch is None else arch]
    if not choices or not all(isinstance(choice, Arch) for choice in choices):
        raise _core.InvalidArgument(f"arch is {arch!r} but must be ti.cpu, ti.gpu or the like, or a list of them")
    return [Arch.cpu if choice in (Arch.x64, Arch.arm64) else choice for choice in choices]


def open_runtime(choices: list[Arch], options: _core.Options, enable_fallback: bool) -> _core.Runtime:
    """On the first of `choices` that can be used."""
    cause = f"there is no back end for {choices[0].name}, only for the CPU and CUDA"
    before_cpu = choices[: choices.index(Arch.cpu)] if Arch.cpu in choices else choices
    if Arch.cuda in before_cpu:
        options.uses_cuda = True
        try:
            runtime = _core.Runtime(options)
        except (_core.Unsupported, _core.OutOfMemory) as error:
            cause = str(error)
        else:
            _announce(f"Kernels run on {runtime.device_name}.")
            return runtime
    if Arch.cpu not in choices:
        if not enable_fallback:
            raise _core.Unsupported(f"kernels cannot run on a GPU, and enable_fallback is off: {cause}")
        _announce(f"Kernels run on the CPU, since {cause}.")
    options.uses_cuda = False
    return _core.Runtime(options)


def has_cuda() -> bool:
    options = _core.Options()
    options.uses_cuda = True
    try:
        _core.Runtime(options)
    except (_core.Unsupported, _core.OutOfMemory):
        return False
    return True
