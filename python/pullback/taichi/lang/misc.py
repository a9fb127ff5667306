"""Questions about back ends."""

import enum as _enum
import typing as _typing

from pullback.taichi import _inner_modules
from pullback.taichi._devices import Arch as _Arch
from pullback.taichi._devices import has_cuda as _has_cuda

extension = _enum.Enum("extension", "adstack assertion bls data64 extfunc mesh quant quant_basic sparse")


def is_arch_supported(arch: _Arch) -> bool:
    return arch is _Arch.cpu or (arch is _Arch.cuda and _has_cuda())


def get_host_arch_list() -> list[_Arch]:
    return [_Arch.cpu]


def is_extension_supported(arch: _Arch, ext: extension) -> bool:
    return ext in (extension.adstack, extension.assertion, extension.data64)


def __getattr__(name: str) -> _typing.Any:
    return _inner_modules.find(__name__, name)
