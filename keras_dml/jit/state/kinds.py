"""All that a snapshot needs to know about a class in order to walk its instances."""

import abc
import enum
import types
import typing

import torch

from keras_dml.jit import framework
from keras_dml.jit.state import arrays, structure
from keras_dml.jit.user_code import libraries

_STATELESS = (object, abc.ABC, typing.Generic, typing.Protocol)


def _is_users_code(member: object) -> bool:
    if not libraries.is_library_class(type(member)):
        return True
    code = libraries.foreign_code(member)
    return code is not None and not libraries.is_library(code.__globals__.get("__name__"))


class ClassTraits:
    """What a snapshot knows of a class. Each works it out anew, as a class may be given other bases."""

    def __init__(self, kind: type) -> None:
        library_bases = [x for x in kind.__mro__ if libraries.is_library_class(x)]
        self._kind = kind
        self.is_library = kind in library_bases
        self.structure = structure.Structure(kind)
        self.bookkeeping = framework.current.bookkeeping(library_bases)
        self.is_constant = (
            kind is object
            or issubclass(kind, (*structure.CONSTANTS, *framework.current.constants))
            or (issubclass(kind, enum.Enum) and self.is_library)
        )
        # Whether all of an instance's state can be watched, and all that its methods do is seen or harmless.
        is_harmless = all(libraries.is_harmless(x.__module__) for x in library_bases) or self.structure.base is tuple
        self.is_known = is_harmless and not self.structure.is_opaque
        # Whatever can be called is taken for a part of the model, as a layer, a loss or a constraint is.
        self.is_part = issubclass(kind, framework.current.parts) or any("__call__" in vars(x) for x in kind.__mro__)
        # A plain class of the user's, which no library knows how to read.
        self.is_users_own = all(x in _STATELESS for x in library_bases) and not hasattr(kind, "__dataclass_fields__")
        self.is_collection = issubclass(kind, structure.COLLECTIONS)
        self.is_dict = issubclass(kind, dict)
        self.is_array = issubclass(kind, arrays.BUFFERS)
        self.is_tensor = issubclass(kind, torch.Tensor)
        # Whether an equal copy of an instance may take its place.
        self.is_replaceable = self.is_collection or kind in (types.MethodType, slice)

    def is_state(self, name: str, member: object, is_named: bool) -> bool:
        """Whether a member of the class itself is to be looked into. `is_named` is whether the user's code names it.

        Only identity counts of a library's own members, and of Python's notes, such as a dataclass's fields.
        """
        is_special = name.startswith("__")
        if not (callable(member) or hasattr(type(member), "__get__")):
            return is_named or not (self.is_library or is_special)
        if self._kind is torch.nn.Module and not (is_special or is_named or self.bookkeeping.is_used_by_models(name)):
            return False  # Other packages add methods to it for their own use.
        return not self.is_library or _is_users_code(member)
