"""Rewrites a script so that its random numbers are a function of the loop indices, the same on any implementation."""

import ast

_DRAWS = {"random": "uniform", "randn": "normal"}


def _called_name(call):
    return getattr(call.func, "id", None) or getattr(call.func, "attr", None)


def _is_draw(node):
    return isinstance(node, ast.Call) and ast.unparse(node.func) in ("ti.random", "ti.randn")


def _funcs_that_draw(module):
    """The names of the funcs that draw numbers, themselves or through others. They get the key as an argument."""
    funcs = [
        node
        for node in ast.walk(module)
        if isinstance(node, ast.FunctionDef) and "ti.func" in map(ast.unparse, node.decorator_list)
    ]
    found = set()
    for _ in funcs:
        for func in funcs:
            calls = [node for node in ast.walk(func) if isinstance(node, ast.Call)]
            if any(_is_draw(call) or _called_name(call) in found for call in calls):
                found.add(func.name)
    return found


class _Rewriter(ast.NodeTransformer):
    def __init__(self, drawing):
        self._drawing = drawing
        self._indices = []
        self._sites = 0

    def _within(self, node, targets):
        outer = self._indices
        self._indices = outer + [name.id for part in targets for name in ast.walk(part) if isinstance(name, ast.Name)]
        self.generic_visit(node)
        self._indices = outer
        return node

    def visit_FunctionDef(self, node):
        if node.name not in self._drawing:
            return self.generic_visit(node)
        node.args.args.append(ast.arg("noise_key"))
        if node.args.defaults:
            node.args.defaults.append(ast.Constant(0))
        return self._within(node, [ast.Name("noise_key")])

    def visit_For(self, node):
        return self._within(node, [node.target])

    def visit_ListComp(self, node):
        targets = [clause.target for clause in node.generators]
        # The key needs an outer index even where the comprehension hides it.
        hiding = {name.id for part in targets for name in ast.walk(part) if getattr(name, "id", "") in self._indices}
        for name in ast.walk(node):
            if getattr(name, "id", "") in hiding:
                name.id += "_inner"
        return self._within(node, targets)

    def _key(self):
        self._sites += 1
        key = str(self._sites)
        for index in self._indices:
            key = f"_noise.mix({key}, ti.Vector([0, 0]) + {index})"
        return key

    def visit_Call(self, node):
        self.generic_visit(node)
        if _is_draw(node):
            return ast.parse(f"_noise.{_DRAWS[node.func.attr]}({self._key()})", mode="eval").body
        if _called_name(node) in self._drawing:
            node.keywords.append(ast.keyword("noise_key", ast.parse(self._key(), mode="eval").body))
        return node


def with_fixed_noise(text):
    module = ast.parse(text)
    return ast.unparse(ast.fix_missing_locations(_Rewriter(_funcs_that_draw(module)).visit(module)))
