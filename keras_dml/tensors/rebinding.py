"""Tells whatever relies on a tensor's buffer when the tensor is given another, as by `x.data = y` or a move."""

from collections.abc import Iterable

from torch import Tensor

from keras_dml import weak

_watches: weak.Set["Watch"] = weak.Set()


class Watch:
    """A watch on some tensors, which it keeps alive. It `holds` until one of them is rebound."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = {id(x): x for x in tensors}
        self.holds = True
        _watches.add(self)


def announce(x: Tensor) -> None:
    for watch in _watches:
        if id(x) in watch.tensors:
            watch.holds = False
