"""What libraries record on their own objects as they are used. No step depends on it, so the guards skip it.

A name counts only on the class that the library gives it to. On any other object it is the user's.
"""

import functools
import types
from collections.abc import Iterator

import torch

from keras_dml import torch_compat
from keras_dml.jit.state import structure
from keras_dml.jit.user_code import libraries
from keras_dml.tensors import wrappers

_RECORDS: dict[type, str] = {
    torch.nn.RNNBase: "_flat_weight_refs",  # Weak references to what `_flat_weights` holds.
    functools.cached_property: "lock",
    wrappers.Wrapper: "root fetch_root",  # `rebinding` tells when it gets another buffer.
}
# The same by name, for modules that are not imported here. No forward pass on an adapter reads them.
_NAMED_RECORDS = {
    f"{torch_compat.DYNAMO}.eval_frame.OptimizedModule": "dynamo_ctx get_compiler_config",
    "transformers.generation.utils.GenerationMixin": "_cache _previous_max_cache_length _compiled_call "
    "_last_compile_config",
}
_CLASS_CACHES = {"__slotnames__", "__annotations__", "_abc_impl"}  # Python's own, which it makes when first needed.


def is_watched(kind: type) -> bool:
    """Whether the members of a library's class are guarded: a layer's or an optimizer's are, and a tensor's are not."""
    is_torch = str(kind.__module__).startswith(("torch.", "transformers.")) and structure.is_python(kind)
    return (libraries.is_keras(kind) or is_torch) and not issubclass(kind, torch.Tensor)


def _codes(member: object) -> Iterator[types.CodeType]:
    """The libraries' own code in a member of a class."""
    if type(member) is property:
        for each in (member.fget, member.fset):
            yield from _codes(each)
    elif type(member) is types.FunctionType:
        if libraries.is_library(member.__globals__.get("__name__")):
            yield from _codes(member.__code__)
        yield from _codes(vars(member).get("__wrapped__"))
    elif type(member) is types.CodeType:
        yield member
        for each in member.co_consts:
            yield from _codes(each)


@functools.lru_cache(1024)
def names_in(kind: type) -> frozenset[str]:
    """The names that the libraries' code in a class uses."""
    return frozenset(name for member in vars(kind).values() for code in _codes(member) for name in code.co_names)


class Bookkeeping:
    """What a class's `bases`, those that are libraries', do with the attributes of its instances."""

    model_class: type = torch.nn.Module

    def __init__(self, bases: list[type]) -> None:
        self._records = {name for base in bases for name in _RECORDS.get(base, "").split()}
        for base in bases:
            self._records.update(_NAMED_RECORDS.get(f"{base.__module__}.{base.__name__}", "").split())
        self._named = frozenset().union(*map(names_in, bases))

    def is_used_by_models(self, name: str) -> bool:
        """Whether a method of the library's class of models, or of one of its bases, names this attribute."""
        return any(name in names_in(base) for base in self.model_class.__mro__)

    def owns(self, name: str) -> bool:
        """Whether a library's method names this attribute."""
        return name in self._named

    def may_read(self, name: str) -> bool:
        """Whether a library's method may use this attribute in a step."""
        return name in self._named

    def skipped(self, attributes: dict[str, object]) -> set[str]:
        """The names of an instance's attributes that are bookkeeping."""
        return self._records & attributes.keys()

    def skipped_members(self, kind: type) -> set[str]:
        """The names of the class's own members that are bookkeeping."""
        return _CLASS_CACHES & vars(kind).keys()

    def skipped_entries(self, mapping: dict[object, object]) -> set[str]:
        """The keys of a dictionary that are bookkeeping."""
        return set()
