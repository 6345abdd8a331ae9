"""Notes how a tensor was made from others that autograd keeps anyway, so that it need not be kept too."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from keras_dml import torch_compat, weak


class Recompute(NamedTuple):
    """How to make a tensor again: `make(*ingredients)`."""

    make: Callable[..., Tensor]
    ingredients: tuple[Tensor | None, ...]


class _Notes(threading.local):
    def __init__(self) -> None:
        self.known: weak.KeyDictionary[Tensor, tuple[Recompute, list[int]]] = weak.KeyDictionary()


_thread = _Notes()


def _versions(x: Tensor, recompute: Recompute) -> list[int]:
    return [torch_compat.version_of(each) for each in (x, *recompute.ingredients) if each is not None]


def note(x: Tensor, recompute: Recompute) -> None:
    _thread.known[x] = recompute, _versions(x, recompute)


def find(x: Tensor) -> Recompute | None:
    """How to recompute x, unless x or an ingredient has been written to since."""
    found = _thread.known.get(x)
    return found[0] if found and found[1] == _versions(x, found[0]) else None


def forget() -> None:
    """Drop every note, since a tensor may now be written to with no change of its version, as through `data`."""
    _thread.known.clear()
