"""Makes a failing program smaller."""

import ast
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

from .program import Program, Statement

Block = tuple[Statement, ...]


def _simpler_lines(text: str) -> Iterator[str]:
    """`text` with one expression replaced by a part of it, or by a literal."""
    try:
        tree = ast.parse(text)
    except SyntaxError:  # The header of a block.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp | ast.UnaryOp | ast.IfExp | ast.Call):
            whole = ast.get_source_segment(text, node)
            parts = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
            for part in (*(ast.get_source_segment(text, part) for part in parts), "0.5"):
                if part and whole != text and len(part) < len(whole):
                    yield text.replace(whole, part, 1)


def _smaller_blocks(block: Block) -> Iterator[Block]:
    for k in reversed(range(len(block))):
        statement, before, after = block[k], block[:k], block[k + 1 :]
        if statement.text.startswith("global"):
            continue
        yield before + after
        if statement.body and not statement.text.startswith("def"):
            yield before + statement.body + after
        for body in filter(None, _smaller_blocks(statement.body)):
            yield (*before, replace(statement, body=body), *after)


def _simpler_blocks(block: Block) -> Iterator[Block]:
    for k, statement in enumerate(block):
        for text in _simpler_lines(statement.text):
            yield (*block[:k], replace(statement, text=text), *block[k + 1 :])
        for body in _simpler_blocks(statement.body):
            yield (*block[:k], replace(statement, body=body), *block[k + 1 :])


def _candidates(program: Program) -> Iterator[Program]:
    if program.memory_limit:
        yield replace(program, memory_limit=None)
    if program.late_inputs:
        yield replace(program, late_inputs=())
    for changes in _smaller_blocks, _simpler_blocks:
        yield from (replace(program, body=body) for body in changes(program.body))
        yield from (replace(program, helpers=helpers) for helpers in changes(program.helpers))


def shrink(program: Program, still_fails: Callable[[Program], bool]) -> Program:
    def is_smaller_failure(candidate: Program) -> bool:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", SyntaxWarning)
                return still_fails(candidate)
        except Exception:  # The model's, since too much was taken out. Pullback's errors are verdicts.
            return False

    while smaller := next(filter(is_smaller_failure, _candidates(program)), None):
        program = smaller
    return program
