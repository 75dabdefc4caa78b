"""What we know about each TensorFlow op."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

from bisect_repro.adapters.tensorflow import private, settings
from bisect_repro.trace.events import Settings, Tag


class Use(Enum):
    COMPUTES = auto()
    READS = auto()  # gives a variable's value
    WRITES = auto()  # changes the variables that it is given
    BATCH = auto()  # gives a dataset's next element
    PLUMBING = auto()  # makes datasets, handles, logs and files


class OpInfo(NamedTuple):
    name: str
    use: Use
    tags: frozenset[str]
    inputs: tuple[str, ...]  # empty if an input is a list
    arguments: frozenset[str]  # the attributes that say what it computes
    seeded: bool  # it draws from a state hidden in its kernel
    calls: bool  # it runs other graphs
    results: int | None  # the outputs after these are work space


def _names(pattern: str) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(pattern.split())})(V[0-9])?")


_USES = {
    Use.READS: _names("ReadVariableOp"),
    Use.WRITES: _names(r"Assign\w*VariableOp Resource(Scatter|Apply|SparseApply|StridedSliceAssign)\w* Rng\w*Skip"),
    Use.BATCH: _names("IteratorGetNext IteratorGetNextSync OptionalGetValue"),
    Use.PLUMBING: _names(
        r"\w*Dataset\w* \w*Iterator\w* Optional\w+ Dummy\w+ VarHandleOp VarIsInitializedOp DestroyResourceOp "
        r"DisableCopyOnRead Save ShardedFilename MergeV2Checkpoints \w*Summary\w* Print Assert NoOp"
    ),
}
_TAGS = {
    Tag.EXACT: _names(
        r"Reshape ExpandDims Squeeze Identity IdentityN Transpose Slice StridedSlice Gather GatherNd ResourceGather "
        r"Concat Pack Unpack Split SplitV Tile BroadcastTo Fill ZerosLike OnesLike Shape ShapeN Size Rank Select "
        r"OneHot Pad Reverse StopGradient AssignVariableOp"
    ),
    Tag.COPY: _names("Cast Identity AssignVariableOp"),
    Tag.MATMUL: _names(r"\w*MatMul Einsum"),
    Tag.CONVOLUTION: _names(r"Conv Conv[23]D\w* DepthwiseConv\w+"),
    Tag.RNN: _names(r"CudnnRNN\w* BlockLSTM\w* LSTMBlockCell\w* GRUBlockCell\w*"),
    Tag.REDUCTION: _names(r"Sum Mean Prod AddN BiasAddGrad \w*Segment(Sum|Mean|Prod) FusedBatchNorm\w*"),
    Tag.COLLECTIVE: _names(r"Collective\w+ Nccl\w+"),
}
_WORK_SPACE = {_names("FusedBatchNorm"): 1, _names("FusedBatchNormGrad CudnnRNN"): 3}
_PLAIN_ATTRIBUTES = ("int", "float", "bool", "string", "list(int)", "list(float)")
_MERE_LABELS = {"seed", "seed2", "shared_name", "container", "token", "debug_name", "message", "metadata"}

_RACES_ON_CPU = _names("ResourceScatter(Add|Sub|Mul|Div|Update)")
# From the documentation of enable_op_determinism and the kernels' sources.
_RACES_ON_GPU = _names(
    r"ResourceScatter(Nd)?(Add|Sub|Mul|Div|Update) ScatterNd TensorScatter(Add|Sub|Update) UnsortedSegment(Sum|Prod) "
    r"BiasAddGrad Conv[23]DBackprop(Filter|Input) DepthwiseConv2dNativeBackpropFilter CropAndResizeGrad(Image|Boxes) "
    r"Resize(Bilinear|NearestNeighbor)Grad SparseTensorDenseMatMul"
)
_FEWEST_PARALLEL_ROWS = 1024  # the CPU scatter kernel stays on one thread below this


@cache
def info(op: str | bytes) -> OpInfo:
    name = op.decode() if isinstance(op, bytes) else op
    definition = private.op_definition(name)
    if definition is None:  # a function, which is recorded as a call
        return OpInfo(name, Use.PLUMBING, frozenset(), (), frozenset(), False, False, None)
    attributes = {attribute.name: attribute.type for attribute in definition.attr}
    plain_attributes = frozenset(key for key, kind in attributes.items() if kind in _PLAIN_ATTRIBUTES)
    seeded = definition.is_stateful and "seed2" in attributes and not name.startswith("CudnnRNN")
    tags = {tag for tag, names in _TAGS.items() if names.fullmatch(name)}
    if seeded:
        tags.add(Tag.RANDOM)
    return OpInfo(
        name=name,
        use=_use_of(name),
        tags=frozenset(tags),
        inputs=_input_names(definition),
        arguments=plain_attributes.difference(_MERE_LABELS),
        seeded=seeded,
        calls=any("func" in kind for kind in attributes.values()),
        results=_results_before_work_space(name),
    )


def _use_of(op: str) -> Use:
    for use, names in _USES.items():
        if names.fullmatch(op):
            return use
    return Use.COMPUTES


def _input_names(definition: Any) -> tuple[str, ...]:
    """Empty if one input is a list, since the names then do not line up with the tensors."""
    if any(argument.number_attr or argument.type_list_attr for argument in definition.input_arg):
        return ()
    return tuple(argument.name for argument in definition.input_arg)


def _results_before_work_space(op: str) -> int | None:
    for names, count in _WORK_SPACE.items():
        if names.fullmatch(op):
            return count
    return None


def arguments_of(op: OpInfo, attributes: Sequence[Any]) -> Settings:
    pairs = zip(attributes[::2], attributes[1::2], strict=True)
    return tuple(sorted((name, _plain(value)) for name, value in pairs if name in op.arguments and value is not None))


def _plain(value: Any) -> str | int | float | bool:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float) else str(value)


@cache
def can_race(op: str, on_gpu: bool) -> bool:
    return bool((_RACES_ON_GPU if on_gpu else _RACES_ON_CPU).fullmatch(op))


def races(op: str, on_gpu: bool, inputs: Sequence[Any]) -> bool:
    """Whether threads may add or write in no fixed order. The inputs can be eager or symbolic."""
    if not can_race(op, on_gpu) or private.determinism_is_on():
        return False
    if not op.endswith("Update") and not any(given.dtype.is_floating or given.dtype.is_complex for given in inputs):
        return False
    if on_gpu:
        return True
    rows = inputs[1].shape.num_elements()
    return settings.threads() > 1 and (rows is None or rows >= _FEWEST_PARALLEL_ROWS)
