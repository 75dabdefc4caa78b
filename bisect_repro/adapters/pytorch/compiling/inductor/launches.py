"""Finds the kernel launches in a graph's generated Python, and sends each through a function of ours.

The kernels, their arguments and their order stay as they are.
"""

import ast
import re
import threading
from collections.abc import Callable
from enum import Flag, auto
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

_HOOK = "_bisect_repro_launch"
_EXTERNAL = re.compile(r"(extern_kernels|aten|torch\.ops)\.")
_ALLOCATES = re.compile(r"\.(empty|resize|set_|inductor\.(_alloc|_reinterpret|resize))")
_SIGNATURE = re.compile(r'(?:extern "C"\s+void\s+\w+|def triton_\w*)\(([^)]*)\)')
_PARAMETER = re.compile(r"(\w+)\s*(?::(?!:)[^,]*)?(?:,|$)")  # a name, perhaps with Triton's annotation


class Access(Flag):
    NONE = 0
    READS = auto()
    WRITES = auto()


class Launch(NamedTuple):
    name: str
    buffers: list[str]  # the name of the buffer behind each positional argument, or ""
    parameters: list[str]  # of a generated kernel
    result: str  # the buffer that an external kernel returns, or is given to fill
    generated: bool
    code_digest: str = ""
    adds_atomically: bool = False


def access_of(parameter: str) -> Access:
    """Inductor names a kernel's parameters by what it does with them. A user's own kernel may do anything."""
    if parameter.startswith(("in_ptr", "arg_")) or parameter in ("X", "W"):
        return Access.READS
    if parameter.startswith("out_ptr") or parameter == "Y":
        return Access.WRITES
    if parameter.startswith(("ws_ptr", "sem_ptr")):
        return Access.NONE
    return Access.READS | Access.WRITES


Listener = Callable[[int, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class _Listening(threading.local):
    listener: Listener | None = None


listening = _Listening()


def _launch(number: int, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    listener = listening.listener
    return listener(number, kernel, args, kwargs) if listener else kernel(*args, **kwargs)


class Wrapper(ast.NodeTransformer):
    """The generated Python of one graph."""

    def __init__(self, source: str) -> None:
        self.launches: list[Launch] = []
        self._tree = ast.parse(source)
        self._code_of_kernels = dict(filter(None, map(_kernel_defined_by, self._tree.body)))
        self._target = ""
        self.visit(self._tree)
        ast.fix_missing_locations(self._tree)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self._target = node.targets[0].id if isinstance(node.targets[0], ast.Name) else ""
        self.generic_visit(node)
        self._target = ""
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        launch = self._describe(node)
        if launch is None:
            return node
        self.launches.append(launch)
        arguments = [ast.Constant(len(self.launches) - 1), node.func, *node.args]
        return ast.copy_location(ast.Call(ast.Name(_HOOK, ast.Load()), arguments, node.keywords), node)

    def _describe(self, call: ast.Call) -> Launch | None:
        name = ast.unparse(call.func).removesuffix(".run")
        buffers = list(map(_buffer_in, call.args))
        if code := self._code_of_kernels.get(name):
            signatures = _SIGNATURE.findall(code) or re.findall(r"def \w+\(([^)]*)\)", code) or [""]
            parameters = _PARAMETER.findall(signatures[-1].strip())
            return Launch(name, buffers, parameters, "", True, xxh3_64_hexdigest(code.encode()), "atomic_add" in code)
        if not _EXTERNAL.match(name) or _ALLOCATES.search(name):
            return None
        filled = [_buffer_in(keyword.value) for keyword in call.keywords if keyword.arg == "out"]
        return Launch(name.removeprefix("torch.ops."), buffers, [], filled[0] if filled else self._target, False)

    def apply_to(self, namespace: dict[str, Any]) -> None:
        """Callers hold the generated functions already, so it is their code that is replaced."""
        if _HOOK in namespace:
            return
        namespace[_HOOK] = _launch
        codes = _codes_in(compile(self._tree, namespace["__file__"], "exec", dont_inherit=True))
        methods = [method for value in namespace.values() if type(value) is type for method in vars(value).values()]
        for function in (*namespace.values(), *methods):
            if type(function) is FunctionType and function.__globals__ is namespace:
                function.__code__ = codes.get(function.__code__.co_qualname, function.__code__)


def _codes_in(code: CodeType) -> dict[str, CodeType]:
    codes = {code.co_qualname: code}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            codes |= _codes_in(constant)
    return codes


def _kernel_defined_by(statement: ast.stmt) -> tuple[str, str] | None:
    """The name and the code in a statement such as `name = async_compile.triton("name", "code")`."""
    match statement:
        case ast.Assign(
            [ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile")), [_, ast.Constant(str(code)), *_])
        ):
            return name, code
    return None


def _buffer_in(argument: ast.expr) -> str:
    """An argument is a buffer's name, or a view of it such as `reinterpret_tensor(buf0, ...)`."""
    if isinstance(argument, ast.Call) and argument.args:
        argument = argument.args[0]
    return argument.id if isinstance(argument, ast.Name) else ""
