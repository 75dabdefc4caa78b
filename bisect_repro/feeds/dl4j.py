"""What DL4J's layers and ND4J's ops can do to a result, and DL4J's own words for each fix."""

import re
from collections.abc import Mapping
from functools import cache

from bisect_repro.feeds.framework import Framework
from bisect_repro.feeds.messages import Event
from bisect_repro.recording.advice import SAME_MACHINE, influence
from bisect_repro.trace.advice import Topic
from bisect_repro.trace.events import Kind, Setting, Tag
from bisect_repro.trace.facts import Fact
from bisect_repro.trace.notes import AdviceNote, Influence, Recipe

_THREADS = "OMP_NUM_THREADS"
_COPIES = "assign|old_assign|cast|identity"
_MOVES = "im2col|concat|permute|reshape|gather|set_scalar|shuffle|pullRows|stack|unstack|tile|slice|strided_slice"
# By the name of an op, of its family or of a layer's class.
_TAGS = {
    Tag.COPY: re.compile(_COPIES),
    Tag.EXACT: re.compile(f"{_COPIES}|{_MOVES}"),
    Tag.REDUCTION: re.compile(r"ReduceOp|reduce_.*|.*softmax.*|col2im|biasadd_bp|.*Normalization|dot|nrm2|asum"),
    Tag.MATMUL: re.compile(r"matmul|gemm|gemv|tensordot|xw_plus_b|(Dense|.*Output)Layer"),
    Tag.CONVOLUTION: re.compile(r".*conv[123]d.*|.*[cC]onvolution.*"),
    Tag.RNN: re.compile(r"lstm.*|gru.*|.*LSTM|SimpleRnn"),
}
_SCATTERS = re.compile(r"scatter_(nd_)?(add|sub|mul|div|max|min)")


@cache
def _tags_by_name(op: str, family: str) -> frozenset[str]:
    return frozenset(tag for tag, names in _TAGS.items() if names.fullmatch(op) or names.fullmatch(family))


def _tags_of(event: Event, facts: Mapping[str, Setting]) -> frozenset[str]:
    if event.kind not in (Kind.OP, Kind.LAYER, Kind.GRADIENT):
        return frozenset()
    tags = _tags_by_name(event.op, event.family)
    is_locked = str(event.arguments.get("flags")).startswith("[true")
    if _SCATTERS.fullmatch(event.op) and not is_locked and facts.get(Fact.THREADS) != 1:
        return tags | {Tag.RACING}
    return tags


def _seeding(via: str, fix: str, why: str = "") -> dict[str, list[str]]:
    """The words for one way in which a generator comes to have no seed. The hooks give `via`, and {} is its line."""
    return {Topic.GIVE_SEED.about(via): [fix], **({Topic.SEED_SOURCE.about(via): [why]} if why else {})}


_ADVICE = AdviceNote(
    module="DL4J",
    influences=[
        Influence(Fact.THREADS, "threads", None, "", f"Start Java with {_THREADS}={{}}.", variable=_THREADS),
        Influence("BLAS threads", "threads", [Tag.MATMUL], "", f"Start Java with {_THREADS}={{}}.", variable=_THREADS),
        *(influence(fact, "platform", SAME_MACHINE) for fact in ("ND4J", "back end", "BLAS", "cpu")),
        influence("helpers allowed", "kernel-choice", "Nd4j.getEnvironment().allowHelpers({});"),
        influence("cudnnAlgoMode", "kernel-choice", "Give the builder .cudnnAlgoMode({}).", device="cuda"),
    ],
    fixes={
        Topic.SEED_SOURCE: ["It took its seed from the clock at {}."],
        **_seeding(
            "builder",
            "Add .seed(1234) to the builder at {}.",
            "The configuration at {} has no seed, so it takes the clock's. That replaces any earlier seed.",
        ),
        **_seeding(
            "zero", "Use a seed other than 0 at {}.", "Its seed at {} is 0, which ND4J takes to mean the clock."
        ),
        **_seeding(
            "thread",
            "Draw at {} from a generator that is made once with Nd4j.getRandomFactory().getNewRandomInstance(1234), "
            "or call Nd4j.getRandom().setSeed(1234) first in that thread.",
            "Each thread has its own, which starts from the clock. Nothing seeded this one before {}.",
        ),
        **_seeding(
            "inner builder",
            "Pass a seed at {} if that takes one. If not, call Nd4j.getRandom().setSeed(1234) after it.",
            "At {}, DL4J makes a configuration with no seed, which takes the clock's and replaces any earlier seed.",
        ),
        **_seeding(
            "graph",
            "Draw with Nd4j.rand before {}, and give the values to the graph through a placeholder.",
            "SameDiff starts this op's generator from the clock, whatever ND4J's seed.",
        ),
        **_seeding("DataSet.shuffle", "Pass a seed at {}, as in shuffle(1234)."),
        **_seeding("MultiDataSet.shuffle", "Shuffle with a seeded java.util.Random at {}. This method takes no seed."),
        **_seeding("Nd4j.shuffle", "Pass a seeded java.util.Random to the shuffle at {}."),
        **_seeding("Collections.shuffle", "Pass a seeded java.util.Random to the shuffle at {}."),
        **_seeding("Math.random", "Draw from a seeded java.util.Random at {}. Math.random() takes no seed."),
        Topic.RACE: [f"Start Java with {_THREADS}=1, or add the rows of equal indices together before the op."],
        Topic.PUT_BACK.about("prevAct"): ["Call rnnClearPreviousState() before each new sequence."],
    },
    remedies={"atomic-reduction": [Recipe(name=f"{_THREADS}=1", module="", paste="", variable=(_THREADS, "1"))]},
)

FRAMEWORK = Framework(_ADVICE, _tags_of)
