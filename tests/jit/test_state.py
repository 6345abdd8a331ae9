"""Whatever kind of object a step reads its numbers from, a change to it is noticed, or the step stays eager."""

import abc
import array
import collections
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import math
import random
import sys
import types
import weakref

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_dml
from keras_dml.jit import guards
from keras_dml.jit.state import bookkeeping
from tests.training import arrays, assert_equal

pytestmark = [pytest.mark.keras, pytest.mark.filterwarnings("ignore:.*(runs on the CPU|Sparse CSR|nested tensors)")]
X = np.random.default_rng(0).standard_normal((2, 3), "float32")
CALLS = 5  # Enough to run eagerly, to be followed again, to be recorded and to be replayed.


class Applying(layers.Layer):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        vars(self).update(attributes)  # Keras would copy a collection.

    def call(self, x):
        return self.function(self, x)


class Holding(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, x):
        return self.layer(x)


def outcome(make, jit_compile):
    """`make` gives a function or a layer, and a change. Returns the results and the replays, before it and after."""
    function, change = make()
    layer = function if isinstance(function, layers.Layer) else Applying(lambda _, x: function(x))
    model = Holding(layer)
    model.compile(jit_compile=jit_compile)
    with keras_dml.track() as report:
        before = [model.predict_on_batch(X) for _ in range(CALLS)]
        replays = model.predict_function.replays
        change()
        after = [model.predict_on_batch(X) for _ in range(CALLS)]
    reason = report.eager_steps.get(f"{model.name}.predict_step")
    return before, after, (replays, model.predict_function.replays - replays), reason


def check(make, jit_compile="auto"):
    """The change matters, and the results are the eager ones. Returns the replays, and why it is eager."""
    *expected, _, _ = outcome(make, False)
    *actual, replays, reason = outcome(make, jit_compile)
    assert not np.array_equal(*expected)
    assert_equal(actual, expected)
    return replays, reason


def setting(owner, name, value=3.0):
    return lambda: setattr(owner, name, value)


def weighed(numbers):
    """A number that depends on their order."""
    return sum(at * float(number) for at, number in enumerate(numbers, 1))


@dataclasses.dataclass(eq=False)
class Task:
    weight: float


# Data, which a layer's attribute may hold under either setting. Each gives the data, its reader and a change.


def slots():
    @dataclasses.dataclass(slots=True)
    class Settings:
        scale: float

    held = Settings(1.0)
    return held, lambda held: held.scale, setting(held, "scale")


def replaced_dictionary_of_attributes():
    held = Task(1.0)
    return held, lambda held: held.weight, setting(held, "__dict__", {"weight": 3.0})


def dictionary_of_attributes(**before):
    """Python 3.13 keeps its values inside the object, and tells the garbage collector nothing of them."""

    def case():
        owner = type("Own", (), {})()
        for name, value in before.items():
            setattr(owner, name, value)
        return vars(owner), lambda held: held.get("scale", 1.0), setting(owner, "scale")

    return case


def order_of_attributes():
    held = types.SimpleNamespace(a=1.0, b=2.0)
    return held, lambda held: weighed(vars(held).values()), lambda: setattr(held, "a", vars(held).pop("a"))


def with_attribute(make):
    def case():
        held = make()
        held.scale = 1.0
        return held, lambda held: held.scale, setting(held, "scale")

    return case


def subclass(base, *arguments):
    return lambda: type("Own", (base,), {})(*arguments)


def hidden_items():
    class Quiet(list):
        def __iter__(self):
            return iter(())

        def __len__(self):
            return 0

    held = Quiet([1.0])
    return held, lambda held: held[0], lambda: held.__setitem__(0, 3.0)


def member_of_an_enum():
    held = enum.Enum("Level", {"LOW": [1.0]}).LOW
    return held, lambda held: held.value[0], lambda: held.value.insert(0, 3.0)


def changing(make, read, change):
    def case():
        held = make()
        return held, read, lambda: change(held)

    return case


def replacing(old, new, read):
    return changing(lambda: [old], lambda held: read(held[0]), lambda held: held.__setitem__(0, new))


def renaming(old, new, read):
    return changing(lambda: {old: 1}, lambda held: read(*held), lambda held: held.update({new: held.pop(old)}))


def reordered_set():
    held = {0}
    held.add(8)  # Both want the first place of the table.
    return held, weighed, lambda: held.clear() or held.add(8) or held.add(0)


def reused_ids():
    held = np.array([float("1.5")], object)

    def change():
        held[0] = None
        held[0] = float("2.5")  # It would get the address of the first.

    return held, lambda held: held[0], change


def first(held):
    return float(held[0])


def assigning(value):
    return lambda held: held.__setitem__(0, value)


def cpu(*values, **options):
    return torch.tensor(values, device="cpu", **options)


def sparse(layout):
    def make():
        return torch.eye(2, device="cpu").to_sparse(layout=layout)

    return changing(make, lambda held: held.to_dense().sum().item(), lambda held: held.values().mul_(3))


DATA = {
    **{each.__name__: each for each in (slots, replaced_dictionary_of_attributes, order_of_attributes, hidden_items)},
    **{each.__name__: each for each in (member_of_an_enum, reordered_set, reused_ids)},
    "dictionary of attributes": dictionary_of_attributes(scale=2.0),
    "empty dictionary of attributes": dictionary_of_attributes(),
    "attribute of a list": with_attribute(subclass(list)),
    "attribute of a float": with_attribute(subclass(float)),
    "attribute of a frozenset": with_attribute(subclass(frozenset)),
    "attribute of a named tuple": with_attribute(subclass(collections.namedtuple("Pair", "a b"), 1, 2)),
    "attribute of an OrderedDict": with_attribute(collections.OrderedDict),
    "first attribute of an OrderedDict": changing(
        collections.OrderedDict, lambda held: getattr(held, "scale", 1.0), lambda held: setattr(held, "scale", 3.0)
    ),
    "replaced attributes of an OrderedDict": changing(
        collections.OrderedDict,
        lambda held: getattr(held, "scale", 1.0),
        lambda held: setattr(held, "__dict__", {"scale": 3.0}),
    ),
    "attribute of a tensor": with_attribute(lambda: ops.ones(2)),
    "attribute of an array": with_attribute(lambda: np.ones(2).view(type("Own", (np.ndarray,), {}))),
    "attribute of a partial": with_attribute(lambda: functools.partial(abs)),
    "state of a key": changing(
        lambda: {Task(1.0): 0}, lambda held: next(iter(held)).weight, lambda held: setting(*held, "weight")()
    ),
    "name of a key": renaming("a", "abc", len),
    "type of a key": renaming(1, True, lambda key: len(str(key))),
    "entry that is named as torch's": changing(
        lambda: {"_modules": 1.0, "_torch_params": 1.0},
        lambda held: weighed(held.values()),
        lambda held: held.update(_modules=2.0),
    ),
    "order of a dict": changing(
        lambda: {"a": 1, "b": 2}, lambda held: weighed(held.values()), lambda held: held.update(a=held.pop("a"))
    ),
    "order of an OrderedDict": changing(
        lambda: collections.OrderedDict(a=1, b=1), lambda held: weighed(map(ord, held)), lambda x: x.move_to_end("a")
    ),
    "rotation": changing(lambda: collections.deque([1, 2]), weighed, collections.deque.rotate),
    "bound of a deque": replacing(collections.deque([1], 2), collections.deque([1], 3), lambda held: held.maxlen),
    "factory": changing(
        lambda: collections.defaultdict(int),
        lambda held: len(str(held.default_factory())),
        lambda held: setattr(held, "default_factory", float),
    ),
    "item between lists": changing(
        lambda: ([1], []), lambda held: len(held[0]), lambda held: held[1].append(held[0].pop())
    ),
    "type of a collection": replacing([1], (1,), lambda held: len(str(held))),
    "type of a number": replacing(1, 1.0, lambda held: len(str(held))),
    "sign of a zero": replacing(0.0, -0.0, lambda held: math.copysign(1, held)),
    "nan": replacing(math.nan, 1.0, math.isnan),
    "long list of strings": changing(lambda: ["1"] * 2000, first, assigning("3")),
    "keyword of a partial": changing(
        lambda: functools.partial(round, 1.26, ndigits=1), lambda held: held(), lambda x: x.keywords.update(ndigits=2)
    ),
    "proxy": changing(
        lambda: (inner := {0: 1.0}, types.MappingProxyType(inner))[1],
        first,
        lambda held: gc.get_referents(held)[0].update({0: 3.0}),
    ),
    "UserDict": changing(lambda: collections.UserDict({0: 1.0}), first, assigning(3.0)),
    "bytearray": changing(lambda: bytearray([1]), first, assigning(3)),
    "array.array": changing(lambda: array.array("f", [1]), first, assigning(3)),
    "shape of an array": changing(lambda: np.ones((1, 2)), len, lambda held: held.resize((2, 1), refcheck=False)),
    "dtype of an array": changing(lambda: np.ones(1, "f4"), first, lambda held: setattr(held, "dtype", "i4")),
    "mask of an array": changing(
        lambda: np.ma.array([1.0, 2.0], mask=[0, 0]), lambda held: float(held.sum()), assigning(np.ma.masked)
    ),
    "shape of a CPU tensor": changing(lambda: cpu([1.0, 1.0]), len, torch.Tensor.t_),
    "shape of a tensor": changing(lambda: ops.ones((1, 2)), len, torch.Tensor.t_),
    "complex tensor": changing(
        lambda: cpu(1 + 1j).to(keras_dml.current_device()), lambda held: held.real, lambda held: held.data.mul_(3)
    ),
    "wide unsigned tensor": changing(
        lambda: cpu(1, dtype=torch.uint32).to(keras_dml.current_device()),
        lambda held: held.float(),
        lambda held: held.copy_(cpu(3, dtype=torch.uint32)),
    ),
    "sparse tensor": sparse(torch.sparse_coo),
    "compressed sparse tensor": sparse(torch.sparse_csr),
    "inner distribution": changing(
        lambda: torch.distributions.Independent(torch.distributions.Normal(ops.zeros(1), ops.ones(1), False), 1, False),
        lambda held: held.entropy(),
        lambda held: setattr(held.base_dist, "scale", ops.ones(1) * 3),
    ),
    "table of parameters": changing(
        lambda: torch.nn.PReLU(device=keras_dml.current_device()),
        lambda held: held.weight,
        lambda held: setattr(held, "_parameters", {"weight": torch.nn.Parameter(ops.ones(1))}),
    ),
}


def in_a_closure(name):
    held, read, change = DATA[name]()
    return lambda x: x * read(held), change


def in_an_attribute(name):
    held, read, change = DATA[name]()
    return Applying(lambda layer, x: x * read(layer.held), held=held), change


@pytest.mark.parametrize(("place", "jit_compile"), [(in_a_closure, "auto"), (in_an_attribute, True)])
@pytest.mark.parametrize("name", DATA)
def test_a_change_to_data(name, place, jit_compile):
    replays, reason = check(functools.partial(place, name), jit_compile)
    assert reason is None and all(replays)


# Code, classes and plain objects, which only "auto" guards.


def plain_slots():
    class Settings:
        __slots__ = ("__scale", "other")

    held = Settings()
    return lambda x: x * getattr(held, "_Settings__scale", 1.0), setting(held, "_Settings__scale")


def class_of_an_object():
    low, high = (type("Settings", (), {"scale": scale}) for scale in (1.0, 3.0))
    held = low()
    return lambda x: x * held.scale, setting(held, "__class__", high)


def bases():
    low, high = (type("Base", (), {"scale": scale}) for scale in (1.0, 3.0))
    held = type("Settings", (low,), {})()
    return lambda x: x * held.scale, setting(type(held), "__bases__", (high,))


def metaclass():
    meta = type("Meta", (type,), {"scale": 1.0})
    kind = meta("Settings", (), {})
    return lambda x: x * kind.scale, setting(meta, "scale")


def shadowed_member():
    held = type("Settings", (type("Base", (), {"scale": 1.0}),), {})()
    return lambda x: x * held.scale, setting(type(held), "scale")


def class_from_a_factory():
    held = abc.ABCMeta("Settings", (dataclasses.make_dataclass("Base", [], namespace={"scale": 1.0}),), {})()
    return lambda x: x * held.scale, setting(type(held).__base__, "scale")


def getattr_of_a_module():
    module, values = types.ModuleType("my_settings"), {"scale": 1.0}
    module.__getattr__ = lambda name: values[name]
    return lambda x: x * module.scale, lambda: values.update(scale=3.0)


def attribute_that_a_module_gains():
    held = [types.ModuleType("my_settings")]
    return lambda x: x * (3 if hasattr(held[0], "scale") else 1), setting(held[0], "scale")


def code():
    def scale():
        return 1.0

    return lambda x: x * scale(), setting(scale, "__code__", (lambda: 3.0).__code__)


def keyword_default(change):
    def case():
        def scaled(x, *, scale=1.0):
            return x * scale

        return scaled, lambda: change(scaled)

    return case


def closure_of_a_librarys_wrapper():
    axes = [0]
    mapped = torch.vmap(lambda rows: rows[0].cumsum(0), in_dims=(axes,))
    return lambda x: mapped([x[:, :2]]), lambda: axes.__setitem__(0, 1)


def cached_property():
    class Settings:
        @functools.cached_property
        def scale(self):
            return 1.0

    held = Settings()
    return lambda x: x * held.scale, setting(held, "scale")


def object_that_only_keras_reads():
    class Scale:
        def __array__(self, dtype=None, copy=None):
            return np.float32([self.value])

    layer = layers.Rescaling(1.0)
    layer.scale = held = Scale()
    held.value = 1.0
    return layer, setting(held, "value")


def object_that_only_torch_reads():
    plain = type("Plain", (), {})
    transform = plain()
    transform.domain = transform.codomain = plain()
    transform.domain.event_dim = 1
    return lambda x: x * torch.distributions.Transform.event_dim.fget(transform), setting(
        transform.domain, "event_dim", 2
    )


def field_in_a_format():
    plain = type("Plain", (), {})
    held = plain()
    held.my_part = plain()
    held.my_part.scale = 1.0
    text = "{0.my_part.scale}"
    return lambda x: x * float(text.format(held)), setting(held.my_part, "scale")


def cells_that_are_only_handed_on(name):
    """The instruction that hands a cell to an inner function differs by Python's version, and by its neighbours."""
    scale = 1.0
    shift = 0.0

    def change():
        nonlocal scale, shift
        scale += name == "scale"
        shift += name == "shift"

    return lambda x: sum(row * scale + shift for row in [x]), change


def cell_that_a_class_body_reads():
    scale = 1.0

    def function(x):
        class Settings:
            factor = scale

        return x * Settings.factor

    def change():
        nonlocal scale
        scale = 3.0

    return function, change


def name_that_a_function_returns():
    held = [types.ModuleType("my_settings")]

    def name():
        return "scale"

    return lambda x: x * (3 if hasattr(held[0], name()) else 1), setting(held[0], "scale")


CODE = {
    **{f"inner {name}": functools.partial(cells_that_are_only_handed_on, name) for name in ("scale", "shift")},
    **{each.__name__: each for each in (cell_that_a_class_body_reads, name_that_a_function_returns)},
    **{each.__name__: each for each in (object_that_only_torch_reads, field_in_a_format)},
    **{each.__name__: each for each in (plain_slots, class_of_an_object, bases, metaclass, shadowed_member, code)},
    **{each.__name__: each for each in (class_from_a_factory, getattr_of_a_module, attribute_that_a_module_gains)},
    **{each.__name__: each for each in (closure_of_a_librarys_wrapper, cached_property, object_that_only_keras_reads)},
    "keyword defaults replaced": keyword_default(lambda function: setattr(function, "__kwdefaults__", {"scale": 3.0})),
    "keyword defaults changed": keyword_default(lambda function: function.__kwdefaults__.update(scale=3.0)),
}


@pytest.mark.parametrize("name", CODE)
def test_a_change_to_code_or_a_class(name):
    replays, reason = check(CODE[name])
    assert reason is None and all(replays)


@pytest.mark.parametrize("jit_compile", ["auto", True])
def test_the_class_of_a_layer(jit_compile):
    class Tripling(Applying):
        def call(self, x):
            return x * 3

    def make():
        layer = Applying(lambda _, x: x * 1)
        return layer, lambda: object.__setattr__(layer, "__class__", Tripling)

    assert all(check(make, jit_compile)[0])


@pytest.mark.parametrize("jit_compile", ["auto", True])
@pytest.mark.parametrize(
    ("base", "name"),
    [
        *((layers.Layer, name) for name in ("history", "summary", "scale_initializer", "stop_training", "fit")),
        *((keras.Model, name) for name in ("history", "summary")),
        *((keras.losses.Loss, name) for name in ("_losses", "_parameters", "_modules", "_inbound_nodes", "_tracker")),
    ],
)
def test_a_name_that_keras_uses_elsewhere(base, name, jit_compile):
    def make():
        held = type("Own", (base,), {})()
        vars(held)[name] = [1.0]
        layer = Applying(lambda layer, x: x * vars(layer.held)[name][0], held=held)
        return layer, lambda: vars(held).update({name: [3.0]})

    assert all(check(make, jit_compile)[0])


def test_a_list_that_the_model_has_swapped_for_a_copy():
    """The model's guard then watches the copy, and the step still reads the first."""

    def make():
        scales = [1.0]
        layer = Applying(lambda _, x: x * scales[0], held=scales)

        def change():
            vars(layer)["held"] = [*scales]
            scales[0] = 3.0

        return layer, change

    assert all(check(make)[0])


def test_a_builtin_and_a_module_that_are_replaced(monkeypatch):
    def make():
        monkeypatch.setattr("builtins.my_scale", 1.0, raising=False)
        monkeypatch.setitem(sys.modules, "my_settings", low := types.ModuleType("my_settings"))
        low.shift = 0.0
        return function, changes.pop()

    def function(x):
        import my_settings

        return x * my_scale + my_settings.shift  # noqa: F821

    high = types.ModuleType("my_settings")
    high.shift = 1.0
    changes = [lambda: monkeypatch.setattr("builtins.my_scale", 3.0)] * 2
    changes += [lambda: monkeypatch.setitem(sys.modules, "my_settings", high)] * 2
    assert all(check(make)[0]) and all(check(make)[0])


# What cannot be described.


def seen_through_a_memoryview():
    data = bytearray([2])
    view = memoryview(data)
    return lambda x: x * view[0], lambda: data.__setitem__(0, 3)


def seen_through_a_weak_reference():
    held = [Task(2.0)]
    reference = weakref.ref(held[0])
    return lambda x: x * (reference() or Task(1.0)).weight, held.clear


def read_by_keras_alone():
    data = np.ones(3, "float32")
    layer = layers.Rescaling(1.0)
    layer.scale = memoryview(data)
    return layer, lambda: data.fill(3)


def iterator_in_a_librarys_wrapper():
    numbers = itertools.count()
    draw = torch.no_grad()(numbers.__next__)
    return lambda x: x * draw(), lambda: None


@pytest.mark.parametrize(
    "make",
    [seen_through_a_memoryview, seen_through_a_weak_reference, read_by_keras_alone, iterator_in_a_librarys_wrapper],
)
def test_what_cannot_be_described_keeps_the_step_eager(make):
    replays, reason = check(make)
    assert not any(replays) and "could not follow" in reason


@pytest.mark.parametrize("jit_compile", ["auto", True])
@pytest.mark.parametrize("name", ["unreadable", "large"])
def test_a_tensor_that_cannot_be_compared_keeps_the_step_eager_in_every_mode(name, jit_compile, monkeypatch):
    def unreadable():
        held = [torch.nested.nested_tensor([cpu(1.0)])]
        return Applying(lambda layer, x: x * layer.held[0][0].item(), held=held), lambda: held[0].mul_(3)

    monkeypatch.setattr(guards, "MAX_HOST_BYTES", 4 if name == "large" else guards.MAX_HOST_BYTES)
    make = functools.partial(in_an_attribute, "complex tensor") if name == "large" else unreadable
    replays, reason = check(make, jit_compile)
    assert not any(replays) and "could not follow" in reason


def test_torchs_recurrent_layers_are_replayed():
    def make():
        torch.manual_seed(0)
        net = torch.nn.RNN(3, 2, device=keras_dml.current_device())
        return lambda x: net(x)[0], setting(net, "mode", "RNN_RELU")

    assert all(check(make)[0])


def test_what_is_only_held_is_no_obstacle():
    def make():
        held = {"log": logging.getLogger(), "numbers": [itertools.count()]}
        layer = Applying(lambda layer, x: x * layer.factor, factor=1.0, held=held, module=sys)
        return layer, setting(layer, "factor")

    replays, reason = check(make)
    assert reason is None and all(replays)


def test_a_plain_object_that_no_code_names_may_change():
    bar = type("Bar", (), {})()
    model = Holding(Applying(lambda _, x: x * 2, progress_bar=bar))
    for step in range(CALLS):
        bar.step = step
        model.predict_on_batch(X)
    assert model.predict_function.replays == CALLS - 2


def test_a_snapshot_takes_any_depth_and_a_dead_proxy():
    held = innermost = [weakref.proxy(lambda: 0)]
    for _ in range(2 * sys.getrecursionlimit()):
        held = [held]
    snapshot = guards.Snapshot(held)
    assert snapshot.holds() and guards.Snapshot(held).fingerprint == snapshot.fingerprint
    innermost.append(1)
    assert not snapshot.holds() and guards.Snapshot(held).fingerprint != snapshot.fingerprint


def test_a_method_that_a_package_adds_to_torch_is_no_user_code(monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "my_helper", lambda self: self.my_helper(), raising=False)
    bookkeeping.names_in.cache_clear()
    assert guards.Snapshot(layers.Dense(1)).user_code is None
    monkeypatch.setattr(torch.nn.Module, "_call_impl", lambda self: None)
    assert guards.Snapshot(layers.Dense(1)).user_code == "<lambda>"


def test_keras_own_records_outdate_no_recording():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3), Applying(lambda _, x: x * 2)])
    model.compile("sgd", "mse", metrics=["mae"])
    for _ in range(2):
        before = getattr(model.train_function, "replays", 0)
        model.fit(X, X, epochs=4, validation_data=(X, X), verbose=0)
        model.predict(X, verbose=0)
    assert model.train_function.replays == before + 4


# Under `jit`, whose tensors and models are guarded.


def complex_parameter():
    held = torch.nn.Parameter(cpu(1 + 1j).to(keras_dml.current_device()))
    return lambda x: x * held.real, lambda: held.data.mul_(3)


def tensor_that_is_held_twice():
    low, high = ops.ones(1), ops.ones(1) * 3
    held = [low, high, low]
    return lambda x: x * held[2], lambda: held.__setitem__(2, high)


def tensor_after_a_large_array():
    large, held = np.ones(guards.MAX_HOST_BYTES, "uint8"), [[cpu(1.0)]]
    return lambda x: x * held[0][0].item() * large[0].item(), lambda: held[0][0].data.mul_(3)


def large_tensor():
    held = torch.ones(guards.MAX_HOST_BYTES, device="cpu")
    return lambda x: x * held[0].item(), lambda: held.mul_(3)


@pytest.mark.parametrize(
    "make", [complex_parameter, tensor_that_is_held_twice, tensor_after_a_large_array, large_tensor]
)
def test_a_change_under_jit(make):
    function, change = make()
    step = keras_dml.jit(function)
    results = []
    for _ in range(2):
        with keras_dml.track() as report, torch.no_grad():
            assert_equal([step(X) for _ in range(CALLS)], [expected := function(ops.array(X))] * CALLS)
        assert report.executors
        results += arrays(expected)
        change()
    assert not np.array_equal(*results)


# Random nests. Each kind of holder gives the holder, how to read what it holds, and how to put another in its place.


def by_key(make, key):
    def hold(value):
        holder = make(value)
        return holder, lambda holder: holder[key], functools.partial(holder.__setitem__, key)

    return hold


def by_name(make):
    def hold(value, name):
        holder = make(name)
        setattr(holder, name, value)
        return holder, lambda holder: getattr(holder, name), functools.partial(setattr, holder, name)

    return hold


def in_the_first_entry(value):
    def put(value):
        holder["new"] = value
        holder.move_to_end("new", last=False)

    holder = collections.OrderedDict(old=value, new=None)
    return holder, lambda holder: next(iter(holder.values())), put


def in_a_key(value):
    holder = {Task(value): 0}
    return holder, lambda holder: next(iter(holder)).weight, lambda value: setting(*holder, "weight", value)()


def in_a_class(value):
    def made(value):
        return type("Own", (), {"held": (value,)})

    holder = made(value)()
    return holder, lambda holder: holder.held[0], lambda value: setattr(holder, "__class__", made(value))


def in_a_base(value):
    def made(value):
        return (type("Base", (), {"held": (value,)}),)

    holder = type("Own", made(value), {})
    return holder, lambda holder: holder.held[0], lambda value: setattr(holder, "__bases__", made(value))


def in_a_default(value):
    def holder(*, held=value):
        return held

    return holder, lambda holder: holder(), lambda value: setattr(holder, "__kwdefaults__", {"held": value})


def in_a_cell(value):
    def put(new):
        nonlocal value
        value = new

    return torch.no_grad()(lambda: value), lambda holder: holder(), put


def in_a_partial(value):
    holder = functools.partial(dict, held=value)
    return holder, lambda holder: holder()["held"], lambda value: holder.keywords.update(held=value)


HOLDERS = [
    *(in_the_first_entry, in_a_key, in_a_class, in_a_base, in_a_default, in_a_cell, in_a_partial),
    by_key(lambda value: [None, value], 1),
    by_key(lambda value: collections.deque([value], 2), 0),
    by_key(lambda value: {"_buffers": value}, "_buffers"),
    by_key(lambda value: collections.defaultdict(list, {1.0: value}), 1.0),
    by_key(lambda value: collections.ChainMap({}, {"a": value}), "a"),
]
OWNERS = [
    by_name(lambda name: types.SimpleNamespace()),
    by_name(lambda name: type("Own", (), {"__slots__": (name,)})()),
    by_name(lambda name: enum.Enum("Own", "A").A),
    by_name(lambda name: ops.ones(1)),
    by_name(lambda name: lambda: None),
    *(by_name(lambda name, base=base: subclass(base)()) for base in (object, dict, tuple, keras.losses.Loss)),
]
NAMES = ("held", "history", "_losses", "_parameters", "kernel_initializer", "summary")
LEAVES = [
    lambda number: ([number], first, assigning),
    lambda number: (np.float32([number]), first, assigning),
    lambda number: (bytearray([number]), first, assigning),
    lambda number: (cpu(number), first, assigning),
    lambda number: (cpu(number + 0j).to(keras_dml.current_device()), lambda held: held.real, assigning),
    lambda number: (ops.array([float(number)]), lambda held: held, assigning),
]


def nest(plan, number):
    """The outermost object, a function that reads the number from it, and for each level one that changes it."""
    if len(plan) == 1:
        leaf, read, assign = plan[0](number)
        return leaf, read, [lambda number: assign(number)(leaf)]
    inner, read_inner, changes = nest(plan[1:], number)
    holder, read, put = plan[0](inner)
    return holder, lambda x: read_inner(read(x)), [lambda number: put(nest(plan[1:], number)[0]), *changes]


@pytest.mark.parametrize("seed", [*range(40), *(pytest.param(x, marks=pytest.mark.full) for x in range(40, 1000))])
def test_a_change_anywhere_in_a_random_nest(seed):
    choices = random.Random(seed)
    holders = [*HOLDERS, *(functools.partial(each, name=choices.choice(NAMES)) for each in OWNERS)]
    plan = [*choices.choices(holders, k=choices.randint(1, 4)), choices.choice(LEAVES)]
    level = choices.randrange(len(plan))
    is_in_layer = choices.random() < 0.5

    def make():
        held, read, changes = nest(plan, 1)
        layer = Applying(lambda layer, x: x * read(layer.held), held=held) if is_in_layer else None
        return layer or (lambda x: x * read(held)), lambda: changes[level](3)

    replays, reason = check(make)
    assert reason is None and all(replays)
