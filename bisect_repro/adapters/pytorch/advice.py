"""What the capture tells a reader about PyTorch: which facts can change which ops, and the lines that fix a cause."""

from bisect_repro.adapters.pytorch.private import LOADER_START
from bisect_repro.recording.advice import SAME_MACHINE, Library, influence
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Tag
from bisect_repro.trace.facts import Fact

_TORCH = Library("torch", "import torch")
_ONE_ATTENTION = "with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH): ..."

INFLUENCES = [
    _TORCH.switch("threads", "threads", "torch.set_num_threads({})", device="cpu"),
    _TORCH.switch("flush denormals", "precision", "torch.set_flush_denormal({})", device="cpu"),
    influence("autocast", "precision", "Use the same torch.autocast setting in both runs."),
    _TORCH.switch(
        "CPU matmul precision", "precision", "torch.backends.mkldnn.matmul.fp32_precision = {!r}", [Tag.MATMUL]
    ),
    _TORCH.switch(
        "CPU convolution precision", "precision", "torch.backends.mkldnn.conv.fp32_precision = {!r}", [Tag.CONVOLUTION]
    ),
    _TORCH.switch("CPU RNN precision", "precision", "torch.backends.mkldnn.rnn.fp32_precision = {!r}", [Tag.RNN]),
    _TORCH.switch(
        "CUDA matmul precision", "precision", "torch.backends.cuda.matmul.fp32_precision = {!r}", [Tag.MATMUL]
    ),
    _TORCH.switch(
        "cuDNN convolution precision", "precision", "torch.backends.cudnn.conv.fp32_precision = {!r}", [Tag.CUDNN]
    ),
    _TORCH.switch("cuDNN RNN precision", "precision", "torch.backends.cudnn.rnn.fp32_precision = {!r}", [Tag.CUDNN]),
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
    influence("CPU capability", "platform", "Set ATEN_CPU_CAPABILITY to the same value in both runs.", None, "cpu")
    | {"chosen by": "ATEN_CPU_CAPABILITY"},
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

FIXES = {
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
    Topic.RACE: ["torch.use_deterministic_algorithms(True)"],
    Topic.CUDNN: ["torch.backends.cudnn.benchmark = False", "torch.backends.cudnn.deterministic = True"],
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
    Topic.LAYOUT: ["Give the tensor the same layout in both runs, for example with .contiguous()."],
}


# The narrowest first. Deterministic mode also fills fresh memory, which would hide a read of it.
REMEDIES = {
    Topic.RACE: [
        _TORCH.recipe(
            "deterministic algorithms",
            *FIXES[Topic.RACE],
            sets=(Fact.DETERMINISTIC_ALGORITHMS, "on"),
            narrowing="torch.utils.deterministic.fill_uninitialized_memory = False",
        ),
        _TORCH.recipe("one thread", "torch.set_num_threads(1)", sets=(Fact.THREADS, 1), device="cpu"),
    ],
    **{
        Topic.ISOLATE.about(generator): [_TORCH.recipe("fork_rng", "torch.random.fork_rng()")]
        for generator in (CPU_GENERATOR, DEVICE_GENERATOR)
    },
    Topic.CUDNN: [
        _TORCH.recipe("cuDNN's benchmarking off", FIXES[Topic.CUDNN][0], sets=(Fact.CUDNN_BENCHMARK, False)),
        _TORCH.recipe("deterministic cuDNN", *FIXES[Topic.CUDNN], sets=(Fact.CUDNN_DETERMINISTIC, True)),
    ],
}

ADVICE = {
    "module": "torch",
    "saves ops": True,
    "influences": INFLUENCES,
    "fixes": FIXES,
    "implementation options": IMPLEMENTATION_OPTIONS,
    "statistics": ["running_"],
    "remedies": REMEDIES,
    "seeds": dict.fromkeys([CPU_GENERATOR, DEVICE_GENERATOR], _TORCH.recipe("a seed", "torch.manual_seed(0)")),
}
