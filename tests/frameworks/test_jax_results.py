"""Results of JAX and Flax programs that no training step shows."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax_support import Net, fit, rows

pytestmark = pytest.mark.quick


def nnx_step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: jnp.square(model(rows(0))).mean())(model))


@pytest.mark.parametrize("step", [nnx_step, nnx.jit(nnx_step)], ids=["eager", "jitted"])
def test_weights_restored_into_a_freed_nnx_model(contrast, step):
    def train(restores):
        model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
        optimizer, best = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), nnx.to_pure_dict(nnx.state(model))
        step(model, optimizer)
        if restores:
            nnx.update(model, best)

    assert contrast(lambda _: train(True)).verdict == "identical"
    finding = contrast(train).findings[0]
    assert (finding.step, finding.difference["tensor"]) == (1, "the parameter bias")


@pytest.mark.parametrize("level", ["ops", "steps"])
def test_a_norm_that_only_one_run_logs_is_harmless(contrast, level):
    def train(logs):
        params = fit()
        if logs:
            float(sum(jnp.sum(weight**2) for weight in jax.tree.leaves(params)))

    assert contrast(train, level=level).verdict == "equivalent"


def test_a_model_that_runs_in_another_thread_is_compared(contrast):
    def train_then(work):
        params = fit()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work, params).result()

    assert contrast(lambda _: train_then(lambda params: jax.tree.map(np.asarray, params))).verdict == "identical"
    assert contrast(lambda _: train_then(lambda params: Net().apply(params, rows(0)))).verdict == "identical"
    report = contrast(lambda faulty: train_then(lambda params: Net().apply(params, rows(int(faulty)))))
    assert report.verdict == "diverged"
