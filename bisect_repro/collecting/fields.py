"""The values that one statement puts out, in order, each with the words that stand before it."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from bisect_repro.collecting.sources import template_of
from bisect_repro.source.outline import Statement
from bisect_repro.source.syntax import text_of

_LAST_WORD = re.compile(r"([A-Za-z]\w*)\W*$")
_OPTIONS_OF_PRINT = ("file", "end", "sep", "flush")
_GROUPS = (ast.JoinedStr, ast.List, ast.Tuple, ast.Dict)


class Field(NamedTuple):
    value: ast.expr
    label: str


def fields_of(statement: Statement) -> list[Field]:
    return [field for expression in statement.head if _is_read(expression) for field in _outermost(expression)]


def texts_of(statement: Statement) -> list[str]:
    """The literal text in a statement, as the pieces between its placeholders."""
    parts = (part for expression in statement.head for part in ast.walk(expression))
    templates = (template_of(part) for part in parts if isinstance(part, ast.Constant))
    return [piece for template in templates if template for piece in template.split("{}")]


def _is_read(expression: ast.expr) -> bool:
    return not isinstance(getattr(expression, "ctx", None), ast.Store)


def _outermost(expression: ast.expr) -> Iterator[Field]:
    if not isinstance(expression, ast.Call):
        yield from _fields(expression, "")
        return
    if isinstance(expression.func, ast.Attribute) and isinstance(expression.func.value, ast.Call):
        receiver = expression.func.value  # as in DataFrame({...}).to_csv(path)
        if any(isinstance(argument, _GROUPS) for argument in receiver.args):
            yield from _arguments(receiver)
    yield from _arguments(expression)


def _arguments(call: ast.Call) -> Iterator[Field]:
    parts = list(call.args)
    if isinstance(call.func, ast.Attribute) and text_of(call.func.value):  # "...".format(...)
        parts.insert(0, call.func.value)
    yield from _in_sequence(parts)
    for keyword in call.keywords:
        if keyword.arg not in _OPTIONS_OF_PRINT:
            yield from _fields(keyword.value, keyword.arg or "")


def _in_sequence(parts: list[ast.expr], label: str = "") -> Iterator[Field]:
    """A text labels the value after it or, if it has placeholders, as many values as those."""
    labels = [label]
    for part in parts:
        if text_of(part) is None:
            yield from _fields(part, labels.pop(0) if labels else "")
        else:
            labels = [_last_word(piece) for piece in (template_of(part) or "").split("{}")]


def _fields(node: ast.expr, label: str) -> Iterator[Field]:
    match node:
        case ast.Constant():
            return
        case ast.FormattedValue(value):
            yield from _fields(value, label)
        case ast.JoinedStr(parts) | ast.List(parts) | ast.Tuple(parts):
            yield from _in_sequence(parts, label)
        case ast.Dict(keys, values):
            for key, value in zip(keys, values, strict=True):
                yield from _fields(value, text_of(key) or "")
        case ast.BinOp(left, ast.Mod() | ast.Add(), right) if template_of(left) or template_of(right):
            yield from _in_sequence([left, *(right.elts if isinstance(right, ast.Tuple) else [right])], label)
        case ast.Call() if _only_arranges(node):
            yield from _arguments(node)
        case _:
            yield Field(node, label)


def _only_arranges(call: ast.Call) -> bool:
    is_format = isinstance(call.func, ast.Attribute) and text_of(call.func.value) is not None
    is_dict = isinstance(call.func, ast.Name) and call.func.id == "dict"
    return is_format or is_dict or any(isinstance(argument, _GROUPS) for argument in call.args)


def _last_word(text: str) -> str:
    found = _LAST_WORD.search(text)
    return found[1] if found else ""
