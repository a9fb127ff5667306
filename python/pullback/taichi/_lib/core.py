"""Which back ends and scalar types there are."""

import typing as _typing

from pullback.taichi import __version__ as _version
from pullback.taichi import _inner_modules
from pullback.taichi._base import _errors
from pullback.taichi._devices import Arch
from pullback.taichi._devices import has_cuda as _has_cuda
from pullback.taichi._values._dtypes import DataType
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
    return Arch[name]


def data_type_name(dtype: DataType) -> str:
    return str(dtype)


def data_type_size(dtype: DataType) -> int:
    """In bytes."""
    return dtype._numpy().itemsize


def get_version_string() -> str:
    return ".".join(map(str, _version))


def __getattr__(name: str) -> _typing.NoReturn:
    raise _errors.missing_attribute("ti._lib.core", name)


_inner_modules.attach(__name__)
