"""Notices when anything in Python that a model's step depends on has changed, and whether that includes user code.

A recording has the model built in: rates, flags, lists, hooks, methods, which tensor is which variable. A snapshot
walks all that by structure. What it cannot see into counts as user code, or is an obstacle to recording.
"""

import collections
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor

from keras_dml.jit import framework
from keras_dml.jit.state import arrays, bookkeeping, structure
from keras_dml.jit.state.baseline import TENSOR_STATE, Baseline
from keras_dml.jit.state.kinds import ClassTraits
from keras_dml.jit.state.structure import Items
from keras_dml.jit.state.walk import ObjectWalk
from keras_dml.jit.user_code import libraries
from keras_dml.runtime import native
from keras_dml.tensors import dtypes, rebinding, wrappers

MAX_HOST_BYTES = 4 << 20
_LONG = 1024  # A longer collection counts as an array on the host, of 8 bytes an item.
_MAX_VERSIONS = 16


class Snapshot(ObjectWalk):
    """One walk over everything that a model's steps can reach.

    Two snapshots of one state have equal fingerprints. `holds` is quicker and stricter: it fails for an equal copy too.
    An object that it cannot see into matters only if it is used: a logger that a layer merely holds is no obstacle.
    """

    def __init__(self, root: object, guard: "Guard | None" = None, baseline: Baseline | None = None) -> None:
        super().__init__(baseline or Baseline())
        self._guard = guard and weakref.ref(guard)
        self.user_code: str | None = None  # The name of the first thing that is not known to be Keras's own.
        self.obstacle: str | None = None  # Why no recording could be guarded.
        self.off_device = False
        self.host_bytes = 0
        self.tensors: dict[int, Tensor] = {}
        self.layers: list[framework.Layer] = []
        self.torch_optimizers: list[object] = []
        self._fitting: dict[int, bool] = {}  # For each array, whether its contents are watched.
        self._watched_bytes = 0
        self._start(root)
        self._finish()
        if self.host_bytes > MAX_HOST_BYTES and any(isinstance(x, wrappers.HostTensor) for x in self.tensors.values()):
            self._block("large tensors of a dtype that the adapter lacks")
        self.rebinding = rebinding.Watch(self.tensors.values())
        self.fingerprint: Hashable = tuple(self._records)

    @property
    def guard(self) -> "Guard | None":
        """The guard that took this snapshot, if any."""
        return self._guard() if self._guard else None

    def holds(self, same: Callable[[Any, Any], bool] | None = None) -> bool:
        return self.rebinding.holds and self._baseline.holds(same)

    # What a walk over the user's code does otherwise.

    def _start(self, root: object) -> None:
        self._items(enumerate((*libraries.GLOBAL_HOOKS, root)))

    def _is_named(self, name: str) -> bool:
        """Whether the user's code names this attribute."""
        return False

    def _may_read(self, kind: ClassTraits, name: str) -> bool:
        """Whether a step may read this attribute of the object that is being visited."""
        return self._is_used and kind.bookkeeping.may_read(name)

    def _attribute(self, name: str, value: object, is_used: bool) -> Hashable:
        return self._follow(name, value, is_used)

    def _enters(self, kind: ClassTraits) -> bool:
        """Whether to walk into a class's instances. Under `jit_compile=True`, only into data and the model's parts."""
        return kind.is_part or (kind.is_known and not kind.is_users_own)

    def _unknown(self, value: object) -> None:
        """Note an object that a step may use, and of which the walk cannot tell all that it holds or does."""
        self._found(value)

    def _users_function(self, function: types.FunctionType) -> None:
        self._found(function)

    def _module(self, module: types.ModuleType) -> None:
        if self._is_used and not str(vars(module).get("__name__")).startswith("keras."):
            self._unknown(module)

    # Objects.

    def _found(self, code: Any) -> None:
        is_named = issubclass(type(code), (type, types.FunctionType, types.BuiltinFunctionType))
        self.user_code = self.user_code or (code if is_named else type(code)).__name__

    def _block(self, what: str) -> None:
        self.obstacle = self.obstacle or f"it uses {what}, which a replay could not follow"

    def _attributes(self, kind: ClassTraits, items: Items) -> None:
        def token(name: str, x: object) -> Hashable:
            return self._attribute(name, x, (self._is_used and callable(x)) or self._may_read(kind, name))

        self._note(*[(name, structure.plain(x) or token(name, x)) for name, x in items])

    def _namespace(self, namespace: dict[str, Any], skipped: Collection[str]) -> Items:
        """Watch a namespace, and give its attributes. A replay restores a layer's `_losses`, whoever reads them."""
        skipped = {name for name in skipped if name == "_losses" or not self._is_named(name)}
        self._baseline.add_dict(namespace, skipped)
        return [item for item in list(dict.items(namespace)) if item[0] not in skipped]

    def _visit(self, value: Any) -> None:
        kind = self._kind(type(value))
        if kind.is_constant or issubclass(type(value), ObjectWalk):  # Each walk would hold all of the one before.
            return
        if issubclass(type(value), type):
            self._class(value)
        elif issubclass(type(value), types.ModuleType):
            self._module(value)
        elif type(value) is types.FunctionType:
            self._function(value)
        elif libraries.is_native_function(value):
            self._native_function(value)
        elif self._enters(kind):
            if self._is_used and not kind.is_known:
                self._unknown(value)
            self._object(value, kind)
        elif self._is_used:
            self._unknown(value)

    def _object(self, value: object, kind: ClassTraits) -> None:
        if self._is_first:
            self._register(value, kind)
        self._note(("__class__", self._follow("__class__", type(value), self._is_used and not kind.is_library)))
        self._items(self._watch(value, kind), self._is_used or kind.is_tensor)
        attributes = list(kind.structure.slots(value))
        if kind.structure.has_dict and (namespace := structure.namespace(value)) is not value:
            attributes += self._namespace(namespace, kind.bookkeeping.skipped(namespace))
        if attributes:
            self._attributes(kind, attributes)

    def _watch(self, value: Any, kind: ClassTraits) -> Items:
        """Have all but its attributes compared before each replay, and give the items that are to be followed."""
        if kind.is_tensor:
            self._tensor(value)
        elif kind.is_collection and not self._fits_collection(value, kind):
            return ()
        elif kind.is_dict:
            skipped = kind.bookkeeping.skipped_entries(value)
            self._baseline.add_dict(value, skipped)
            return [item for item in kind.structure.items(value) if item[0] not in skipped]
        else:
            self._baseline.add(value)
        if not kind.is_array:
            return kind.structure.items(value)
        items = list(kind.structure.items(value)) if self._array(value) else []
        self._seen[id(items)] = items  # An array of objects is compared by their ids.
        return items

    def _register(self, value: Any, kind: ClassTraits) -> None:
        if not kind.is_part:
            return
        if not libraries.is_keras(type(value)) and kind.structure.base is object:
            self._found(value)
        if issubclass(type(value), framework.current.variables) and isinstance(tensor := value._value, Tensor):
            self.off_device |= not native.is_dml(tensor) or tensor.dtype not in dtypes.HELD
        if issubclass(type(value), framework.current.layers):
            self.layers.append(value)
        if issubclass(type(value), framework.TORCH_OPTIMIZERS):
            self.torch_optimizers.append(value)

    # Data.

    def _fits(self, value: object, size: int) -> bool:
        """Whether there is room to compare its contents before each replay."""
        if id(value) not in self._fitting:
            self.host_bytes += size
            self._fitting[id(value)] = self._watched_bytes + size <= MAX_HOST_BYTES
            self._watched_bytes += size * self._fitting[id(value)]
        return self._fitting[id(value)]

    def _measure(self, measure: Callable[[Any], Hashable], value: object) -> None:
        self._baseline.add_measure(functools.partial(measure, value))
        self._note(("", hash(measure(value))))

    def _fits_collection(self, value: object, kind: ClassTraits) -> bool:
        length = kind.structure.base.__len__
        if length(value) <= _LONG or self._fits(value, 8 * length(value)):
            return True
        self._measure(length, value)
        return False

    def _array(self, x: object) -> bool:
        """Watch data on the host. Gives whether all of it is watched."""
        if (size := arrays.size(x)) is None:
            self._block("an array or a tensor whose contents cannot be compared")
            return False
        fits = self._fits(x, size)
        self._measure(arrays.contents if fits else arrays.outline, x)
        return fits

    def _tensor(self, x: Tensor) -> None:
        """Watch a tensor. One of a dtype that the adapter lacks has its data in an attribute, as a CPU tensor."""
        self.tensors[id(x)] = x
        self._baseline.add_tensor(x)
        self._note(("", TENSOR_STATE(x)))
        if arrays.is_on_host(x):
            self._array(x)

    # Code.

    def _class(self, kind: type) -> None:
        is_library = libraries.is_library_class(kind)
        if self._is_used and not (libraries.is_harmless_class(kind) if is_library else structure.is_python(kind)):
            self._unknown(kind)
        if not is_library:
            self._found(kind)
        elif not bookkeeping.is_watched(kind):
            return
        self._baseline.add(kind)
        self._items([("__class__", type(kind)), *enumerate(kind.__bases__)])
        traits = self._kind(kind)
        members = self._namespace(structure.namespace(kind), traits.bookkeeping.skipped_members(kind))
        self._note(*[(name, structure.plain(x) or self._member(traits, name, x)) for name, x in members])

    def _member(self, kind: ClassTraits, name: str, value: object) -> Hashable:
        if not kind.is_state(name, value, self._is_named(name)):
            return id(value)
        is_implicit = self._is_used and name.startswith("__")
        return self._attribute(name, value, is_implicit or self._may_read(kind, name))

    def _function(self, function: types.FunctionType) -> None:
        module = str(function.__globals__.get("__name__"))
        vars(function)  # Python makes it when it is first asked for, which would pass for a change.
        self._baseline.add(function)
        self._note(("__code__", id(function.__code__)))
        if (compiled := libraries.compiled_from(function)) is not None:
            return self._items([("__wrapped__", compiled)])
        if not libraries.is_library(module):
            return self._users_function(function)
        if self._is_used and not libraries.is_harmless_function(function):
            self._unknown(function)
        if function.__closure__:  # It may wrap anything.
            is_used = self._is_used and not module.startswith(libraries.PRIVATE_CLOSURES)
            self._items(enumerate(function.__closure__), is_used)

    def _native_function(self, function: object) -> None:
        if self._is_used and not libraries.is_harmless_function(function):
            self._unknown(function)
        owner = None if libraries.is_inert(function) else getattr(function, "__self__", None)
        if owner is not None and not issubclass(type(owner), types.ModuleType):  # A list's `append` has effects.
            self._found(function)
            self._items([("__self__", owner)])


@dataclasses.dataclass(eq=False)
class ModelVersion:
    """Stands for one state of the model, and is the same object whenever the model is in that state."""

    recurs: bool = False  # Whether the model has left this state and come back, as a GAN's halves do.
    refusals: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)  # See `refusal_key`.


class Guard:
    """Tells which version a model is in. It walks the model again only when its last snapshot no longer holds."""

    def __init__(self, root: object) -> None:
        self.root = root
        self._versions: dict[Hashable, ModelVersion] = {}
        self._now: tuple[Snapshot, ModelVersion] | None = None

    def is_unchanged_on(self, device: str) -> bool:
        """Whether the model is as it was last seen, flags such as `training` apart, and all on this device."""
        if self._now is None or not self._now[0].holds(lambda new, old: type(new) is bool):
            return False
        return {x.device for x in self._now[0].tensors.values()} == {torch.device(device)}

    @property
    def last_snapshot(self) -> Snapshot:
        return (self._now or self.look())[0]

    @property
    def last_version(self) -> ModelVersion:
        return (self._now or self.look())[1]

    def look(self) -> tuple[Snapshot, ModelVersion]:
        before = now = self._now
        if now is None or not now[0].holds():
            if before and not before[0].rebinding.holds:  # The same objects have other buffers.
                self._versions.clear()
            snapshot = Snapshot(self.root, self)
            versions = self._versions
            if version := versions.get(snapshot.fingerprint):
                version.recurs |= before is not None and version is not before[1]
            now = self._now = snapshot, version or versions.setdefault(snapshot.fingerprint, ModelVersion())
            if len(versions) > _MAX_VERSIONS:
                versions.pop(next(iter(versions)), None)
        return now
