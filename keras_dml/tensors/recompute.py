"""Notes how a tensor was made from others that autograd keeps anyway, so that it need not be kept too."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from keras_dml import torch_compat, weak


class Recompute(NamedTuple):
    make: Callable[..., Tensor]
    ingredients: tuple[Tensor | None, ...]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.known: weak.KeyDictionary[Tensor, tuple[Recompute, list[int]]] = weak.KeyDictionary()


_thread = _Thread()


def _versions(x: Tensor, recipe: Recompute) -> list[int]:
    return [torch_compat.version_of(each) for each in (x, *recipe.ingredients) if each is not None]


def note(x: Tensor, recipe: Recompute) -> None:
    _thread.known[x] = recipe, _versions(x, recipe)


def find(x: Tensor) -> Recompute | None:
    """x's recipe, if that still gives x."""
    found = _thread.known.get(x)
    return found[0] if found and found[1] == _versions(x, found[0]) else None


def forget() -> None:
    """For when a tensor may be written to without a change of its version, as through `data`."""
    _thread.known.clear()
