"""What the capture tells a reader about PyTorch: which facts can change which ops, and the lines that fix a cause."""

import torch
from msgspec.structs import replace
from torch.torch_version import TorchVersion

from bisect_repro.adapters.pytorch.private import LOADER_START
from bisect_repro.recording.advice import SAME_MACHINE, Library, influence
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Setting, Tag
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.notes import AdviceNote, Influence

_Flag = tuple[str, Tag, dict[str, Setting]]

_TORCH = Library("torch", "import torch")
_ONE_ATTENTION = "with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH): ..."


def _precision(fact: str, code: str, tag: Tag, values: dict[str, Setting] | None = None) -> Influence:
    return replace(_TORCH.switch(fact, "precision", code, [tag]), values=values or {})


# Once both ways to set TF32 have been used, reading the old flags raises, and the compiler reads them.
PRECISION_BY_NEW_SETTERS = [
    _precision("CPU matmul precision", "torch.backends.mkldnn.matmul.fp32_precision = {!r}", Tag.MATMUL),
    _precision("CUDA matmul precision", "torch.backends.cuda.matmul.fp32_precision = {!r}", Tag.MATMUL),
    _precision("cuDNN convolution precision", "torch.backends.cudnn.conv.fp32_precision = {!r}", Tag.CUDNN),
    _precision("cuDNN RNN precision", "torch.backends.cudnn.rnn.fp32_precision = {!r}", Tag.CUDNN),
]
_MATMUL: _Flag = (
    "torch.set_float32_matmul_precision({!r})",
    Tag.MATMUL,
    {"ieee": "highest", "tf32": "high", "bf16": "medium"},
)
_CUDNN: _Flag = "torch.backends.cudnn.allow_tf32 = {!r}", Tag.CUDNN, {"ieee": False, "tf32": True}
_PRECISION_BY_OLD_FLAGS = [
    _precision("CPU matmul precision", *_MATMUL),
    _precision("CUDA matmul precision", *_MATMUL),
    _precision("cuDNN convolution precision", *_CUDNN),
    _precision("cuDNN RNN precision", *_CUDNN),
    # These have no old flag.
    _precision("CPU convolution precision", "torch.backends.mkldnn.conv.fp32_precision = {!r}", Tag.CONVOLUTION),
    _precision("CPU RNN precision", "torch.backends.mkldnn.rnn.fp32_precision = {!r}", Tag.RNN),
]

TUNING = "Triton's autotuning"
COMPILERS_TUNING = "Inductor's autotuning"
INFLUENCES = [
    influence(
        COMPILERS_TUNING,
        "kernel-choice",
        "Call torch.use_deterministic_algorithms(True), which stops the timing of reductions. Or give both runs one "
        "TORCHINDUCTOR_CACHE_DIR, and fill it with a run beforehand. It holds the choices.",
        [Tag.COMPILED],
    ),
    influence(TUNING, "kernel-choice", "Give that kernel's triton.autotune a single config.", [Tag.CUSTOM]),
    _TORCH.switch("threads", "threads", "torch.set_num_threads({})", device="cpu"),
    _TORCH.switch("flush denormals", "precision", "torch.set_flush_denormal({})", device="cpu"),
    influence("autocast", "precision", "Use the same torch.autocast setting in both runs."),
    *_PRECISION_BY_OLD_FLAGS,
    _TORCH.switch(
        "float16 reduction",
        "precision",
        "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = {}",
        [Tag.MATMUL],
    ),
    _TORCH.switch(
        "bfloat16 reduction",
        "precision",
        "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = {}",
        [Tag.MATMUL],
    ),
    _TORCH.switch(
        "float16 accumulation", "precision", "torch.backends.cuda.matmul.allow_fp16_accumulation = {}", [Tag.MATMUL]
    ),
    _TORCH.switch(
        "CUDA BLAS library", "kernel-choice", "torch.backends.cuda.preferred_blas_library({!r})", [Tag.MATMUL]
    ),
    influence("NVIDIA_TF32_OVERRIDE", "precision", "", [Tag.MATMUL, Tag.CUDNN], "cuda"),
    influence("ONEDNN_DEFAULT_FPMATH_MODE", "precision", "", [Tag.ONEDNN], "cpu"),
    influence("DNNL_DEFAULT_FPMATH_MODE", "precision", "", [Tag.ONEDNN], "cpu"),
    _TORCH.switch(
        "mkldnn.enabled", "kernel-choice", "torch.backends.mkldnn.enabled = {}", [Tag.ONEDNN, Tag.RNN], "cpu"
    ),
    _TORCH.switch("cudnn.enabled", "kernel-choice", "torch.backends.cudnn.enabled = {}", [Tag.CUDNN, Tag.RNN], "cuda"),
    _TORCH.switch("cudnn.benchmark", "cudnn-algorithm", "torch.backends.cudnn.benchmark = False", [Tag.CUDNN]),
    _TORCH.switch("cudnn.deterministic", "cudnn-algorithm", "torch.backends.cudnn.deterministic = True", [Tag.CUDNN]),
    *(
        influence(f"{name} attention", "kernel-choice", _ONE_ATTENTION, [Tag.ATTENTION])
        for name in ("flash", "efficient", "cuDNN", "math")
    ),
    influence("NCCL_ALGO", "collective", "", [Tag.COLLECTIVE]),
    influence("NCCL_PROTO", "collective", "", [Tag.COLLECTIVE]),
    influence("ONEDNN_MAX_CPU_ISA", "platform", "", [Tag.ONEDNN], "cpu"),
    influence("DNNL_MAX_CPU_ISA", "platform", "", [Tag.ONEDNN], "cpu"),
    influence("MKL_CBWR", "platform", "", None, "cpu"),
    influence("MKL_ENABLE_INSTRUCTIONS", "platform", "", None, "cpu"),
    replace(
        influence("CPU capability", "platform", "Set ATEN_CPU_CAPABILITY to the same value in both runs.", None, "cpu"),
        chosen_by="ATEN_CPU_CAPABILITY",
    ),
    influence("cpu", "platform", SAME_MACHINE, None, "cpu"),
    influence("torch", "platform", SAME_MACHINE),
    influence("CUDA", "platform", SAME_MACHINE, None, "cuda"),
    influence("GPU", "platform", SAME_MACHINE, None, "cuda"),
    influence("cuDNN", "platform", SAME_MACHINE, [Tag.CUDNN]),
]

# Optimizer options that choose how an update is computed, not what it is.
IMPLEMENTATION_OPTIONS = ["foreach", "fused", "capturable", "differentiable"]

CPU_GENERATOR = "PyTorch's CPU generator"
DEVICE_GENERATOR = "PyTorch's CUDA generator"
EXPLICIT_GENERATOR = "an explicit torch.Generator"

RNN_DROPOUT = "cuDNN's dropout state for RNNs"
# What makes a race that deterministic mode does not mend.
TRITON_KERNEL = "a Triton kernel"
NO_DETERMINISTIC_KERNEL = "no deterministic kernel"
OWN_SWITCH = "its own deterministic argument"


def deterministic_mode(version: TorchVersion, has_cuda: bool) -> list[str]:
    """Before 2.10, the mode makes each matrix product on a GPU raise unless this variable is set."""
    workspace = ["import os", 'os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"']
    return [*(workspace if has_cuda and version < "2.10.0a0" else ()), "torch.use_deterministic_algorithms(True)"]


_DETERMINISTIC = deterministic_mode(torch.__version__, torch.version.cuda is not None)

FIXES = {
    Topic.RESTORE.about(RNN_DROPOUT): [
        "It cannot be saved. Call torch.cuda.set_rng_state(torch.cuda.get_rng_state()) after each checkpoint is "
        "saved, which seeds it anew just as loading does."
    ],
    Topic.EXTRA_DRAW.about(RNN_DROPOUT): [
        "Call model.eval() before the extra call of the RNN. fork_rng does not help."
    ],
    Topic.RACE.about(TRITON_KERNEL): [
        "Replace the kernel's atomics: have each program store its part, and sum the parts afterwards. "
        "Deterministic mode does not reach a Triton kernel."
    ],
    Topic.RACE.about(NO_DETERMINISTIC_KERNEL): [
        "PyTorch has no deterministic GPU kernel for this op, so deterministic mode would raise. "
        "Run it on the CPU, or use another op, such as a mean for adaptive pooling or zeros for reflection padding."
    ],
    Topic.RACE.about(OWN_SWITCH): [
        "This op has a deterministic argument of its own, which is off, and PyTorch's deterministic mode does not set "
        "it. Pass deterministic=True to the function that runs it. In transformers, FLASH_ATTENTION_DETERMINISTIC=1 "
        "does that for flash-attn."
    ],
    Topic.SEED.about(CPU_GENERATOR): ["torch.manual_seed(0)"],
    Topic.SEED.about(DEVICE_GENERATOR): ["torch.manual_seed(0)"],
    Topic.SEED.about(EXPLICIT_GENERATOR): ["torch.Generator().manual_seed(0)"],
    Topic.ISOLATE.about(CPU_GENERATOR): ["with torch.random.fork_rng(): ..."],
    Topic.ISOLATE.about(DEVICE_GENERATOR): ["with torch.random.fork_rng(): ..."],
    Topic.EXTRA_DRAW.about(LOADER_START): [
        "Give that DataLoader generator=torch.Generator(). Each pass over it draws a seed, even with no shuffling."
    ],
    Topic.RESEEDING.about("DistributedSampler.__iter__"): [
        "Give the sampler the same seed in both runs, and call sampler.set_epoch(epoch) before each epoch in both."
    ],
    Topic.RESTORE.about(CPU_GENERATOR): [
        "Save torch.get_rng_state() in the checkpoint and pass it to torch.set_rng_state()."
    ],
    Topic.RESTORE.about(DEVICE_GENERATOR): [
        "Save torch.cuda.get_rng_state() in the checkpoint and pass it to torch.cuda.set_rng_state()."
    ],
    Topic.RESTORE_OPTIMIZER: [
        "Save optimizer.state_dict() in the checkpoint and pass it to optimizer.load_state_dict()."
    ],
    Topic.RESTORE_SCHEDULE: ["Save the optimizer's and the scheduler's state_dict() in the checkpoint and load both."],
    Topic.RESTORE_SCALER: ["Save scaler.state_dict() in the checkpoint and pass it to scaler.load_state_dict()."],
    Topic.RACE: [line for line in _DETERMINISTIC if not line.startswith("import ")],
    Topic.CUDNN: ["torch.backends.cudnn.benchmark = False", "torch.backends.cudnn.deterministic = True"],
    Topic.WAIT_FOR_STREAM: [
        "Call torch.cuda.current_stream().wait_stream(that_stream) before the tensor is used, and "
        "tensor.record_stream(torch.cuda.current_stream()) so that its memory is not handed out again too soon."
    ],
    Topic.WAIT_ON_HOST: ["Call torch.cuda.synchronize() before the copy is read, or drop non_blocking=True."],
    Topic.WAIT_FOR_COPY: [
        "Call torch.cuda.synchronize() before the source is written again, or drop non_blocking=True."
    ],
    Topic.UNINITIALIZED: ["Fill the tensor before it is read: use torch.zeros, or a function from torch.nn.init."],
    Topic.STALE_GRADIENTS: ["Call optimizer.zero_grad() before each backward pass, and after any extra one."],
    Topic.RECOMPUTATION: [
        "Leave preserve_rng_state on in checkpoint(), and draw there only from the default generator."
    ],
    Topic.RUNNING_STATISTICS: ["Call model.eval() before the extra forward pass, and model.train() after it."],
    Topic.BUCKETS: [
        "Give DistributedDataParallel the same bucket_cap_mb in both runs, and reduce the same tensors together."
    ],
    Topic.COLLECTIVE: ["Use the same nodes and rank order in both runs. With NCCL, set NCCL_ALGO and NCCL_PROTO too."],
    Topic.COMPILERS_DRAWS: ["torch._inductor.config.fallback_random = True"],
    Topic.LAYOUT: ["Give the tensor the same layout in both runs, for example with .contiguous()."],
}


# The narrowest first. Deterministic mode also fills fresh memory, which would hide a read of it.
REMEDIES = {
    Topic.RACE: [
        _TORCH.recipe(
            "deterministic algorithms",
            *_DETERMINISTIC,
            sets=(Fact.DETERMINISTIC_ALGORITHMS, "on"),
            narrowing="torch.utils.deterministic.fill_uninitialized_memory = False",
        ),
        _TORCH.recipe("one thread", "torch.set_num_threads(1)", sets=(Fact.THREADS, 1), device="cpu"),
    ],
    **{
        Topic.ISOLATE.about(generator): [_TORCH.recipe("fork_rng", "torch.random.fork_rng()")]
        for generator in (CPU_GENERATOR, DEVICE_GENERATOR)
    },
    Topic.WAIT: [_TORCH.recipe("a wait for the GPU", "torch.cuda.synchronize()")],
    Topic.CUDNN: [
        _TORCH.recipe("cuDNN's benchmarking off", FIXES[Topic.CUDNN][0], sets=(Fact.CUDNN_BENCHMARK, False)),
        _TORCH.recipe("deterministic cuDNN", *FIXES[Topic.CUDNN], sets=(Fact.CUDNN_DETERMINISTIC, True)),
    ],
}

ADVICE = AdviceNote(
    module="torch",
    saves_ops=True,
    takes_grafts=True,
    influences=INFLUENCES,
    fixes=FIXES,
    implementation_options=IMPLEMENTATION_OPTIONS,
    statistics=["running_"],
    remedies=REMEDIES,
    seeds=dict.fromkeys([CPU_GENERATOR, DEVICE_GENERATOR], _TORCH.recipe("a seed", "torch.manual_seed(0)")),
)
