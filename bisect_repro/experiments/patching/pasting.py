"""Edits that add statements to a file, or change the script's own setting."""

import re
from functools import partial

import libcst as cst

from bisect_repro.diagnosis.edits import AddCode, Isolate, RunBefore
from bisect_repro.experiments.patching.draft import Draft, Statement, name_of
from bisect_repro.experiments.patching.own_seeds import is_seeding, seed_given_to

_IMPORT = re.compile(r"import (\w+)[\w.]*(?: as (\w+))?")


def in_the_files_names(draft: Draft, code: str, before: int) -> list[str]:
    """The statements of some code, with its modules named as the file names them."""
    statements = [line for line in code.splitlines() if not _IMPORT.fullmatch(line)]
    for imported in filter(None, map(_IMPORT.fullmatch, code.splitlines())):
        module, alias = imported.groups()
        used = re.compile(rf"(?<![\w.]){alias or module}(?=\.)")
        if any(map(used.search, statements)):
            name = draft.name_for(module, before)
            statements = [used.sub(name, statement) for statement in statements]
    return statements


def add_code(draft: Draft, edit: AddCode, others: list[Draft]) -> None:
    """Change the script's own settings to those of the edit, and add a line for each that it does not make first."""
    _, line = edit.line
    imports = [each for each in edit.code.splitlines() if _IMPORT.fullmatch(each)]
    for statement in (each for each in edit.code.splitlines() if each not in imports):
        made_here = []
        if edit.is_setting:
            for file in (draft, *others):
                for own in own_settings(file, statement):
                    file.change(own, lambda node, statement=statement: _set_like(node, statement))  # type: ignore[misc]
                    made_here.append(file is draft and _runs_first(draft, own, line))
        if any(made_here):
            continue
        code = "\n".join([*imports, statement])
        if edit.takes_own_seed:
            _seed_beside_own(draft, code)
        else:
            draft.add_at_top(in_the_files_names(draft, code, line), line)


def _seed_beside_own(draft: Draft, code: str) -> None:
    """Put a seeding with 0 after the first one that the script runs, with that one's seed in place of the 0."""
    for call in filter(is_seeding, draft.nodes(cst.Call)):
        seed, own = seed_given_to(call), draft.enclosing(call, cst.SimpleStatementLine)
        if (
            own
            and not draft.may_be_skipped(own)
            and isinstance(seed, cst.Name | cst.Attribute | cst.Integer)
            and isinstance(draft.parent(call), cst.Expr)
        ):
            lines = in_the_files_names(draft, code, draft.first_line(own))
            with_seed = [line.replace("(0)", f"({draft.module.code_for_node(seed)})") for line in lines]
            draft.change(own, partial(_followed_by, with_seed))
            return


def _followed_by(lines: list[str], statement: Statement) -> list[Statement]:
    return [statement, *map(cst.parse_statement, lines)]


def own_settings(draft: Draft, statement: str) -> list[cst.Assign | cst.Call]:
    """The file's assignments or calls that set what this statement sets, to something else."""
    wanted = _setting_in(statement)
    if isinstance(wanted, cst.Assign):
        return [own for own in draft.nodes(cst.Assign) if _assigns_otherwise(draft, own, wanted)]
    return [own for own in draft.nodes(cst.Call) if _calls_otherwise(draft, own, wanted)]


def _assigns_otherwise(draft: Draft, own: cst.Assign, wanted: cst.Assign) -> bool:
    own_target, wanted_target = own.targets[0].target, wanted.targets[0].target
    if not isinstance(wanted_target, cst.Attribute):  # an environment variable is only ever added
        return False
    if len(own.targets) != 1 or not isinstance(own_target, cst.Attribute):
        return False
    is_same_setting = draft.full_name(own_target).split(".")[-2:] == name_of(wanted_target).split(".")[-2:]
    return is_same_setting and not own.value.deep_equals(wanted.value)


def _calls_otherwise(draft: Draft, own: cst.Call, wanted: cst.Call) -> bool:
    if not _sets_the_same(draft.full_name(own), own, wanted):
        return False
    return not own.deep_equals(own.with_changes(args=wanted.args))


def _sets_the_same(name: str, call: cst.Call, wanted: cst.Call) -> bool:
    """Whether two calls set the same thing. A function such as `config.update` sets what its first argument names."""
    if name.split(".")[-2:] != name_of(wanted).split(".")[-2:]:
        return False
    if len(wanted.args) < 2:
        return True
    first = call.args[0].value if call.args else None
    key = wanted.args[0].value
    return (
        isinstance(first, cst.SimpleString) and isinstance(key, cst.SimpleString) and first.raw_value == key.raw_value
    )


def _setting_in(statement: str) -> cst.Assign | cst.Call:
    (small,) = cst.ensure_type(cst.parse_statement(statement), cst.SimpleStatementLine).body
    if isinstance(small, cst.Assign):
        return small
    return cst.ensure_type(cst.ensure_type(small, cst.Expr).value, cst.Call)


def _set_like(own: cst.Assign | cst.Call, statement: str) -> cst.CSTNode:
    wanted = _setting_in(statement)
    if isinstance(wanted, cst.Assign):
        return own.with_changes(value=wanted.value)
    return own.with_changes(args=wanted.args)


def _runs_first(draft: Draft, node: cst.CSTNode, line: int) -> bool:
    statement = draft.enclosing(node, cst.SimpleStatementLine)
    return statement is not None and draft.parent(statement) is draft.module and draft.first_line(node) < line


def run_before(draft: Draft, edit: RunBefore) -> None:
    _, line = edit.line
    if statement := draft.statement_at(line):
        draft.add_before(statement, in_the_files_names(draft, edit.code, line))


def isolate(draft: Draft, edit: Isolate) -> None:
    _, line = edit.line
    statement = draft.statement_at(line)
    if statement is None or isinstance(statement, cst.FunctionDef | cst.ClassDef):
        return
    (block,) = in_the_files_names(draft, edit.block, line)

    def put_inside(inner: Statement) -> cst.With:
        body = cst.IndentedBlock([inner.with_changes(leading_lines=[])])
        return cst.With([cst.WithItem(cst.parse_expression(block))], body, leading_lines=inner.leading_lines)

    draft.change(statement, put_inside)
