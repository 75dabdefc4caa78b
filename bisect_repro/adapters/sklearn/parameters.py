"""Puts the parameters of a call into words, with those of every estimator and splitter among them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from bisect_repro.adapters.sklearn import catalog, data
from bisect_repro.adapters.sklearn.contents import Contents, function_name
from bisect_repro.adapters.sklearn.kinds import Kinds, attributes_of, is_estimator
from bisect_repro.recording.objects.inert import built_in, elements, is_a
from bisect_repro.trace.events import Settings

_MAX_TEXT = 1000
_MAX_ITEMS = 64
_MAX_DEPTH = 8
_PLAIN = (bool, int, float, str, type(None))

_Text = Callable[[Any, str], str]  # puts a value into words, given its path


class Member(NamedTuple):
    """An estimator or a splitter among the parameters."""

    path: str  # as `set_params` spells it
    estimator: Any
    parameters: dict[str, Any]


class Parameters(NamedTuple):
    texts: Settings  # by their paths
    members: list[Member]


class ParameterReader:
    def __init__(self, kinds: Kinds, contents: Contents) -> None:
        self._kinds = kinds
        self._contents = contents

    def read(self, parameters: Mapping[str, Any]) -> Parameters:
        texts: dict[str, str] = {}
        members: list[Member] = []
        self._add_all("", parameters, texts, members)
        return Parameters(tuple(texts.items()), members)

    def _add_all(
        self, prefix: str, parameters: Mapping[str, Any], texts: dict[str, str], members: list[Member]
    ) -> None:
        for name, value in parameters.items():
            if name in catalog.IMPLEMENTATION_PARAMETERS:
                continue
            if type(value) in _PLAIN:
                texts[prefix + name] = self._shortened(repr(value))
                continue
            inner: list[tuple[str, Any]] = []
            texts[prefix + name] = self._shortened(self._text(value, name, inner, 0))
            if prefix.count("__") >= _MAX_DEPTH:
                continue
            for path, estimator in inner:
                own = self._kinds.parameters_of(estimator)
                members.append(Member(prefix + path, estimator, own))
                self._add_all(f"{prefix}{path}__", own, texts, members)

    def _text(self, value: Any, path: str, inner: list[tuple[str, Any]], depth: int) -> str:
        """An estimator goes by its class, and is added to `inner` so that its own parameters follow."""
        value = built_in(value.item() if is_a(value, (np.number, np.bool_)) else value)
        if type(value) in _PLAIN:
            return repr(value)
        if is_estimator(value) and self._is_scorer(value):
            return self._text(attributes_of(value), path, [], depth + 1)
        if is_estimator(value):
            inner.append((path, value))
            return type(value).__name__
        if name := function_name(value):
            return name
        if depth < _MAX_DEPTH and (parts := self._texts_of_parts(value, path, inner, depth + 1)) is not None:
            return parts
        if is_a(value, (np.random.RandomState, np.random.Generator)):  # its state shows where it is drawn from
            return type(value).__name__
        if self._kinds.of(value).package == "sklearn" and not data.is_data(value):  # a kernel or a column selector
            return f"{type(value).__name__}{self._text(attributes_of(value), path, [], depth + 1)}"
        return f"{type(value).__name__} #{self._contents.digest(value):016x}"

    def _is_scorer(self, value: Any) -> bool:
        return type(value).__name__.endswith("Scorer") and self._kinds.of(value).package == "sklearn"

    def _texts_of_parts(self, value: Any, path: str, inner: list[tuple[str, Any]], depth: int) -> str | None:
        """The text of a short list, a small dict or one of SciPy's distributions. None for any other value."""
        text = partial(self._text, inner=inner, depth=depth)
        if type(value) is np.ndarray and value.ndim == 1 and value.size <= _MAX_ITEMS:
            value = value.tolist()
        if is_a(value, (list, tuple)) and len(items := elements(value)) <= _MAX_ITEMS:
            return _text_of_list(items, path, text)
        if is_a(value, dict) and dict.__len__(value) <= _MAX_ITEMS:
            return _text_of_dict(value, path, text)
        if type(value).__module__.startswith("scipy.stats") and "dist" in (stored := attributes_of(value)):
            name = attributes_of(stored["dist"]).get("name")
            arguments = text([stored["args"], stored["kwds"]], path)
            return f"{name}{arguments}"
        return None

    def _shortened(self, text: str) -> str:
        if len(text) <= _MAX_TEXT:
            return text
        return f"{text[:_MAX_TEXT]}... #{self._contents.digest(text):016x}"


def _text_of_list(items: Sequence[Any], path: str, text: _Text) -> str:
    is_named_step = len(items) >= 2 and type(items[0]) is str and is_estimator(items[1])
    if is_named_step:
        return "(" + ", ".join(text(item, items[0]) for item in items) + ")"
    return "[" + ", ".join(text(item, f"{path}__{place}") for place, item in enumerate(items)) + "]"


def _text_of_dict(mapping: dict[Any, Any], path: str, text: _Text) -> str:
    """Its entries, sorted by key so that the order in which they were added makes no difference."""
    entries = [(text(key, path), item) for key, item in dict.items(mapping)]
    pairs = []
    for key, item in sorted(entries, key=itemgetter(0)):
        name = key.strip("'")
        pairs.append(f"{key}: " + text(item, f"{path}__{name}"))
    return "{" + ", ".join(pairs) + "}"
