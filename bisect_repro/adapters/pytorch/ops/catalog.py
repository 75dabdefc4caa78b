"""What each op reads and writes, and what kind of op it is. Schemas say most of it; the tables say the rest."""

import re
from enum import Enum, auto
from typing import Any

import torch

from bisect_repro.adapters.pytorch import private
from bisect_repro.adapters.pytorch.ops.inner_ops import runners_of
from bisect_repro.trace.events import Tag


class Use(Enum):
    READ = auto()
    GLANCE = auto()  # only a part is used, and the output shows that part
    SHAPE = auto()
    UPDATE = auto()
    OVERWRITE = auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ALLOCATIONS = _names(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided _empty_affine_quantized"
)
RESIZES = _names("resize_ resize_as_")
_OVERWRITERS = _names(
    "copy_ fill_ zero_ uniform_ normal_ bernoulli_ random_ exponential_ cauchy_ log_normal_ geometric_ "
    "_foreach_copy_ _foreach_zero_ _flash_attention_forward_no_dropout_inplace"
)
_SHAPE_ONLY = re.compile(r"new_\w+|\w+_like|is_same_size|is_pinned|sym_\w+|record_stream|_has_same_storage_numel")
_COPIES = _names("clone _to_copy to contiguous copy_ detach alias lift_fresh_copy _pin_memory pin_memory")
_GATHERS = _names("index index_select embedding gather take masked_select _unsafe_index")
_EXACT = _GATHERS | _names(
    "cat stack flip roll repeat constant_pad_nd where masked_fill masked_fill_ zeros ones full fill_ zero_ zeros_like "
    "ones_like full_like new_zeros new_ones new_full scalar_tensor tril triu eq ne lt le gt ge relu relu_ neg abs "
    "clamp clamp_ nan_to_num threshold_backward select_backward slice_backward _local_scalar_dense item "
    # IEEE 754 fixes the result of these, on any machine and any number of threads.
    "mul mul_ div div_"
)
_UNMARKED_VIEWS = _names(
    "_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk "
    "_c10d_functional.wait_tensor _c10d_functional._wrap_tensor_autograd"
)
# These update running statistics, though their schemas do not say so.
_NORMS = _names(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm _batch_norm_impl_index instance_norm "
    "batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts"
)
# Outputs with padding or gaps that the kernel never writes.
_SCRATCH_OUTPUTS = {
    "mkldnn_rnn_layer": (3,),
    "_cudnn_rnn": (3, 4),
    "miopen_rnn": (3, 4),
    "cudnn_batch_norm": (3,),
    "_batch_norm_with_update": (3,),
    "_batch_norm_no_update": (3,),
    "_batch_norm_impl_index": (3,),
    "_cudnn_init_dropout_state": (0,),
    "_ctc_loss": (1,),
    "nll_loss2d_forward": (1,),  # on CUDA with no reduction, in older releases
    "_embedding_bag": (1, 2, 3),
    "_embedding_bag_forward_only": (1, 2, 3),
    "embedding_bag": (1, 2, 3),
    "_scaled_dot_product_flash_attention": (2, 3, 6, 7, 8),
    "_scaled_dot_product_efficient_attention": (1, 2, 3),
    "_scaled_dot_product_cudnn_attention": (2, 3, 6, 7, 8),
    "_scaled_dot_product_fused_attention_overrideable": (2, 3, 6, 7, 8),
    "_cudnn_attention_forward": (2, 3, 6, 7, 8),
    "_flash_attention_forward": (2, 3, 4),
    "_efficient_attention_forward": (1, 2, 3),
}
# Such buffers as arguments, where the op that made them may not have been recorded.
_SCRATCH_INPUTS = _names("dropout_state log_alpha")
# Outputs that are views of an argument, and that the op has filled though its schema does not say so.
_FILLED_VIEWS = {"fsdp.all_gather_copy_in": (0,)}
# These write some elements of their target. The value names the argument that supplies them.
SCATTERS = {
    "index_put_": "values",
    "_index_put_impl_": "values",
    "scatter_": "src",
    "index_copy_": "source",
    "index_fill_": "value",
    "masked_fill_": "value",
    "masked_scatter_": "source",
}
_NEVER_REGULAR = frozenset({*SCATTERS, "to"})
_KINDS = {
    Tag.CONVOLUTION: re.compile(r"(^|_)conv(olution|\dd|_)"),
    Tag.RNN: re.compile(r"rnn|lstm|(^|_)gru"),
    Tag.ATTENTION: re.compile(r"attention|transformer_encoder"),
    Tag.MATMUL: re.compile(
        r"^_?(\w*mm|\w*mv|v?dot|matmul|\w*linear|einsum|addr|addmm_activation|linalg_(?!vector)\w+)_?$"
    ),
    Tag.REDUCTION: re.compile(
        r"sum|mean|norm|var|std|prod|softmax|loss|dist|trace|pool\w*backward|embedding\w*backward"
    ),
    Tag.PADDED: re.compile(r"grouped_mm"),  # the rows after its last group
    Tag.CUDNN: re.compile(r"cudnn"),
    Tag.ONEDNN: re.compile(r"mkldnn|^gelu"),
}
# These can give NaN or infinity for numbers of an ordinary size. Sums and products can only overflow.
_LEAVE_THE_RANGE = re.compile(
    r"div|^_?log(?!ical)|sqrt|exp(?!and|onential)|pow|reciprocal|^a(cos|sin|tanh)|gamma|erfinv|softmax|loss|entropy|^var|^std"
    r"|^linalg_|dist|remainder|fmod|xlog"
)
_COLLECTIVE_NAMESPACES = _names("c10d _c10d_functional _c10d_functional_autograd")
_UNRECORDED_NAMESPACES = _names("prim profiler")


def kinds_of(base: str) -> frozenset[str]:
    """The tags that an op has by its name."""
    return frozenset(tag for tag, pattern in _KINDS.items() if pattern.search(base))


class OpInfo:
    def __init__(self, op: Any) -> None:
        schema = private.schema(op)
        namespace, _, base = schema.name.partition("::")
        self.name = f"{namespace}.{base}"
        self.base = base if namespace == "aten" else self.name
        self.overload = schema.overload_name
        self.recorded = namespace not in _UNRECORDED_NAMESPACES
        self.argument_names = [argument.name for argument in schema.arguments]
        self.collective = namespace in _COLLECTIVE_NAMESPACES and self.base not in _UNMARKED_VIEWS
        self.allocates = self.base in ALLOCATIONS
        self.reshapes_in_place = torch.Tag.inplace_view in op.tags or self.base in RESIZES
        returns_alias = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
        self.aliasing = returns_alias or self.reshapes_in_place or self.base in _UNMARKED_VIEWS
        self.copies = self.base in _COPIES
        self.random = torch.Tag.nondeterministic_seeded in op.tags or "generator" in self.argument_names
        self.scratch_outputs = _SCRATCH_OUTPUTS.get(self.base, ())
        self.in_cudnn_rnn = self.base in ("_cudnn_rnn", "_cudnn_init_dropout_state")
        self.filled_views = _FILLED_VIEWS.get(self.base, ())
        self.has_beta = "beta" in self.argument_names and "alpha" in self.argument_names
        self.uses = {
            argument.name: self._use(namespace, position, argument)
            for position, argument in enumerate(schema.arguments)
        }
        self.needs_values = not (self.aliasing or self.collective)
        self.tags = self._tags()
        self.updates = Use.UPDATE in self.uses.values()
        self.keeps_layouts = torch.Tag.pointwise in op.tags or base.startswith("_foreach_") or base in _NORMS
        self._needs_care = namespace != "aten" or self._has_care_of_its_own()
        self.can_leave_the_range = namespace == "aten" and bool(_LEAVE_THE_RANGE.search(base))
        self.runners = runners_of(op)
        self.heavy = not self.tags.isdisjoint(
            (Tag.CONVOLUTION, Tag.RNN, Tag.ATTENTION, Tag.MATMUL, Tag.ONEDNN, Tag.CUDNN)
        )

    def _has_care_of_its_own(self) -> bool:
        leaves_memory_unfilled = self.allocates or self.scratch_outputs or self.reshapes_in_place
        return bool(self.random or self.in_cudnn_rnn or leaves_memory_unfilled or self.base in _NEVER_REGULAR)

    def is_regular(self, arguments: dict[str, Any]) -> bool:
        """Whether a call reads and writes just what `uses` says, has done so when it returns, and does nothing else."""
        # A beta of 0 makes the op ignore an input, and a copy that does not block ends later.
        return not (self._needs_care or (self.has_beta and "beta" in arguments) or arguments.get("non_blocking"))

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.argument_names, args, strict=False)) | kwargs

    def _use(self, namespace: str, position: int, argument: Any) -> Use:
        name = argument.name
        if position == 0 and _SHAPE_ONLY.fullmatch(self.base):
            return Use.SHAPE
        if position == 0 and (self.aliasing or self.base in _GATHERS):
            return Use.GLANCE
        if name in _SCRATCH_INPUTS or (name == "all_gather_output" and self.filled_views):
            return Use.SHAPE
        if namespace == "c10d":
            return self._use_in_collective(name)
        if argument.alias_info and argument.alias_info.is_write:
            return self._use_of_target(position, argument)
        if self.base in _NORMS and name.startswith("running_"):
            return Use.UPDATE
        return Use.READ

    def _use_in_collective(self, name: str) -> Use:
        if name.startswith("output") or "recv" in self.base:
            return Use.OVERWRITE
        if name.startswith("input") or self.base == "c10d.send":
            return Use.READ
        return Use.UPDATE

    def _use_of_target(self, position: int, argument: Any) -> Use:
        if argument.is_out or argument.name == "noise":
            return Use.OVERWRITE
        if position == 0 and self.base in _OVERWRITERS:
            return Use.OVERWRITE
        return Use.UPDATE

    def _tags(self) -> frozenset[str]:
        if self.aliasing or self.allocates or self.copies or self.base in _EXACT:
            flags = {Tag.VIEW: self.aliasing, Tag.ALLOCATION: self.allocates, Tag.COPY: self.copies, Tag.EXACT: True}
            return frozenset(tag for tag, holds in flags.items() if holds)
        if self.collective:
            directions = {"send": Tag.SENDS, "recv": Tag.RECEIVES}
            return frozenset({Tag.COLLECTIVE, *(tag for word, tag in directions.items() if word in self.base)})
        return kinds_of(self.base)
