"""What is public stays for good, so public_api.txt lists it: a name is added there on purpose, and never taken out."""

import ast
import enum
import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest

import pullback
import pullback.taichi as ti

# Users get these from `ti.field` and the like.
NOT_CONSTRUCTED = (enum.Enum, ti.Field, ti.StructField, ti.SNode, ti.ui.Canvas, ti.ui.Gui)


def parameters_of(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    plain = [p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...) for p in parameters]
    return str(inspect.Signature(plain)).replace("=Ellipsis", "=")


def describe(path, value):
    """A line for it, and for each member that a class of ours defines itself."""
    if not inspect.isclass(value):
        yield path + (parameters_of(value) if inspect.isfunction(value) or inspect.ismethod(value) else "")
        return
    ours = [base for base in value.__mro__ if base.__module__.startswith("pullback")]
    members = {name: member for base in reversed(ours) for name, member in vars(base).items()}
    constructs = inspect.isfunction(members.get("__init__")) and not issubclass(value, NOT_CONSTRUCTED)
    yield path + (parameters_of(value) if constructs else "")
    public = [base for base in ours if hasattr(ti, base.__name__) and base.__name__ != value.__name__]
    inherited = {name for base in public for name in dir(base)}
    for name in sorted(name for name in members if name[0] != "_" and (name in vars(value) or name not in inherited)):
        yield from describe(f"{path}.{name}", getattr(value, name))


def public_api():
    found = [module.name for module in pkgutil.walk_packages(pullback.__path__, "pullback.")]
    described = set()
    for name in ["pullback", *(name for name in found if "._" not in name)]:
        module = importlib.import_module(name)
        for member in sorted(getattr(module, "__all__", dir(module))):
            if member.startswith("_") or inspect.ismodule(value := getattr(module, member)):
                continue
            yield from [f"{name}.{member}"] if id(value) in described else describe(f"{name}.{member}", value)
            described.add(id(value))


def test_the_public_names_and_their_arguments_are_those_listed():
    listed = set(Path(__file__).with_name("public_api.txt").read_text().splitlines())
    found = {*public_api(), *describe("pullback.slice", pullback.slice)}
    assert sorted(listed - found) == [], "these are gone, which breaks programs"
    assert sorted(found - listed) == [], "list these, or make them private"


@pytest.mark.parametrize("name", ["_core", "_native"])
def test_a_stub_has_the_names_of_its_module(name):
    def compare(thing, body):
        named = {
            getattr(node, "name", None) or getattr(getattr(node, "target", None), "id", "_"): node for node in body
        }
        named |= {node.targets[0].id: node for node in body if isinstance(node, ast.Assign)}
        assert {key for key in named if key[0] != "_"} == {key for key in vars(thing) if key[0] != "_"}, thing
        for key, node in named.items():
            if isinstance(node, ast.ClassDef) and key[0] != "_":
                compare(getattr(thing, key), node.body)

    stub = Path(pullback.__file__).with_name(f"{name}.pyi")
    compare(importlib.import_module(f"pullback.{name}"), ast.parse(stub.read_text()).body)
