"""Check that includes and imports point one way.

A layer may use only the layers listed for it, a third-party library stays inside the folders that wrap it, and no
folders, headers or Python modules depend on one another in a circle.
"""

import argparse
import ast
import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

PUBLIC = "include/pullback"
# Each layer may also use the public headers.
LAYERS: dict[str, set[str]] = {
    PUBLIC: set(),
    "src/core": set(),
    "src/npy": {"src/core"},
    "src/speed_limit": {"src/core"},
    "src/ops": {"src/core"},
    "src/acl": {"src/core", "src/ops", "src/npy"},
    "src/cli": {"src/core", "src/ops", "src/acl", "src/npy", "src/speed_limit"},
    "src/compiler": {"src/core"},
    "src/device": {"src/core"},
    "src/runtime": {"src/core", "src/compiler", "src/device"},
    "src/dsl": {"src/core", "src/ops", "src/compiler", "src/runtime"},
    "python/bindings": {"src/core", "src/ops", "src/compiler", "src/runtime"},
}
LIBRARIES = {
    "llvm/": ("src/compiler/backends/llvm",),
    "Eigen/": ("src/runtime/solvers/factorization.cc",),
    "hwy/": ("src/ops", "src/speed_limit"),
    "omp.h": ("src/core",),
    "nanobind/": ("python/bindings",),
    "CLI/": ("src/cli",),
    "fmt/": ("src", "python/bindings"),
}
# The folders of pullback.taichi. Each may import those before it.
TAICHI_LAYERS = ("_base", "_tracking", "_values", "_fields", "_kernels", "_pure", "_display")
INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)
TEST_CODE = re.compile(r"_test\.cc$|(^|/)(tests|testing)[/.]|test_support|/reference\.h$")

Graph = Mapping[str, set[str]]


def layer_of(path: str) -> str | None:
    return next((layer for layer in LAYERS if path.startswith(f"{layer}/")), None)


def circles(kind: str, graph: Graph) -> Iterator[str]:
    try:
        graphlib.TopologicalSorter({node: sorted(graph[node] - {node}) for node in sorted(graph)}).prepare()
    except graphlib.CycleError as error:
        yield f"these {kind} depend on one another in a circle: {' -> '.join(reversed(error.args[1]))}"


def check_includes(root: Path) -> Iterator[str]:
    sources = [path for top in ("include", "src", "python") for path in (root / top).rglob("*")]
    files: dict[str, set[str]] = defaultdict(set)
    folders: dict[str, set[str]] = defaultdict(set)
    for source in sorted(path for path in sources if path.suffix in (".h", ".cc")):
        name = source.relative_to(root).as_posix()
        layer = layer_of(name)
        if layer is None:
            yield f"{name} is in no layer; add its folder to LAYERS in {Path(__file__).name}"
            continue
        for header in INCLUDE.findall(source.read_text(encoding="utf-8")):
            for library, homes in LIBRARIES.items():
                if header.startswith(library) and not name.startswith(homes):
                    yield f"{name} includes {header}, which only {' and '.join(homes)} may do"
            bases = (source.parent, root / "src", root / "include", root / "src/acl/include")
            found = next(((base / header).resolve() for base in bases if (base / header).is_file()), None)
            if found is None:
                continue
            used = found.relative_to(root).as_posix()
            if layer_of(used) not in {layer, PUBLIC, *LAYERS[layer]}:
                yield f"{name} includes {used}, but {layer} may use only {', '.join([PUBLIC, *sorted(LAYERS[layer])])}"
            files[name].add(used)
            if TEST_CODE.search(name):
                continue
            if TEST_CODE.search(used):
                yield f"{name} includes {used}, which is for tests"
            elif "include/" not in name:  # A public umbrella header lies above the folder that it gathers.
                folders[name.rpartition("/")[0]].add(used.rpartition("/")[0])
    yield from circles("headers", files)
    yield from circles("folders", folders)


def imports_on_load(node: ast.AST) -> Iterator[str]:
    """The dotted names that importing a module imports, so not those in functions or under `TYPE_CHECKING`."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        return
    elif not isinstance(node, ast.FunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from imports_on_load(child)


def taichi_depth(module: str) -> int | None:
    folder = module.removeprefix("pullback.taichi.").partition(".")[0]
    return TAICHI_LAYERS.index(folder) if folder in TAICHI_LAYERS else None


def check_imports(root: Path) -> Iterator[str]:
    modules = {
        ".".join(path.relative_to(root / "python").with_suffix("").parts).removesuffix(".__init__"): path
        for path in sorted((root / "python/pullback").rglob("*.py*"))
        if path.suffix in (".py", ".pyi")
    }
    graph: dict[str, set[str]] = defaultdict(set)
    for module, path in modules.items():
        for name in imports_on_load(ast.parse(path.read_bytes())):
            if name.startswith(("torch.", "pullback.torch.")) or name == "torch":
                if not module.startswith("pullback.torch"):
                    yield f"{module} imports {name}, but only pullback.torch may need PyTorch"
            if name.partition(".")[0] == "jax" or name.startswith("pullback.jax."):
                if not module.startswith("pullback.jax"):
                    yield f"{module} imports {name}, but only pullback.jax may need JAX"
            own, other = taichi_depth(module), taichi_depth(name)
            if own is not None and other is not None and other > own:
                yield f"{module} imports {name}, but {TAICHI_LAYERS[own]} lies below {TAICHI_LAYERS[other]}"
            used = name if name in modules else name.rpartition(".")[0]
            if used in modules:
                graph[module].add(used)
    yield from circles("modules", graph)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, nargs="?", default=Path(__file__).parent.parent, help="a checkout")
    root = parser.parse_args().root.resolve()
    findings = [*check_includes(root), *check_imports(root)]
    print("\n".join(findings) or "Includes and imports point one way")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
