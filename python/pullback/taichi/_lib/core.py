"""Which back ends there are."""

import typing as _typing

from pullback.taichi._base import _errors
from pullback.taichi._devices import Arch
from pullback.taichi._devices import has_cuda as _has_cuda
from pullback.taichi.lang.misc import is_extension_supported as is_extension_supported

GGUI_AVAILABLE = True


def _absent() -> bool:
    return False


with_cuda = _has_cuda
with_amdgpu = with_dx11 = with_dx12 = with_metal = with_opengl = with_vulkan = _absent


def host_arch() -> Arch:
    return Arch.cpu


def arch_name(arch: Arch) -> str:
    return arch.name


def arch_from_name(name: str) -> Arch:
    return Arch.cpu if name in ("x64", "arm64") else Arch[name]


def __getattr__(name: str) -> _typing.NoReturn:
    raise _errors.missing_attribute("ti._lib.core", name)
