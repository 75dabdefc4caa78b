"""What the capture tells a reader about JAX: which facts can change a result, and the lines that fix a cause."""

_SAME_MACHINE = "Run both on the same hardware and versions, or compare with --tolerant."
_SAME_MODE = "Put the model in the same mode in both runs: after model.eval(), call model.train() again."
_DETERMINISTIC = 'os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_deterministic_ops=true"'


def _influence(fact: str, cause: str, fix: str, device: str = "") -> dict[str, object]:
    return {"fact": fact, "cause": cause, "tags": None, "device": device, "fix": fix}


def _option(name: str, cause: str) -> dict[str, object]:
    return _influence(name, cause, f'jax.config.update("{name}", {{!r}})')


ADVICE = {
    "module": "jax",
    "looks inside": True,
    "influences": [
        _option("jax_enable_x64", "precision"),
        _option("jax_default_matmul_precision", "precision"),
        _option("jax_threefry_partitionable", "config"),
        _option("jax_default_prng_impl", "config"),
        _influence("NVIDIA_TF32_OVERRIDE", "precision", "", "cuda"),
        _influence("XLA_FLAGS", "kernel-choice", ""),
        _influence(
            "usable CPUs", "threads", "Let both runs use the same number of CPUs, for example with taskset.", "cpu"
        ),
        _influence("cpu", "platform", _SAME_MACHINE, "cpu"),
        *(_influence(fact, "platform", _SAME_MACHINE) for fact in ("jax", "jaxlib", "JAX device", "JAX device count")),
    ],
    "fixes": {
        "atomic-reduction": [_DETERMINISTIC],
        "argument deterministic": [_SAME_MODE],
        "argument use_running_average": [_SAME_MODE],
        "restore optimizer": ["Save the optimizer's state in the checkpoint, and go on from it and not from init()."],
        "restore state": ["Save it in the checkpoint, and load it with the parameters."],
    },
    "remedies": {
        "atomic-reduction": [{"name": "deterministic ops", "module": "jax", "paste": f"import os\n{_DETERMINISTIC}"}]
    },
}
