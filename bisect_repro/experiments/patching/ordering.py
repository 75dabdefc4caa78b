"""Edits that fix an order, or the contents of fresh memory."""

from functools import partial

import libcst as cst

from bisect_repro.diagnosis.edits import AllocateZeros, KeepOrder, SortListing, SortSet, StableHash
from bisect_repro.experiments.patching.draft import Draft, last_name, name_of
from bisect_repro.experiments.patching.syntax import renamed, with_keyword, wrapped

_LISTINGS = {"listdir", "glob", "iglob", "rglob", "iterdir"}
_TAKE_ORDER = {"list", "tuple", "enumerate", "zip", "map", "iter", "join", "extend", "array", "tensor", "fromkeys"}
_SET_METHODS = {"union", "intersection", "difference", "symmetric_difference"}
_ZEROS = {"empty": "zeros", "empty_like": "zeros_like", "new_empty": "new_zeros"}
_OLD_CONSTRUCTORS = ("torch.Tensor", "torch.FloatTensor")


def sort_listing(draft: Draft, edit: SortListing) -> None:
    for call in draft.calls_at(edit.line[1]):
        name, user = last_name(call), draft.parent(call)
        if name in _LISTINGS:
            _sort(draft, call)
        elif name == "scandir" and not isinstance(user, cst.WithItem):
            draft.change(call, lambda node: with_keyword(wrapped(node, "sorted"), "key", "lambda entry: entry.name"))
        elif name == "walk" and isinstance(user, cst.For):
            _sort_walk(draft, user)


def _sort_walk(draft: Draft, loop: cst.For) -> None:
    """Sort the folders and files of an `os.walk` in place, which also fixes the order in which it goes on."""
    if not (isinstance(loop.target, cst.Tuple) and isinstance(loop.body, cst.IndentedBlock)):
        return
    names = [name_of(element.value) for element in loop.target.elements]
    if len(names) == 3 and all(names):
        draft.add_before(loop.body.body[0], [f"{name}.sort()" for name in names[1:]])


def _sort(draft: Draft, expression: cst.BaseExpression) -> None:
    argument = draft.parent(expression)
    call = draft.parent(argument) if isinstance(argument, cst.Arg) else None
    if isinstance(call, cst.Call) and name_of(call) == "list":
        draft.change(call, partial(renamed, name="sorted"))
    else:
        draft.change(expression, partial(wrapped, function="sorted"))


def sort_set(draft: Draft, edit: SortSet) -> None:
    statement = draft.statement_at(edit.line[1])
    if statement is None:
        return
    for expression in draft.nodes(cst.BaseExpression, statement):
        in_body = statement is not draft.enclosing(expression, cst.BaseStatement)
        if not in_body and _is_put_in_order(draft, expression) and _is_a_set(draft, expression):
            _sort(draft, expression)


def _is_put_in_order(draft: Draft, expression: cst.BaseExpression) -> bool:
    user = draft.parent(expression)
    if isinstance(user, cst.For | cst.CompFor):
        return user.iter is expression
    if isinstance(user, cst.Arg):
        call = draft.parent(user)
        return user.star == "*" or (isinstance(call, cst.Call) and last_name(call) in _TAKE_ORDER)
    return isinstance(user, cst.StarredElement)


def _is_a_set(draft: Draft, expression: cst.BaseExpression, followed: frozenset[str] = frozenset()) -> bool:
    if isinstance(expression, cst.Call):
        return last_name(expression) in {"set", "frozenset", *_SET_METHODS}
    if isinstance(expression, cst.BinaryOperation):
        return any(_is_a_set(draft, side, followed) for side in (expression.left, expression.right))
    if isinstance(expression, cst.Name | cst.Attribute) and (name := name_of(expression)) not in followed:
        values = [each.value for each in draft.nodes(cst.Assign) if name_of(each.targets[0].target) == name]
        return any(_is_a_set(draft, value, followed | {name}) for value in values)
    return isinstance(expression, cst.Set | cst.SetComp)


def stable_hash(draft: Draft, edit: StableHash) -> None:
    _, line = edit.line

    def checksum(call: cst.Call) -> cst.Call:
        text = cst.Call(cst.Attribute(wrapped(call.args[0].value, "str"), cst.Name("encode")))
        return wrapped(text, f"{zlib}.crc32")

    for call in draft.calls_at(line):
        if name_of(call) == "hash" and len(call.args) == 1:
            zlib = draft.name_for("zlib", line)
            draft.change(call, checksum)


def keep_order(draft: Draft, edit: KeepOrder) -> None:
    for call in draft.calls_at(edit.line[1]):
        if last_name(call) == "imap_unordered":
            draft.change(call, partial(renamed, name="imap"))
        elif last_name(call) == "as_completed" and call.args:
            # The list submits every task at once, as `as_completed` did.
            draft.change(call, lambda node: wrapped(node.args[0].value, "list"))


def allocate_zeros(draft: Draft, edit: AllocateZeros) -> None:
    for call in draft.calls_at(edit.line[1]):
        if last_name(call) in _ZEROS and isinstance(call.func, cst.Attribute):
            draft.change(call, partial(renamed, name=_ZEROS[last_name(call)]))
        elif draft.full_name(call) in _OLD_CONSTRUCTORS:
            draft.change(call, lambda node: cst.Call(cst.Attribute(node, cst.Name("zero_"))))
