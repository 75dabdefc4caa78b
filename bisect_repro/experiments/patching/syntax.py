"""Small changes to one call."""

import libcst as cst

_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


def keyword_of(call: cst.Call, name: str) -> cst.Arg | None:
    return next((each for each in call.args if each.keyword and each.keyword.value == name), None)


def with_keyword(call: cst.Call, name: str, code: str) -> cst.Call:
    value = cst.parse_expression(code)
    if given := keyword_of(call, name):
        return call.with_changes(args=[each.with_changes(value=value) if each is given else each for each in call.args])
    added = cst.Arg(value, cst.Name(name), _TIGHT)
    if not call.args:
        return call.with_changes(args=[added])
    *others, last = call.args
    # The new argument takes over the end of the list, and is set off as the others are.
    separator = cst.Comma(whitespace_after=cst.SimpleWhitespace(" "))
    if isinstance(last.comma, cst.Comma) and isinstance(call.whitespace_before_args, cst.ParenthesizedWhitespace):
        own_line = call.whitespace_before_args.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=[])
        separator = cst.Comma(whitespace_after=own_line)
    added = added.with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
    last = last.with_changes(comma=separator, whitespace_after_arg=cst.SimpleWhitespace(""))
    if len(call.args) == 1 and isinstance(last.value, cst.GeneratorExp) and not last.value.lpar:
        last = last.with_changes(value=last.value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()]))
    return call.with_changes(args=[*others, last, added])


def with_first_argument(call: cst.Call, code: str) -> cst.Call:
    value = cst.parse_expression(code)
    if not call.args:
        return call.with_changes(args=[cst.Arg(value)])
    first, *others = call.args
    if first.keyword and first.keyword.value not in ("seed", "a", "x", "entropy"):
        return call.with_changes(args=[cst.Arg(value), *call.args])
    return call.with_changes(args=[first.with_changes(value=value), *others])


def renamed(call: cst.Call, name: str) -> cst.Call:
    """Call another function of the same object or module."""
    if isinstance(call.func, cst.Attribute):
        return call.with_changes(func=call.func.with_changes(attr=cst.Name(name)))
    return call.with_changes(func=cst.Name(name))


def wrapped(expression: cst.BaseExpression, function: str) -> cst.Call:
    return cst.Call(cst.parse_expression(function), [cst.Arg(expression)])
