"""The user's objects may do anything when they are tested, measured, compared, hashed, printed or searched.

Each program here runs plain and recorded. The recording must call none of their methods that the plain run does not.
"""

import dataclasses
import gc
import random
import weakref
from collections import Counter, UserDict

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from sklearn.dummy import DummyRegressor
from support import batch, fit, mlp, only_finding, update
from torch import nn
from torch.utils.data import DataLoader

import bisect_repro
from bisect_repro.recording.objects.named import leaves
from bisect_repro.trace.reader import Reader

calls = Counter()
SPECIAL = "__bool__ __len__ __eq__ __ne__ __lt__ __hash__ __repr__ __str__ __format__ __iter__ __float__ __getitem__"


def hostile(base, methods=SPECIAL, properties=""):
    """A subclass that counts each use of the given methods and properties, and otherwise behaves like its base."""

    def counting(name):
        def method(self, *args, **kwargs):
            calls[base.__name__, name] += 1
            if not hasattr(base, name):
                raise TypeError(f"{name} is not supported")
            inherited = getattr(super(kind, self), name)
            return inherited if name in properties.split() else inherited(*args, **kwargs)

        return method

    members = {name: counting(name) for name in methods.split()}
    members |= {name: property(counting(name)) for name in properties.split()}
    kind = type(f"Hostile{base.__name__}", (base,), members)
    return kind


class Lazy:
    """A proxy that would load its target at any look, even at `isinstance`."""

    def __getattribute__(self, name):
        calls["Lazy", name] += 1
        raise RuntimeError("not loaded yet")


class Unhashable(type):
    """A metaclass that defines equality, and so its classes cannot be in a set or a cache."""

    def __eq__(cls, other):
        return cls is other


@dataclasses.dataclass
class Output:
    scores: torch.Tensor
    details: object = None

    def __getattribute__(self, name):
        calls["Output", name] += 1
        return object.__getattribute__(self, name)


def oddities():
    """Values of every kind that the recorder looks into."""
    tensor = torch.ones(2)
    return {
        "lazy": Lazy(),
        "dead": weakref.proxy(Output(tensor)),
        "object": hostile(object)(),
        "class": Unhashable("OfAnUnhashableClass", (), {})(),
        "list": hostile(list)([tensor]),
        "tuple": hostile(tuple)([tensor]),
        "dict": hostile(dict, f"{SPECIAL} items keys values get")(a=tensor),
        "mapping": hostile(UserDict, f"{SPECIAL} __getattribute__")(a=tensor),
        "keys": {hostile(str)("a"): tensor, hostile(int)(1): tensor, hostile(object)(): tensor},
        "dataclass": Output(tensor, Lazy()),
        "int": hostile(int)(3),
        "huge": 10**400,
        "float": hostile(float)(0.5),
        "str": hostile(str)("text"),
    }


class Net(hostile(nn.Module)):
    def __init__(self):
        super().__init__()
        self.body = hostile(nn.Linear)(8, 2)

    def forward(self, inputs, **_):
        return self.body(inputs)


def modules():
    torch.manual_seed(0)
    teacher = Net().eval()
    return fit(build=Net, prepare=lambda _, inputs: inputs * teacher(inputs).detach().mean())


def attributes():
    def build():
        model = mlp()
        vars(model).update(oddities())
        return model

    return fit(build=build)


def arguments_and_results():
    class Passing(Net):
        def forward(self, inputs, **others):
            return self.body(inputs), others, Lazy()

    class Outer(Net):
        def forward(self, inputs):
            return self.inner(inputs, **oddities())[0]

    def build():
        model = Outer()
        model.inner = Passing()
        return model

    return fit(build=build)


def optimizers():
    def optimize(parameters):
        group = {"params": list(parameters), hostile(object)(): 1, **oddities()}
        optimizer = hostile(torch.optim.SGD)([group], lr=0.1)
        optimizer.state[group["params"][0]].update(oddities())
        return optimizer

    return fit(optimize=optimize)


def closures():
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    class Closure(hostile(object)):
        def __call__(self):
            model(batch(0)[0]).sum().backward()

    for _ in range(4):
        optimizer.step(closure=Closure())
    return model


def loaders():
    class Callback(hostile(object)):
        def __call__(self, rows):
            return {"rows": torch.stack(rows), **oddities()}

    class Batches(hostile(object, "__bool__ __eq__ __repr__ __getattr__")):
        def __iter__(self):
            return iter([[0, 1], [2, 3]])

    class OwnIterator(DataLoader):
        def _get_iterator(self):
            return iter([1, 2])  # which takes no weak reference

    torch.manual_seed(0)
    model, rows = mlp(), list(batch(0)[0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    kind = hostile(DataLoader, "__bool__ __len__ __eq__ __hash__ __repr__")
    loader = kind(rows, batch_sampler=Batches(), collate_fn=Callback(), worker_init_fn=Callback())
    for _ in OwnIterator(rows, num_workers=np.int64(0)):
        for given in loader:
            update(model, optimizer, given["rows"], torch.tensor([0, 1]))
    return model


def tensor_subclasses():
    """Packed weights give a shape and a dtype that are not those of their memory."""
    methods = "__bool__ __len__ __eq__ __repr__ __iter__ stride data_ptr untyped_storage detach is_conj numel size"
    kind = hostile(torch.Tensor, methods, "shape dtype device is_cpu is_cuda is_meta layout")

    def build():
        model = mlp()
        model.register_buffer("packed", torch.ones(3, 4).t().as_subclass(kind))
        return model

    model = fit(build=build, prepare=lambda _, inputs: inputs.as_subclass(kind))
    del model.packed
    return model


def generators():
    class Named(random.Random):
        def __init__(self, seed):
            super().__init__(seed)
            self.name = "noise"

        def __hash__(self):
            return hash(self.name)  # which it does not have yet as it is seeded

    sources = hostile(random.Random, f"{SPECIAL} getstate")(0), Named(1), hostile(np.random.RandomState)(2)
    explicit = hostile(torch.Generator, f"{SPECIAL} get_state initial_seed", "device")()
    explicit.manual_seed(3)

    def prepare(_, inputs):
        return inputs * sum(source.uniform(0, 1) for source in sources) * torch.rand(1, generator=explicit)

    return fit(prepare=prepare)


def compiled_function():
    torch.compiler.reset()
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    # The function names `tanh` only as a method, but a global has that name too.
    function = eval("lambda inputs: model(inputs).tanh()", {"model": model, "tanh": Lazy()})
    predict = torch.compile(function, backend="eager")
    for step in range(4):
        update(predict, optimizer, *batch(step))
    return model


def a_class_that_cannot_be_hashed():
    class Comparing(type):
        def __eq__(cls, other):
            return cls is other

    bystander = Comparing("Bystander", (), {})()
    bystander.itself = bystander
    return fit()


def outcome(work):
    gc.collect()
    calls.clear()
    model = work()
    called = dict(calls)
    return called, [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("level", ["ops", "layers", "steps"])
@pytest.mark.parametrize(
    "work",
    [
        modules,
        attributes,
        arguments_and_results,
        optimizers,
        closures,
        loaders,
        tensor_subclasses,
        generators,
        compiled_function,
        a_class_that_cannot_be_hashed,
    ],
)
def test_pytorch(work, level):
    plain = outcome(work)
    for path in ("a.h5", "b.h5"):
        with bisect_repro.capture(path, level=level):
            recorded = outcome(work)
        with Reader(path) as run:
            assert (run.ending["reason"], run.last_step) == ("", 4)
        assert recorded == plain
    report = bisect_repro.compare("a.h5", "b.h5")
    assert report.verdict == "identical", str(report)


@pytest.mark.parametrize("kind", ["list", "tuple", "dict", "mapping", "dataclass"])
def test_the_tensors_inside_are_still_seen(kind):
    with bisect_repro.capture("a.h5", level="steps"):
        Net()(torch.ones(8), extra=oddities()[kind])
    with Reader("a.h5") as run:
        names = {slot.name for site in run.sites for slot in site.slots}
    assert {"extra.0", "extra.a", "extra.scores"} & names


def test_the_containers_that_tensorflow_wraps_are_still_read():
    module = tf.Module()
    module.held = {"list": [1.0], "tuple": (2.0,)}
    found = leaves(module.held, "held", lambda value: type(value) is float)
    assert list(found) == [("held.list.0", 1.0), ("held.tuple.0", 2.0)]


def test_a_number_of_the_users_own_class_is_still_a_hyperparameter(contrast):
    def train(faulty):
        fit(optimize=lambda parameters: torch.optim.SGD(parameters, lr=hostile(float)(0.2 if faulty else 0.1)))

    only_finding(contrast(train), "config", step=0)


def jax_static_arguments():
    scale = jax.jit(lambda rows, *settings: rows * len(settings), static_argnums=(1, 2, 3, 4))
    unprintable = "__bool__ __len__ __str__ __format__ __iter__ __getitem__"
    settings = [hostile(kind, unprintable)(*given) for kind, given in ((str, "a"), (int, [1]), (tuple, ["ab"]))]
    return scale(np.ones(3), *settings, hostile(object, unprintable)()).tolist()


def keras_layers():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), hostile(keras.layers.Dense, "__eq__ __hash__ __iter__ __repr__")(2)])
    vars(model.layers[0]).update(oddities())
    return keras.ops.convert_to_numpy(model(np.ones((1, 3), "float32"))).tolist()


def a_list_given_to_an_estimator():
    return DummyRegressor().fit([oddities()["class"]], [1.0]).predict([0]).tolist()


@pytest.mark.parametrize("work", [jax_static_arguments, keras_layers, a_list_given_to_an_estimator])
def test_other_frameworks(work):
    calls.clear()
    plain = work(), set(calls)
    calls.clear()
    with bisect_repro.capture("a.h5"):
        recorded = work(), set(calls)
    with Reader("a.h5") as run:
        assert (run.ending["reason"], run.count > 0) == ("", True)
    assert recorded == plain
