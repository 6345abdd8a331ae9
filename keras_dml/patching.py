"""The one way in which Keras, torch and the standard library are changed.

A module declares its patches when it is imported, each with its reason. They take effect when `apply` is given that
module's name or its package's, and `undo` takes them back. Importing this loads neither torch nor Keras.
"""

import dataclasses
import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, TypeVar

Function = Callable[..., Any]
Decorated = TypeVar("Decorated", bound=Function)


@dataclasses.dataclass(eq=False)
class Patch:
    """One attribute that is replaced, with the reason, and what it takes to put the original back."""

    owner: Any  # A module or a class, or the dotted name of one that exists only later.
    name: str
    make: Callable[[Any], Any]  # From the original, or None if there is none, to what takes its place.
    why: str
    group: str  # The module that declares it, unless it is applied on an occasion of its own.
    aliases: str  # A package whose modules may have imported the original, or "*". It is replaced there too.
    original: Any = None
    new: Any = None  # None unless it is applied.
    _own: tuple = ()  # What the owner's own dictionary held, if anything.

    @property
    def target(self) -> str:
        if inspect.isclass(self.owner):
            return f"{self.owner.__module__}.{self.owner.__qualname__}.{self.name}"
        return f"{getattr(self.owner, '__name__', self.owner)}.{self.name}"

    def apply(self) -> None:
        if isinstance(self.owner, str):
            self.owner = pkgutil.resolve_name(self.owner)
        self._own = (vars(self.owner)[self.name],) if self.name in vars(self.owner) else ()
        self.original = getattr(self.owner, self.name, None)
        self.new = self.make(self.original)
        is_static = isinstance(inspect.getattr_static(self.owner, self.name, None), staticmethod)
        setattr(self.owner, self.name, staticmethod(self.new) if is_static else self.new)
        self._rebind(self.original, self.new)
        PATCHES.append(PATCHES.pop(PATCHES.index(self)))  # They are undone in the reverse order.

    def undo(self) -> None:
        """Put the original back. What has since been put on top stays, and our wrapper passes its calls on."""
        present = vars(self.owner).get(self.name)
        if self.new is present or self.new is getattr(present, "__func__", None):
            (setattr if self._own else delattr)(self.owner, self.name, *self._own)
        self._rebind(self.new, self.original)
        self.new = None

    def _rebind(self, old: Any, new: Any) -> None:
        for name, module in list(sys.modules.items()) if self.aliases else ():
            if _is_in(name, self.aliases) and getattr(module, "__dict__", {}).get(self.name, new) is old:
                setattr(module, self.name, new)


PATCHES: list[Patch] = []


def derive(owner: Any, name: str, make: Callable[[Any], Any], why: str, group: str = "", aliases: str = "") -> Patch:
    """Declare that an attribute is to become `make(original)`. The other forms are built on this."""
    frame = sys._getframe(1)
    while frame.f_code.co_name != "<module>" and frame.f_back:
        frame = frame.f_back
    PATCHES.append(Patch(owner, name, make, why, group or frame.f_globals["__name__"], aliases))
    return PATCHES[-1]


def replace(owner: Any, name: str, new: Any, why: str, **options: str) -> Patch:
    return derive(owner, name, lambda _: new, why, **options)


def patch(owner: Any, *names: str, why: str, **options: str) -> Callable[[Decorated], Decorated]:
    """Declare that a function stands in for one or more of `owner`'s. It is given the original first."""

    def declare(function: Function, name: str) -> None:
        def make(original: Function) -> Function:
            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                return function(original, *args, **kwargs) if made.new is wrapper else original(*args, **kwargs)

            if inspect.ismodule(owner):  # So that it can be pickled, as a dataset's transform is for a worker.
                wrapper.__module__ = owner.__name__
                wrapper.__qualname__ = name
            return wrapper

        made = derive(owner, name, make, why, **options)

    def decorate(function: Decorated) -> Decorated:
        for name in names:
            declare(function, name)
        return function

    return decorate


def nothing(*args: Any, **kwargs: Any) -> None:
    """Do nothing, in place of a call that is only a hint to CUDA."""


def load(name: str) -> None:
    """Import a module, or all of a package's."""
    for found in pkgutil.walk_packages(getattr(importlib.import_module(name), "__path__", []), f"{name}."):
        importlib.import_module(found.name)


def declared(group: str = "") -> list[Patch]:
    return [each for each in PATCHES if not group or _is_in(each.group, group)]


def apply(group: str = "") -> None:
    for each in declared(group):
        if each.new is None:
            each.apply()


def install(package: str) -> None:
    """Import a package's modules, and apply their patches."""
    load(package)
    apply(package)


def undo(group: str = "") -> None:
    for each in reversed(declared(group)):
        if each.new is not None:
            each.undo()


def _is_in(name: str, package: str) -> bool:
    return package == "*" or f"{name}.".startswith(f"{package}.")
