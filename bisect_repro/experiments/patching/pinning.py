"""The edit that sends a statement's result through `startup/pinned_results.py`."""

import zlib
from collections.abc import Iterator
from functools import partial

import libcst as cst
from libcst import matchers

from bisect_repro.diagnosis.edits import PinResult
from bisect_repro.experiments.patching.draft import Draft, Statement
from bisect_repro.plan import PIN

_HAVE_A_VALUE = (cst.Assign, cst.AnnAssign, cst.AugAssign, cst.Return)


def pin_result(draft: Draft, edit: PinResult) -> None:
    statement = draft.statement_at(edit.line[1])
    if statement is None:
        return
    place = f"{zlib.crc32(str(edit.line).encode(errors='replace')):08x}"
    for number, expression in enumerate(_results_of(statement, edit)):
        method = "each" if isinstance(statement, cst.For) else "value"
        draft.change(expression, partial(_pinned, method, f"{place}-{number}"))
    if isinstance(statement, cst.SimpleStatementLine) and edit.changes:
        # On the same line, so that the statement's record has them too.
        calls = [cst.Expr(_pinned("in_place", f"{place}-{name}", cst.parse_expression(name))) for name in edit.changes]
        draft.change(statement, lambda node: node.with_changes(body=[*node.body, *calls]))


def _pinned(method: str, place: str, expression: cst.BaseExpression) -> cst.Call:
    if not expression.lpar:  # as a tuple or a generator may have none
        expression = expression.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    arguments = [cst.Arg(cst.SimpleString(repr(place))), cst.Arg(expression)]
    return cst.Call(cst.parse_expression(f"{PIN}.{method}"), arguments)


def _results_of(statement: Statement, edit: PinResult) -> Iterator[cst.BaseExpression]:
    if isinstance(statement, cst.For):
        yield statement.iter
    elif isinstance(statement, cst.If | cst.While):
        yield statement.test
    elif isinstance(statement, cst.SimpleStatementLine):
        for part in statement.body:
            value = getattr(part, "value", None)
            if isinstance(value, cst.Call) and (edit.in_arguments or isinstance(part, cst.Expr)):
                yield from () if edit.changes and not edit.in_arguments else _computed_for(value)
            if isinstance(value, cst.Yield) and isinstance(value.value, cst.BaseExpression):
                yield value.value
            elif isinstance(part, _HAVE_A_VALUE) and value is not None:
                yield value


def _computed_for(call: cst.Call) -> list[cst.BaseExpression]:
    """The object and the arguments of a call, where the statement computes them."""
    receiver = [call.func.value] if isinstance(call.func, cst.Attribute) else []
    given = [*receiver, *(argument.value for argument in call.args)]
    return [each for each in given if matchers.findall(each, matchers.Call() | matchers.CompFor())]
