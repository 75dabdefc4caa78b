"""Finds the seed that a script already has, and the place at which a missing one should come in."""

import re
from collections.abc import Iterator
from functools import partial

import libcst as cst

from bisect_repro.experiments.patching.draft import Draft, last_name, name_of
from bisect_repro.experiments.patching.syntax import keyword_of, with_keyword

MAKE_GENERATORS = {"default_rng", "RandomState", "Random", "SeedSequence", "PCG64", "MT19937", "Philox", "SFC64"}
MAKE_KEYS = {"PRNGKey", "key", "Rngs"}
SEED_KEYWORDS = ("seed", "random_state")
_NAMES_A_SEED = re.compile(r"(?i)(\w+[._])*(seed|random_state)")
_MOST_STEPS = 6


def is_seeding(call: cst.Call) -> bool:
    return "seed" in last_name(call).split("_")


def seed_given_to(call: cst.Call) -> cst.BaseExpression | None:
    """What a call is given as its seed, if it takes one."""
    for keyword in SEED_KEYWORDS:
        if argument := keyword_of(call, keyword):
            return argument.value
    takes_one = is_seeding(call) or last_name(call) in MAKE_GENERATORS | MAKE_KEYS
    return call.args[0].value if takes_one and call.args and not call.args[0].star else None


def own_seed(draft: Draft, at: cst.CSTNode) -> str:
    """The code for the script's own seed, as a node can spell it. 0 if the script has none."""
    function = draft.enclosing(at, cst.FunctionDef)
    for parameter in _parameters_of(function) if function else ():
        if _NAMES_A_SEED.fullmatch(parameter.name.value) and not _is_none(parameter.default):
            return parameter.name.value
    given = [seed for call in draft.nodes(cst.Call) if at not in draft.around(call) and (seed := seed_given_to(call))]
    variables = [
        target.target for target in draft.nodes(cst.AssignTarget) if _NAMES_A_SEED.fullmatch(name_of(target.target))
    ]
    for seed in (*given, *variables):
        if isinstance(seed, cst.Name | cst.Attribute) and _is_fixed_at(draft, name_of(seed), at):
            return name_of(seed)
    return next((seed.value for seed in given if isinstance(seed, cst.Integer)), "0")


def _is_fixed_at(draft: Draft, name: str, at: cst.CSTNode) -> bool:
    """Whether a node can read a variable, which holds a whole number or a setting of the command line."""
    variable, _, field = name.partition(".")
    function = draft.enclosing(at, cst.FunctionDef)
    values = []
    for assignment in _assignments_to(draft, variable):
        home = draft.enclosing(assignment, cst.FunctionDef)
        is_earlier = draft.first_line(assignment) < draft.first_line(at)
        if (home is function and is_earlier) or (home is None and function is not None):
            values.append(assignment.value)
    if field:
        is_parameter = function is not None and variable in [each.name.value for each in _parameters_of(function)]
        return (bool(values) or is_parameter) and not any(_lacks_a_default(each) for each in _options(draft, field))
    return bool(values) and all(isinstance(value, cst.Integer) for value in values)


def supply_seed(files: list[Draft], draft: Draft, seed: cst.BaseExpression, steps_left: int = _MOST_STEPS) -> bool:
    """Fix a seed where it comes from, so that each parameter and option on its way still does what it did.

    Returns False, and changes nothing, if that place is not found.
    """
    name = name_of(seed) if isinstance(seed, cst.Name | cst.Attribute) else ""
    if not name or _is_none(seed) or not steps_left:
        return False
    function = draft.enclosing(seed, cst.FunctionDef)
    parameters = _parameters_of(function) if function else []
    if function and name in [each.name.value for each in parameters]:
        return _supply_to_callers(files, draft, function, name, steps_left)
    options = [(file, option) for file in files for option in _options(file, name.rpartition(".")[2])]
    for file, option in options:
        file.change(option, partial(with_keyword, name="default", code="0"))
    assignments = _assignments_to(draft, name)
    for assignment in () if options else assignments:
        _supply_or_replace(files, draft, assignment.value, steps_left)
    return bool(options or assignments)


def _supply_or_replace(files: list[Draft], draft: Draft, seed: cst.BaseExpression, steps_left: int) -> None:
    if not (isinstance(seed, cst.Integer) or supply_seed(files, draft, seed, steps_left - 1)):
        code = own_seed(draft, seed)
        draft.change(seed, lambda _: cst.parse_expression(code))


def _supply_to_callers(files: list[Draft], draft: Draft, function: cst.FunctionDef, name: str, steps_left: int) -> bool:
    owner = draft.enclosing(function, cst.ClassDef)
    called = owner.name.value if owner and function.name.value == "__init__" else function.name.value
    positional = [each.name.value for each in function.params.params if each.name.value not in ("self", "cls")]
    calls = [(file, call) for file in files for call in file.nodes(cst.Call) if last_name(call) == called]
    for file, call in calls:
        by_position = dict(zip(positional, (each for each in call.args if not each.keyword), strict=False))
        if argument := keyword_of(call, name) or by_position.get(name):
            _supply_or_replace(files, file, argument.value, steps_left)
        else:
            file.change(call, partial(with_keyword, name=name, code=own_seed(file, call)))
    return bool(calls)


def _parameters_of(function: cst.FunctionDef) -> list[cst.Param]:
    return [*function.params.posonly_params, *function.params.params, *function.params.kwonly_params]


def _assignments_to(draft: Draft, name: str) -> list[cst.Assign]:
    return [each for each in draft.nodes(cst.Assign) if name in [name_of(target.target) for target in each.targets]]


def _options(draft: Draft, name: str) -> Iterator[cst.Call]:
    """The calls that add an option of this name to the command line."""
    for call in draft.nodes(cst.Call):
        flags = [each.value.raw_value for each in call.args if isinstance(each.value, cst.SimpleString)]
        if last_name(call) == "add_argument" and name in [flag.lstrip("-").replace("-", "_") for flag in flags]:
            yield call


def _lacks_a_default(option: cst.Call) -> bool:
    default = keyword_of(option, "default")
    return default is None or not isinstance(default.value, cst.Integer)


def _is_none(node: cst.BaseExpression | None) -> bool:
    return isinstance(node, cst.Name) and node.value == "None"
