"""Which back ends there are."""

from typing import NoReturn

from pullback.taichi import _errors
from pullback.taichi._setup import Arch

GGUI_AVAILABLE = False


def _absent() -> bool:
    return False


with_amdgpu = with_cuda = with_dx11 = with_dx12 = with_metal = with_opengl = with_vulkan = _absent


def host_arch() -> Arch:
    return Arch.cpu


def __getattr__(name: str) -> NoReturn:
    raise _errors.missing_attribute("ti._lib.core", name)
