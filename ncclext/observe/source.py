"""Reads from the source what the bytecode of one line does not tell: its loop, and the arguments of its calls."""

from __future__ import annotations

import ast
import contextlib
import datetime
import functools
import linecache
from collections.abc import Iterator

# Calls that pass the time or look inside the process, and so do not ask after anything outside it.
_INWARD_CALLS = frozenset(
    {"sleep", "wait", "time", "monotonic", "perf_counter", "now", "is_set", "is_alive", "empty", "done", "len", "min"}
    | {"print", "write", "flush", "debug", "info", "warning"}
)


@functools.lru_cache(maxsize=256)
def loop_checks_something(file: str, line: int) -> bool | None:
    """Whether the innermost loop around this line makes a call that could end it. None if there is no loop."""
    around = _around(file, line)
    if not around:
        return True  # Without the source, the rank gets the benefit of the doubt.
    for node in reversed(around):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            break
        if isinstance(node, ast.While | ast.For):
            repeated = [node.test, *node.body] if isinstance(node, ast.While) else node.body
            return any(not _spans(call, line) for part in repeated for call in _outward_calls(part))
    return None


@functools.lru_cache(maxsize=256)
def repeats_until_stopped(file: str, line: int) -> bool:
    """Whether this line is a whole statement of a loop like `while not stop.is_set()`, with which its function ends."""
    function = next((node for node in reversed(_around(file, line)) if isinstance(node, ast.FunctionDef)), None)
    loop = function.body[-1] if function else None
    if not (isinstance(loop, ast.While) and isinstance(loop.test, ast.UnaryOp)):
        return False
    flag = loop.test.operand
    is_flag = _name(flag) == "is_set" if isinstance(flag, ast.Call) else isinstance(flag, ast.Name | ast.Attribute)
    # A loop that only sleeps awaits the end of a save, and one that can be left may be trying it again.
    repeats = any(_outward_calls(loop)) and not any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(loop))
    return is_flag and repeats and any(isinstance(each, ast.Expr) and _spans(each, line) for each in loop.body)


@functools.lru_cache(maxsize=256)
def timeout_s(file: str, line: int, function: str, position: int) -> float | None:
    """The timeout that this line gives the function, by name or at that position. 0 unless it is spelled out."""
    for call in _around(file, line):
        if isinstance(call, ast.Call) and _name(call) == function:
            named = (each.value for each in call.keywords if each.arg == "timeout")
            for value in (*call.args[position : position + 1], *named):
                if not (isinstance(value, ast.Constant) and value.value is None):
                    return _seconds(value)
    return None


def _seconds(value: ast.expr) -> float:
    if isinstance(value, ast.Call) and _name(value) == "timedelta":
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            named = {each.arg or "": ast.literal_eval(each.value) for each in value.keywords}
            return max(datetime.timedelta(*map(ast.literal_eval, value.args), **named).total_seconds(), 0.0)
    return 0.0


def _around(file: str, line: int) -> list[ast.AST]:
    """The nodes that include this line, outermost first."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):  # The file has been edited since it was loaded.
        return []
    return [node for node in ast.walk(tree) if _spans(node, line)]


def _spans(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.stmt | ast.expr) and node.lineno <= line <= (node.end_lineno or node.lineno)


def _outward_calls(node: ast.AST) -> Iterator[ast.Call]:
    if isinstance(node, ast.Call):
        if _name(node) not in _INWARD_CALLS:
            yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from _outward_calls(child)


def _name(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")
