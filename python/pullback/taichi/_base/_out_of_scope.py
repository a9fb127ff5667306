"""What Pullback leaves out of Taichi. Libraries name it in tables and annotations, so only use is refused."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

from pullback._core import Unsupported

# Each feature, and what to do instead.
QUANTISED = "quantised types", "use a small integer type"
MESHES = "meshes", "keep the connectivity in integer fields"
AHEAD_OF_TIME = "ahead-of-time modules and graphs", "call the kernels in turn"
TEXTURES = "textures", "use a field"
ADDRESSES = "addresses of elements", "the layout in memory is Pullback's to choose"


@dataclasses.dataclass(frozen=True)
class Refused:
    """A type or an annotation. Calling it is a use too."""

    name: str
    feature: tuple[str, str]
    arguments: str = ""

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise Unsupported(f"Pullback does not support {self.feature[0]} ({self.name}); {self.feature[1]}")

    __call__ = refuse

    def __repr__(self) -> str:
        return self.name + self.arguments


def maker(name: str, feature: tuple[str, str]) -> Callable[..., Refused]:
    """A function that gives such types."""
    return lambda *args, **kwargs: Refused(name, feature, f"{args}{kwargs or ''}")


def _class(name: str, feature: tuple[str, str], *methods: str) -> type:
    refuse = staticmethod(Refused(name, feature).refuse)
    return type(name.rpartition(".")[2], (), dict.fromkeys(("__new__", *methods), refuse))


BitpackedFields = _class("ti.BitpackedFields", QUANTISED)
Mesh = _class("ti.Mesh", MESHES, "generate_meta", "load_meta")
MeshInstance = _class("ti.MeshInstance", MESHES)
Texture = _class("ti.Texture", TEXTURES)
Module = _class("ti.aot.Module", AHEAD_OF_TIME)
Graph = _class("ti.graph.Graph", AHEAD_OF_TIME)
GraphBuilder = _class("ti.graph.GraphBuilder", AHEAD_OF_TIME)
mesh_local = Refused("ti.mesh_local", MESHES)
mesh_patch_idx = Refused("ti.mesh_patch_idx", MESHES)
get_addr = Refused("ti.get_addr", ADDRESSES)
Arg = maker("ti.graph.Arg", AHEAD_OF_TIME)


def export(kernel: Any) -> Any:
    """Marks a kernel for Taichi's command that compiles ahead of time. It can be called as before."""
    return kernel


def export_as(name: str, *, template_types: object = None) -> Callable[[Any], Any]:
    """The same, under another name."""
    return export


def _names(*choices: str) -> list[str]:
    return ["".join(parts) for parts in itertools.product(*(choice.split("|") for choice in choices))]


ArgKind = enum.Enum("ArgKind", "SCALAR MATRIX NDARRAY TEXTURE RWTEXTURE")
Format: Any = enum.Enum(  # type: ignore[misc]
    "Format",
    _names("r|rg|rgb|rgba", "8|8i|8u|16|16f|16i|16u|32f|32i|32u")
    + _names("unknown|rgba8srgb|bgra8|bgra8srgb|depth16|depth24stencil8|depth32f"),
)
DeviceCapability: Any = enum.Enum(  # type: ignore[misc]
    "DeviceCapability",
    _names("spirv_version_1_", "3|4|5")
    + _names("spirv_has_", "int8|int16|int64|float16|float64|atomic_int64|variable_ptr|physical_storage_buffer")
    + _names("spirv_has_", "non_semantic_info|no_integer_wrap_decoration")
    + _names("spirv_has_atomic_float", "|16|64", "|_add|_minmax")
    + _names("spirv_has_subgroup_", "basic|vote|arithmetic|ballot"),
)
