"""Edits that give a generator a seed."""

from functools import partial

import libcst as cst

from bisect_repro.diagnosis.edits import (
    CallEval,
    FixSeed,
    MoveSeed,
    OwnGenerator,
    PassArgument,
    SeedEnvironment,
)
from bisect_repro.experiments.patching.draft import Draft, Statement, last_name, name_of
from bisect_repro.experiments.patching.own_seeds import (
    MAKE_GENERATORS,
    MAKE_KEYS,
    SEED_KEYWORDS,
    is_seeding,
    own_seed,
    seed_given_to,
    supply_seed,
)
from bisect_repro.experiments.patching.syntax import keyword_of, renamed, with_first_argument, with_keyword

_PREDICT = ("forward", "generate", "predict", "encode")
_MAKE_ENVIRONMENTS = ("gymnasium.make", "gym.make")
_OWN_GENERATORS = {"numpy.random": "{}.random.RandomState(0)", "random": "{}.Random(0)"}
_TORCH_DRAWS = {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson"}


def fix_seed(draft: Draft, edit: FixSeed, others: list[Draft]) -> None:
    """Give a fixed seed to the outermost call on a line that takes one and has none. The others are in its argument."""
    for call in draft.calls_at(edit.line[1]):
        given = seed_given_to(call)
        if isinstance(given, cst.Integer):
            continue
        if given and supply_seed([draft, *others], draft, given):
            return
        name, seed = last_name(call), _number_of_the_call(draft, call) or own_seed(draft, call)
        keyword = next((each for each in SEED_KEYWORDS if keyword_of(call, each)), None)
        if draft.full_name(call) == "torch.seed":
            draft.change(
                call, partial(_as_manual_seed, seed=seed, is_used=not isinstance(draft.parent(call), cst.Expr))
            )
        elif keyword:
            draft.change(call, partial(with_keyword, name=keyword, code=seed))
        elif draft.full_name(call) == "torch.Generator":
            continue
        elif is_seeding(call) or name in MAKE_GENERATORS | MAKE_KEYS:
            draft.change(call, partial(with_first_argument, code=seed))
        else:
            continue
        return


def _as_manual_seed(call: cst.Call, seed: str, is_used: bool) -> cst.Call:
    """`torch.seed` returns the seed, and `torch.manual_seed` the generator."""
    seeding = with_first_argument(renamed(call, "manual_seed"), seed)
    return cst.Call(cst.Attribute(seeding, cst.Name("initial_seed"))) if is_used else seeding


def _number_of_the_call(draft: Draft, call: cst.Call) -> str:
    """A sample's index or a worker's number, which makes a seed that differs for each. Empty if there is none."""
    function = draft.enclosing(call, cst.FunctionDef)
    if function is None:
        return ""
    parameters = [each.name.value for each in function.params.params]
    if function.name.value == "__getitem__" and len(parameters) == 2:
        return parameters[1]
    if "worker" in function.name.value and len(parameters) == 1:
        return parameters[0]
    return ""


def may_repeat_its_numbers(draft: Draft, line: int) -> bool:
    """Whether `fix_seed` gives one seed to a line that can run many times, in a function or a loop."""
    calls = draft.calls_at(line)
    if (
        not calls
        or _number_of_the_call(draft, calls[0])
        or isinstance(seed_given_to(calls[0]), cst.Name | cst.Attribute)
    ):
        return False
    repeating = (cst.FunctionDef, cst.Lambda, cst.For, cst.While, cst.BaseComp)
    return any(isinstance(each, repeating) for each in draft.around(calls[0]))


def pass_argument(draft: Draft, edit: PassArgument) -> None:
    statement = draft.statement_at(edit.line[1])
    for call in draft.nodes(cst.Call, statement) if statement else ():
        is_named = isinstance(call.func, cst.Name | cst.Attribute) and last_name(call) == edit.call
        if is_named and draft.enclosing(call, cst.BaseStatement) is statement:
            code = edit.code or _number_of_the_call(draft, call) or own_seed(draft, call)
            draft.change(call, partial(with_keyword, name=edit.keyword, code=code))


def call_eval(draft: Draft, edit: CallEval) -> None:
    """The model is the variable that the line calls, or whose method it calls."""
    statement = draft.statement_at(edit.line[1])
    variables = {name_of(each.target) for each in draft.nodes(cst.AssignTarget)}
    variables |= {each.name.value for each in draft.nodes(cst.Param)}
    for call in draft.calls_at(edit.line[1]):
        method_of = name_of(call.func).rpartition(".")[0] if last_name(call) in _PREDICT else ""
        model = name_of(call.func) if isinstance(call.func, cst.Name | cst.Attribute) else ""
        if statement and (method_of or model) in variables:
            draft.add_before(_outside_loops(draft, statement, method_of or model), [f"{method_of or model}.eval()"])
            return


def _outside_loops(draft: Draft, statement: Statement, model: str) -> cst.CSTNode:
    """The outermost loop or `with` around a statement that does not itself make the model, or else the statement."""
    outermost: cst.CSTNode = statement
    for node in draft.around(statement):
        if isinstance(node, cst.FunctionDef) or model in [
            name_of(each.target) for each in draft.nodes(cst.AssignTarget, node)
        ]:
            break
        if isinstance(node, cst.For | cst.While | cst.With):
            outermost = node
    return outermost


def seed_environment(draft: Draft, edit: SeedEnvironment, others: list[Draft]) -> None:
    for file in (draft, *others):
        for assignment in file.nodes(cst.Assign):
            statement = file.parent(assignment)
            makes_one = any(file.full_name(call) in _MAKE_ENVIRONMENTS for call in file.nodes(cst.Call, assignment))
            name = name_of(assignment.targets[0].target)
            is_simple = isinstance(assignment.value, cst.Call) and isinstance(statement, cst.SimpleStatementLine)
            if makes_one and name and is_simple:
                lines = [cst.parse_statement(f"{name}.{each}") for each in ("reset(seed=0)", "action_space.seed(0)")]
                file.change(statement, lambda node, lines=lines: [node, *lines])  # type: ignore[misc]


def move_seed(draft: Draft, edit: MoveSeed) -> None:
    """Move a seeding above the first draw of its block, unless it uses a name that is made in between."""
    file, line = edit.line
    seeding = draft.statement_at(line)
    if not (isinstance(seeding, cst.SimpleStatementLine) and _only_seeds(seeding)):
        return
    block: list[Statement] = list(draft.parent(seeding).body)
    earlier = block[: block.index(seeding)]
    lines = [number for name, number in edit.draw if name == file]
    first_draw = _first_that_runs(draft, earlier, lines)
    if first_draw is None:
        return
    needed = {name.value for name in draft.nodes(cst.Name, seeding)}
    if any(needed & _names_made_by(draft, each) for each in earlier[earlier.index(first_draw) :]):
        return
    draft.change(seeding, lambda _: [])
    draft.change(first_draw, partial(_after, seeding))


def _first_that_runs(draft: Draft, statements: list[Statement], lines: list[int]) -> Statement | None:
    """The first statement that runs one of these lines. A definition only holds its lines."""
    for statement in statements:
        is_definition = isinstance(statement, cst.FunctionDef | cst.ClassDef)
        if not is_definition and any(draft.covers(statement, line) for line in lines):
            return statement
    return None


def _after(seeding: cst.SimpleStatementLine, statement: Statement) -> list[Statement]:
    """The blank lines above the statement go above the seeding, and each keeps its comments."""
    blank = [each for each in statement.leading_lines[:2] if each.comment is None]
    comments = [each for each in seeding.leading_lines if each.comment]
    rest = [each for each in statement.leading_lines if each not in blank]
    return [seeding.with_changes(leading_lines=blank + comments), statement.with_changes(leading_lines=rest)]


def _only_seeds(statement: cst.SimpleStatementLine) -> bool:
    first, *others = statement.body
    is_call = isinstance(first, cst.Expr) and isinstance(first.value, cst.Call)
    return not others and is_call and is_seeding(cst.ensure_type(cst.ensure_type(first, cst.Expr).value, cst.Call))


def _names_made_by(draft: Draft, statement: Statement) -> set[str]:
    if isinstance(statement, cst.FunctionDef | cst.ClassDef):
        return {statement.name.value}
    makers = (cst.AssignTarget, cst.AugAssign, cst.AnnAssign, cst.ImportAlias, cst.AsName, cst.For)
    names = draft.nodes(cst.Name, statement)
    return {name.value for name in names if any(isinstance(each, makers) for each in draft.around(name))}


def own_generator(draft: Draft, edit: OwnGenerator) -> None:
    _, line = edit.line
    calls = draft.calls_at(line)
    function = draft.enclosing(calls[0], cst.FunctionDef) if calls and edit.whole_function else None
    if function:
        calls = list(draft.nodes(cst.Call, function))
    for call in calls:
        module, _, name = draft.full_name(call).rpartition(".")
        is_global_draw = module in _OWN_GENERATORS and name not in MAKE_GENERATORS | {"Generator"}
        if is_global_draw:
            generator = _add_generator(draft, module, _OWN_GENERATORS[module], line)
            draft.change(call, partial(cst.Call.with_changes, func=cst.parse_expression(f"{generator}.{name}")))
        elif module == "torch" and name in _TORCH_DRAWS and not keyword_of(call, "generator"):
            generator = _add_generator(draft, module, "{}.Generator().manual_seed(0)", line)
            draft.change(call, partial(with_keyword, name="generator", code=generator))


def _add_generator(draft: Draft, module: str, code: str, line: int) -> str:
    """Add a seeded generator at the top of the file, and return its name."""
    package = module.partition(".")[0]
    name = draft.unused_name(f"{package}_generator_{line}")
    draft.add_at_top([f"{name} = {code.format(draft.name_for(package, line))}"], line)
    return name
