"""Small questions about Python syntax."""

import ast
import functools
import linecache
import re
import warnings

Function = ast.FunctionDef | ast.AsyncFunctionDef

ORDER_BLIND_CALLS = frozenset(
    {"sorted", "natsorted", "sort", "unique", "len", "set", "frozenset", "min", "max", "any", "all"}
)
_TEXT_CALLS = frozenset({"str", "repr", "hex", "chr", "format", "join", "strftime", "hexdigest", "decode"})
_A_DURATION = r"(?i:\w*elapsed\w*|\w*(wall|cpu|run|user)_?time\w*)"
_MEASURING_CALL = re.compile(
    r"(time|perf_counter|monotonic|process_time|thread_time)(_ns)?|now|utcnow|today|ctime|default_timer|timeit"
    r"|autorange|getrusage|\w*memory_(\w*info|allocated|reserved|usage|stats)|(virtual|get_traced)_memory|mem_get_info|cpu_percent"
    rf"|{_A_DURATION}"
)
_MEASURED_FIELD = re.compile(rf"\w+_time_|\w*(fit|score)_time|{_A_DURATION}")
_NAMING_CALL = re.compile(r"uuid[14]|token_(hex|urlsafe)|mk[ds]?temp|\w*Temporary\w+|gethostname|node|getp?pid|id")

# A process that makes many captures, as a test suite does, would spend much of each on studying the same files again.
kept_between_captures = functools.lru_cache(maxsize=32)


@kept_between_captures
def _tree_of(text: str) -> ast.Module:
    return ast.parse(text)


def parse(file: str, tries: int = 3) -> ast.Module | None:
    """The syntax tree of a file. Equal texts share one tree, so it must not be changed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _tree_of("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return None
    except SystemError:  # Python 3.11's parser trips if another thread parses at the same time
        return parse(file, tries - 1) if tries else None


def called_name(node: ast.AST) -> str:
    """The last part of the name that a call calls, or "" for any other node."""
    if not isinstance(node, ast.Call):
        return ""
    return getattr(node.func, "attr", "") or getattr(node.func, "id", "")


def text_of(node: ast.AST | None) -> str | None:
    """The value of a string literal."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    return None


def makes_text(node: ast.AST) -> bool:
    """Whether an expression surely gives a string."""
    if isinstance(node, ast.JoinedStr) or text_of(node) is not None:
        return True
    if isinstance(node, ast.BinOp):
        return makes_text(node.left) or makes_text(node.right)
    return called_name(node) in _TEXT_CALLS


def name_sorted_by(statement: ast.stmt) -> str | None:
    """The variable or attribute that a statement sorts, as `x.sort()` and `x = sorted(x)` do."""
    call = getattr(statement, "value", None)
    if not isinstance(call, ast.Call):
        return None
    if isinstance(statement, ast.Expr) and isinstance(call.func, ast.Attribute) and call.func.attr == "sort":
        sequence = call.func.value
    elif isinstance(statement, ast.Assign) and called_name(call) in ("sorted", "natsorted") and call.args:
        sequence = statement.targets[0]
        if ast.unparse(sequence) != ast.unparse(call.args[0]):
            return None
    else:
        return None
    return getattr(sequence, "id", None) or getattr(sequence, "attr", None)


def parameters_of(function: Function) -> list[str]:
    """Those that can be passed by position, without the instance of a method."""
    names = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
    return [name for name in names if name not in ("self", "cls")]


def bind(call: ast.Call, function: Function) -> list[tuple[str, ast.expr]]:
    """Each argument of a call, with the name of the parameter that gets it."""
    positional = parameters_of(function)
    by_name = {*positional, *(each.arg for each in function.args.kwonlyargs)}
    bound = list(zip(positional, call.args, strict=False))
    if rest := function.args.vararg:
        bound += [(rest.arg, argument) for argument in call.args[len(positional) :]]
    for argument in call.args:
        if isinstance(argument, ast.Starred):
            bound += [(name, argument) for name in positional]
    for keyword in call.keywords:
        if keyword.arg in by_name:
            bound.append((keyword.arg, keyword.value))
        elif function.args.kwarg:
            bound.append((function.args.kwarg.arg, keyword.value))
        elif keyword.arg is None:
            bound += [(name, keyword.value) for name in sorted(by_name)]
    return bound


def constructor_of(definition: ast.ClassDef) -> Function | None:
    methods = (node for node in definition.body if isinstance(node, Function))
    return next((method for method in methods if method.name == "__init__"), None)


def measures(node: ast.AST) -> bool:
    """Whether an expression reads the time, or the memory in use."""
    if isinstance(node, ast.Call) and called_name(node) == "repeat":  # arrays have a `repeat` too
        return ast.unparse(node.func).startswith("timeit.")
    field = node.attr if isinstance(node, ast.Attribute) else text_of(getattr(node, "slice", None))
    return bool(_MEASURING_CALL.fullmatch(called_name(node)) or _MEASURED_FIELD.fullmatch(field or ""))


def other_names_of_clocks(tree: ast.Module) -> set[str]:
    """As `now` is after `from time import perf_counter as now`."""
    imported = (name for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for name in node.names)
    return {name.asname for name in imported if name.asname and _MEASURING_CALL.fullmatch(name.name)}


def names_the_run(node: ast.AST) -> bool:
    is_a_trackers = isinstance(node, ast.Attribute) and node.attr in ("run_id", "run_name")
    return is_a_trackers or bool(_NAMING_CALL.fullmatch(called_name(node)))
