"""What Julia's settings and the layers of Flux and Lux can do to a result, and Julia's own words for each fix."""

import re
from collections.abc import Mapping

from bisect_repro.feeds.framework import Framework
from bisect_repro.feeds.messages import Event
from bisect_repro.plan import SEED_REQUEST
from bisect_repro.recording.advice import SAME_MACHINE, influence
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Kind, Setting, Tag
from bisect_repro.trace.notes import AdviceNote, Influence, Recipe

_DEFAULT = "Julia's default generator"
_PLATFORM = ("Julia", "CPU", "BLAS", "Flux", "Lux", "LuxLib", "NNlib", "Zygote", "ChainRules", "Optimisers")
# By the name of a layer's type.
_TAGS = {
    Tag.MATMUL: re.compile(r"Dense|Bilinear|.*Conv.*|CrossCor|(RNN|LSTM|GRU).*|MultiHeadAttention"),
    Tag.CONVOLUTION: re.compile(r".*Conv.*|CrossCor"),
    Tag.RNN: re.compile(r"(RNN|LSTM|GRU).*"),
    Tag.ATTENTION: re.compile(r"MultiHeadAttention"),
    Tag.REDUCTION: re.compile(r".*Norm|.*MeanPool"),
}


def _tags_of(event: Event, facts: Mapping[str, Setting]) -> frozenset[str]:
    if event.kind not in (Kind.LAYER, Kind.GRADIENT):
        return frozenset()
    return frozenset(tag for tag, names in _TAGS.items() if names.fullmatch(event.op))


def _threads(fact: str, fix: str, variable: str) -> Influence:
    return Influence(fact, "threads", None, "", fix, variable=variable)


_ADVICE = AdviceNote(
    module="Julia",
    has_ops=False,
    influences=[
        _threads("BLAS threads", "LinearAlgebra.BLAS.set_num_threads({})", "OPENBLAS_NUM_THREADS"),
        _threads("Julia threads", "Start Julia with --threads={}.", "JULIA_NUM_THREADS"),
        influence("Julia's optimization level", "kernel-choice", "Start Julia with -O{}."),
        influence("Julia's bounds checks", "kernel-choice", "Start Julia with --check-bounds={}."),
        *(influence(fact, "platform", SAME_MACHINE) for fact in _PLATFORM),
    ],
    fixes={
        Topic.SEED.about(_DEFAULT): ["Random.seed!(0)"],
        Topic.GIVE_SEED.about("Random.seed!"): ["Pass a seed at {}, as in Random.seed!(0)."],
        Topic.GIVE_SEED.about("Xoshiro"): ["Pass a seed at {}, as in Xoshiro(0)."],
        Topic.GIVE_SEED.about("MersenneTwister"): ["Pass a seed at {}, as in MersenneTwister(0)."],
        Topic.EXTRA_DRAW.about(_DEFAULT): ["Give that draw a generator of its own, as in rand(Xoshiro(0))."],
        Topic.PUT_BACK.about("state"): [
            "Reset the state before each new sequence, as Flux.reset!(model) does for a Recur, "
            "or run the extra work on deepcopy(model)."
        ],
        Topic.PUT_BACK.about("carry"): [
            "Drop the state that the extra call returns, or clear it with Lux.update_state(st, :carry, nothing)."
        ],
        Topic.RUNNING_STATISTICS: ["Run the extra work in test mode: Flux.testmode!(model), or Lux.testmode(st)."],
        Topic.MODE: [
            "Set the same mode in both runs, with Flux.testmode! and trainmode!, or Lux.testmode and trainmode."
        ],
    },
    statistics=["μ", "σ²", "running_mean", "running_var"],
    seeds={_DEFAULT: Recipe(module=SEED_REQUEST + _DEFAULT, paste="import Random\nRandom.seed!(0)")},
)

FRAMEWORK = Framework(_ADVICE, _tags_of)
