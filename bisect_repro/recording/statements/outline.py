"""What can be read from the text of each statement in a file: its lines, its variables and its calls."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from xxhash import xxh3_64_intdigest

from bisect_repro.source.syntax import Function, called_name, measures, names_the_run, text_of
from bisect_repro.trace.knobs import CHANCE

Path = tuple[str, ...]  # a variable, and the attributes that are taken from it

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_BRANCHES = (*_LOOPS, ast.If, ast.Match)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ALLOCATION = re.compile(r"(new_)?empty(_like)?|mk[ds]?temp|\w*Temporary\w+")
_FILE_NAME = re.compile(r"[\w./-]{1,200}\.[A-Za-z]\w{0,11}")
_A_SEED = re.compile(r"seed|random_state|rng", re.IGNORECASE)


@dataclass(eq=False)
class Written:
    """One statement without its body or, if `is_loop`, a loop with its body."""

    key: int  # a digest of its text
    lines: range
    function: str
    reads: list[Path]
    stores: list[Path]
    calls: list[ast.Call] = field(default_factory=list)
    loops: "tuple[Written, ...]" = ()  # those around it, from the outside in. A loop's head lies within that loop
    is_loop: bool = False
    is_head_of_loop: bool = False
    arms: tuple[range, ...] = ()  # if it chooses between bodies, the lines of each
    has_constants: bool = False
    names_chance: bool = False
    file_names: tuple[str, ...] = ()  # the texts in it that may name files
    gives_back: bool = False  # it returns or yields
    is_incidental: bool = False
    # What has been spent on it.
    visits: int = 0
    work: int = 0

    def arm_of(self, following: "Written") -> int:
        """Which of its bodies it has chosen, from 1, or 0 for none. An edit to what follows does not change that."""
        return next((number for number, arm in enumerate(self.arms, 1) if following.lines[0] in arm), 0)


class Outline:
    def __init__(self, tree: ast.Module, module: str) -> None:
        self.by_line: dict[int, Written] = {}
        self._module = module
        self._repeats: Counter[str] = Counter()
        self._read(tree.body, "<module>", ())

    def _read(self, body: Iterable[ast.stmt], function: str, loops: tuple[Written, ...]) -> None:
        for node in body:
            if isinstance(node, Function | ast.ClassDef):
                self._claim(self._statement(node, [], function, loops))
                self._read(node.body, node.name, ())
                continue
            head, inner = _parts_of(node)
            if inner and inner[0].lineno == node.lineno:  # the body shares the line, so the two cannot be told apart
                self._claim(self._statement(node, [node], function, loops))
                continue
            around = (*loops, self._loop(node, function)) if isinstance(node, _LOOPS) else loops
            statement = self._statement(node, head, function, around)
            statement.is_head_of_loop = isinstance(node, _LOOPS)
            statement.arms = _arms_of(node) if isinstance(node, _BRANCHES) else ()
            self._claim(statement)
            self._read(inner, function, around)

    def _claim(self, statement: Written) -> None:
        """Statements that share a line count as one."""
        earlier = self.by_line.get(statement.lines[0])
        if earlier:
            earlier.reads = list(dict.fromkeys([*earlier.reads, *statement.reads]))
            earlier.stores = list(dict.fromkeys([*earlier.stores, *statement.stores]))
            earlier.calls += statement.calls
            earlier.gives_back |= statement.gives_back
            earlier.is_incidental &= statement.is_incidental
        self.by_line |= dict.fromkeys(statement.lines, earlier or statement)

    def _statement(self, node: ast.stmt, head: list[ast.AST], function: str, loops: tuple[Written, ...]) -> Written:
        parts = [part for expression in head for part in ast.walk(expression)]
        last = max((getattr(part, "end_lineno", 0) for part in parts), default=node.lineno)
        text = " ".join([type(node).__name__, *map(ast.unparse, head)])
        reads, stores = _variables_in(head)
        if isinstance(node, ast.AugAssign):
            reads = list(dict.fromkeys([*reads, *stores]))
        texts = list(dict.fromkeys(filter(None, map(text_of, parts))))
        runs_once = function == "<module>" and not loops
        return Written(
            self._key(function, text),
            range(node.lineno, last + 1),
            function,
            reads,
            stores,
            calls=[part for part in parts if isinstance(part, ast.Call) and not _always_differs(part)],
            loops=loops,
            has_constants=any(map(_has_constant_arguments, parts)),
            names_chance=any(map(CHANCE.search, texts)),
            file_names=tuple(filter(_FILE_NAME.fullmatch, texts)),
            gives_back=isinstance(node, ast.Return) or any(isinstance(part, ast.Yield) for part in parts),
            is_incidental=_is_incidental(parts, runs_once=runs_once) and not _A_SEED.search(text),
        )

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While, function: str) -> Written:
        lines = range(node.lineno, (node.end_lineno or 0) + 1)
        head = ast.unparse(node.test if isinstance(node, ast.While) else node.iter)
        return Written(self._key(function, f"loop {head}"), lines, function, *_variables_in([node]), is_loop=True)

    def _key(self, function: str, text: str) -> int:
        name = f"{self._module} {function} {text}"
        self._repeats[name] += 1
        return xxh3_64_intdigest(f"{name} {self._repeats[name]}".encode(errors="replace"))


def _arms_of(node: ast.If | ast.For | ast.AsyncFor | ast.While | ast.Match) -> tuple[range, ...]:
    bodies = [case.body for case in node.cases] if isinstance(node, ast.Match) else [node.body, node.orelse]
    return tuple(range(body[0].lineno, body[-1].lineno + 1) for body in bodies if body)


def _parts_of(node: ast.stmt) -> tuple[list[ast.AST], list[ast.stmt]]:
    """A statement's own expressions, and the statements in its body."""
    children: list[ast.AST] = []
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ExceptHandler | ast.match_case):
            children += child.body
        else:
            children += ast.iter_child_nodes(child) if isinstance(child, ast.withitem) else [child]
    head: list[ast.AST] = [child for child in children if isinstance(child, ast.expr)]
    return head, [child for child in children if isinstance(child, ast.stmt)]


def _always_differs(node: ast.AST) -> bool:
    return measures(node) or _ALLOCATION.fullmatch(called_name(node)) is not None


def _has_constant_arguments(node: ast.AST) -> bool:
    arguments = [*node.args, *node.keywords] if isinstance(node, ast.Call) else []
    return any(isinstance(part, ast.Constant) for argument in arguments for part in ast.walk(argument))


def _is_incidental(parts: list[ast.AST], *, runs_once: bool) -> bool:
    if any(map(_always_differs, parts)):
        return True
    is_repeated = not runs_once or any(isinstance(part, _COMPREHENSIONS) for part in parts)
    return not is_repeated and any(map(names_the_run, parts))


def path_of(node: ast.AST) -> Path | None:
    """The names in `a.b.c`. None for any other expression."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (start := path_of(node.value)):
        return (*start, node.attr)
    return None


def _variables_in(nodes: Iterable[ast.AST]) -> tuple[list[Path], list[Path]]:
    """Those that are read, and those that are assigned."""
    mentions = [mention for node in nodes for mention in _mentions(node, frozenset())]
    reads = [path for path, is_stored in mentions if not is_stored]
    stores = [path for path, is_stored in mentions if is_stored]
    return list(dict.fromkeys(reads)), list(dict.fromkeys(stores))


def _mentions(node: ast.AST, hidden: frozenset[str]) -> Iterator[tuple[Path, bool]]:
    """`hidden` are the names that belong to a comprehension or a lambda around the node."""
    if path := path_of(node):
        if path[0] not in hidden:
            yield path, isinstance(getattr(node, "ctx", None), ast.Store)
        return
    if isinstance(node, _COMPREHENSIONS):
        targets = (part for loop in node.generators for part in ast.walk(loop.target))
        own = {part.id for part in targets if isinstance(part, ast.Name)}
        yield from _mentions(node.generators[0].iter, hidden)  # this one is evaluated outside
        hidden |= own
    elif isinstance(node, ast.Lambda):
        hidden |= {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
    for child in ast.iter_child_nodes(node):
        yield from _mentions(child, hidden)
