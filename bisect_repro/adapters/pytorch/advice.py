"""What the capture tells a reader about PyTorch: which facts can change which ops, and the lines that fix a cause."""

from bisect_repro.adapters.pytorch.private import LOADER_START
from bisect_repro.recording.advice import SAME_MACHINE, influence
from bisect_repro.trace.events import Tag

_CPU_LIBRARIES = [Tag.ONEDNN, Tag.MATMUL]


_ONE_ATTENTION = "with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH): ..."

INFLUENCES = [
    influence("threads", "threads", "torch.set_num_threads({})", device="cpu"),
    influence("flush denormals", "precision", "torch.set_flush_denormal({})", device="cpu"),
    influence("autocast", "precision", "Use the same torch.autocast setting in both runs."),
    influence("CPU matmul precision", "precision", "torch.backends.mkldnn.matmul.fp32_precision = {!r}", [Tag.MATMUL]),
    influence(
        "CPU convolution precision", "precision", "torch.backends.mkldnn.conv.fp32_precision = {!r}", [Tag.CONVOLUTION]
    ),
    influence("CPU RNN precision", "precision", "torch.backends.mkldnn.rnn.fp32_precision = {!r}", [Tag.RNN]),
    influence("CUDA matmul precision", "precision", "torch.backends.cuda.matmul.fp32_precision = {!r}", [Tag.MATMUL]),
    influence(
        "cuDNN convolution precision", "precision", "torch.backends.cudnn.conv.fp32_precision = {!r}", [Tag.CUDNN]
    ),
    influence("cuDNN RNN precision", "precision", "torch.backends.cudnn.rnn.fp32_precision = {!r}", [Tag.CUDNN]),
    influence(
        "float16 reduction",
        "precision",
        "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = {}",
        [Tag.MATMUL],
    ),
    influence(
        "bfloat16 reduction",
        "precision",
        "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = {}",
        [Tag.MATMUL],
    ),
    influence(
        "float16 accumulation", "precision", "torch.backends.cuda.matmul.allow_fp16_accumulation = {}", [Tag.MATMUL]
    ),
    influence("CUDA BLAS library", "kernel-choice", "torch.backends.cuda.preferred_blas_library({!r})", [Tag.MATMUL]),
    influence("NVIDIA_TF32_OVERRIDE", "precision", "", [Tag.MATMUL, Tag.CUDNN], "cuda"),
    influence("ONEDNN_DEFAULT_FPMATH_MODE", "precision", "", [Tag.ONEDNN], "cpu"),
    influence("DNNL_DEFAULT_FPMATH_MODE", "precision", "", [Tag.ONEDNN], "cpu"),
    influence("mkldnn.enabled", "kernel-choice", "torch.backends.mkldnn.enabled = {}", [Tag.ONEDNN, Tag.RNN], "cpu"),
    influence("cudnn.enabled", "kernel-choice", "torch.backends.cudnn.enabled = {}", [Tag.CUDNN, Tag.RNN], "cuda"),
    influence("cudnn.benchmark", "cudnn-algorithm", "torch.backends.cudnn.benchmark = False", [Tag.CUDNN]),
    influence("cudnn.deterministic", "cudnn-algorithm", "torch.backends.cudnn.deterministic = True", [Tag.CUDNN]),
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
    influence("CPU capability", "platform", "Set ATEN_CPU_CAPABILITY to the same value in both runs.", None, "cpu"),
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
    f"seed {CPU_GENERATOR}": ["torch.manual_seed(0)"],
    f"seed {DEVICE_GENERATOR}": ["torch.manual_seed(0)"],
    f"seed {EXPLICIT_GENERATOR}": ["torch.Generator().manual_seed(0)"],
    f"isolate {CPU_GENERATOR}": ["with torch.random.fork_rng(): ..."],
    f"isolate {DEVICE_GENERATOR}": ["with torch.random.fork_rng(): ..."],
    f"extra draw in {LOADER_START}": [
        "Give that DataLoader generator=torch.Generator(). Each pass over it draws a seed, even with no shuffling."
    ],
    "seed in DistributedSampler.__iter__": [
        "Give the sampler the same seed in both runs, and call sampler.set_epoch(epoch) before each epoch in both."
    ],
    f"restore {CPU_GENERATOR}": ["Save torch.get_rng_state() in the checkpoint and pass it to torch.set_rng_state()."],
    f"restore {DEVICE_GENERATOR}": [
        "Save torch.cuda.get_rng_state() in the checkpoint and pass it to torch.cuda.set_rng_state()."
    ],
    "restore optimizer": ["Save optimizer.state_dict() in the checkpoint and pass it to optimizer.load_state_dict()."],
    "restore schedule": ["Save the optimizer's and the scheduler's state_dict() in the checkpoint and load both."],
    "restore scaler": ["Save scaler.state_dict() in the checkpoint and pass it to scaler.load_state_dict()."],
    "atomic-reduction": ["torch.use_deterministic_algorithms(True)"],
    "cudnn-algorithm": ["torch.backends.cudnn.benchmark = False", "torch.backends.cudnn.deterministic = True"],
    "uninitialized": ["Fill the tensor before it is read: use torch.zeros, or a function from torch.nn.init."],
    "stale gradients": ["Call optimizer.zero_grad() before each backward pass, and after any extra one."],
    "recomputation": ["Leave preserve_rng_state on in checkpoint(), and draw there only from the default generator."],
    "running statistics": ["Call model.eval() before the extra forward pass, and model.train() after it."],
    "buckets": [
        "Give DistributedDataParallel the same bucket_cap_mb in both runs, and reduce the same tensors together."
    ],
    "collective": ["Use the same nodes and rank order in both runs. With NCCL, set NCCL_ALGO and NCCL_PROTO too."],
    "layout": ["Give the tensor the same layout in both runs, for example with .contiguous()."],
}


def _remedy(name: str, *lines: str, **more: str) -> dict[str, str]:
    return {"name": name, "module": "torch", "paste": "\n".join(["import torch", *lines]), **more}


# The narrowest first. Deterministic mode also fills fresh memory, which would hide a read of it.
REMEDIES = {
    "atomic-reduction": [
        _remedy(
            "deterministic algorithms",
            *FIXES["atomic-reduction"],
            narrowing="import torch\ntorch.utils.deterministic.fill_uninitialized_memory = False",
        ),
        _remedy("one thread", "torch.set_num_threads(1)"),
    ],
    "cudnn-algorithm": [
        _remedy("cuDNN's benchmarking off", FIXES["cudnn-algorithm"][0]),
        _remedy("deterministic cuDNN", *FIXES["cudnn-algorithm"]),
    ],
}

ADVICE = {
    "module": "torch",
    "saves ops": True,
    "influences": INFLUENCES,
    "fixes": FIXES,
    "implementation options": IMPLEMENTATION_OPTIONS,
    "remedies": REMEDIES,
    "seeds": dict.fromkeys([CPU_GENERATOR, DEVICE_GENERATOR], _remedy("a seed", "torch.manual_seed(0)")),
}
