"""Notes how a tensor was made from others that autograd keeps anyway, so that it need not be kept too."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from keras_dml import weak


class Recipe(NamedTuple):
    make: Callable[..., Tensor]
    ingredients: tuple[Tensor | None, ...]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.known: weak.KeyDictionary[Tensor, tuple[Recipe, list[int]]] = weak.KeyDictionary()


_thread = _Thread()


def _versions(x: Tensor, recipe: Recipe) -> list[int]:
    return [each._version for each in (x, *recipe.ingredients) if each is not None]


def note(x: Tensor, recipe: Recipe) -> None:
    _thread.known[x] = recipe, _versions(x, recipe)


def find(x: Tensor) -> Recipe | None:
    """x's recipe, if that still gives x."""
    found = _thread.known.get(x)
    return found[0] if found and found[1] == _versions(x, found[0]) else None


def forget() -> None:
    """For when a tensor may be written to without a change of its version, as through `data`."""
    _thread.known.clear()
