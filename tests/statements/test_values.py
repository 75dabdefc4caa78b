"""The digest of a variable: what changes it, what does not, and that taking it changes nothing."""

import argparse
import datetime
import threading
import time
import uuid
from collections import deque

import numpy as np
import pandas as pd
import pyarrow
import pytest
from scipy import sparse, spatial

from bisect_repro.recording.statements.values import Digester

pytestmark = pytest.mark.quick


def digested(value):
    return Digester([], lambda kind: kind.__module__ == __name__, 1, time.time()).value(value, value)


class Record:
    __slots__ = ("size",)

    def __init__(self, size):
        self.size = size


def holding_itself(item):
    items = [item]
    items.append(items)
    return items


KINDS = {
    "number": lambda n: n,
    "huge number": lambda n: n * 10**5000,
    "text": lambda n: f"\udc80{n}",
    "nested": lambda n: {"a": [(1, {2: deque([n])})]},
    "set": lambda n: {frozenset({n}), "b"},
    "cycle": holding_itself,
    "slots": Record,
    "options": lambda n: argparse.Namespace(size=n),
    "array": lambda n: np.full((3, 2), n).T,
    "array of text": lambda n: np.array([str(n), None]),
    "fields": lambda n: np.array([(1, n)], np.dtype([("a", "i1"), ("b", "f8")], align=True)),
    "dates": lambda n: np.array([n], "datetime64[s]"),
    "frame": lambda n: pd.DataFrame({"a": ["x", None], "b": pd.Categorical([n, 9])}),
    "index": lambda n: pd.Series([1.0], index=[n]),
    "arrow": lambda n: pyarrow.table({"a": [str(n)]}),
    "sparse": lambda n: sparse.csr_array([[0, n]]),
    "native": lambda n: spatial.cKDTree([[0.0, n]]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_equal_values_have_one_digest_and_others_another(kind):
    one, again, two = (digested(KINDS[kind](number)).digest for number in (1, 1, 2))
    assert one == again != two


def test_the_order_of_a_set_does_not_count_and_that_of_a_dict_does():
    assert list({0, 8}) != list({8, 0})
    assert digested({0, 8}).digest == digested({8, 0}).digest
    one, other = digested({"a": 1, "b": 2}), digested({"b": 2, "a": 1})
    assert (one.digest == other.digest, one.unordered == other.unordered) == (False, True)


def test_a_librarys_object_is_read_without_its_times_and_ids():
    kind = type("Study", (), {"__module__": "numpy"})

    def study(best):
        made = kind()
        made.best, made.began, made.fit_time = best, datetime.datetime.now(), time.perf_counter()
        made.name, made.address = f"no-name-{uuid.uuid4()}", id(made)
        return made

    first, second = study(0.5), study(0.5)
    assert digested(first).digest == digested(second).digest != digested(study(0.6)).digest


def test_none_of_the_users_code_runs_and_no_iterator_moves():
    ran = []

    class Touchy(list):
        def __getattribute__(self, name):
            ran.append(name)

        __iter__ = __len__ = __repr__ = __reduce_ex__ = __eq__ = __hash__ = lambda *_: ran.append("method")

    rows, generator = iter(range(3)), (row for row in range(3))
    assert digested([Touchy([1]), rows, generator, threading.Lock()]).is_opaque
    assert (ran, next(rows), next(generator)) == ([], 0, 0)


@pytest.mark.parametrize(
    "large",
    [lambda: np.zeros(2**23), lambda: [[row] for row in range(10**5)], lambda: pd.DataFrame({"a": ["x"] * 10**6})],
)
def test_a_large_value_is_sampled_and_says_so(large):
    digester = Digester([], lambda kind: False, 1, time.time())
    assert digester.value(large(), None).is_cut
    assert digester.work < 50_000


def test_a_librarys_store_is_read_though_its_name_sounds_like_a_measurement():
    kind = type("Graph", (), {"__module__": "numpy"})

    def graph(node):
        made = kind()
        made.memory = {node: {"offers": 1}, "root": {"type": "product"}}
        return made

    assert digested(graph("north")).digest != digested(graph("south")).digest
