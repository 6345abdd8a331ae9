"""What a recorded step does to the `grad` of tensors that outlive it, and how a replay does the same."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from keras_dml import patching, reporting, torch_compat, weak
from keras_dml.engines.base import LOCK
from keras_dml.runtime import native
from keras_dml.tensors import wrappers
from keras_dml.tensors.autograd_graph import leaves_of, nodes_from

Owner = Tensor | int  # A tensor, or the place of an argument.
_grad: Any = vars(torch_compat.TensorBase)["grad"]  # Using it is not seen by a tracer.
get_grad = _grad.__get__
set_grad = _grad.__set__
_REACHES_OUT = "its backward pass goes on into what was computed before it; compute that inside too"
_READS_OLD = "it reads the gradients from before it; run their backward pass inside too, or pass them as arguments"
_CLEAR_FIRST = "call zero_grad() in the step before that pass, or take an input's gradient with torch.autograd.grad"
_CLEAR_IN_PLACE = "call zero_grad() in the step, or to accumulate, always clear them with zero_grad(set_to_none=False)"
_NO_LEAF = "it uses the grad of a tensor that was computed before it; detach() that, and call requires_grad_()"
_WORTHWHILE = 32  # The replays for which a gradient must stay the same tensor, to pay for a recording.
_short_lived: weak.Set[Tensor] = weak.Set()  # The tensors whose gradient has not.


def _get(x: Tensor) -> Tensor | None:
    if tracer := native.thread.tracer:
        tracer.gradients.use(x, replaces=False)
    return get_grad(x)


def _set(x: Tensor, grad: Tensor | None = None) -> None:
    if tracer := native.thread.tracer:
        tracer.gradients.use(x, replaces=True)
    set_grad(x, grad)


_WHY = "A recording must know which gradients a step uses."
for _name in ("grad", "_grad"):
    patching.replace(Tensor, _name, property(_get, _set, _set), why=_WHY, group="recording")
_open_blocks: set[object] = set()


@contextlib.contextmanager
def tracing_grad() -> Iterator[None]:
    """A block in which `grad` is a property of ours. At other times it is torch's, as `torch.compile` needs."""
    with LOCK:
        _open_blocks.add(block := object())
        patching.apply("recording")
    try:
        yield
    finally:
        with LOCK:
            _open_blocks.remove(block)
            if not _open_blocks:
                patching.undo("recording")


def owners_of(tensors: Iterable[Tensor], arguments: Sequence[Tensor]) -> list[Owner]:
    """The tensors, with each argument given by its place. `resolve` undoes it, for another call's arguments."""
    places = {id(x): place for place, x in enumerate(arguments)}
    return [places.get(id(x), x) for x in tensors]


def resolve(owners: Sequence[Owner], arguments: Sequence[Tensor]) -> list[Tensor]:
    return [arguments[x] if isinstance(x, int) else x for x in owners]


@dataclasses.dataclass
class GradientEffects:
    """A step's changes to autograd's state, and the state that they assume."""

    needed: list[Owner] = dataclasses.field(default_factory=list)  # The step may depend on whether these have a grad.
    # Whether each of those had none. One that the step only adds to is given itself: it is state, as a weight is.
    missing: list[bool | Tensor] = dataclasses.field(default_factory=list)
    marked: list[int] = dataclasses.field(default_factory=list)  # The arguments that it makes require a gradient.
    cleared: list[Owner] = dataclasses.field(default_factory=list)  # It replaces their grad.
    graded: list[tuple[Owner, int]] = dataclasses.field(default_factory=list)  # With an output, given by its place.
    _replays: int = 0

    def hold(self, arguments: Sequence[Tensor]) -> bool:
        if not self.needed:
            return True
        for x, found in zip(resolve(self.needed, arguments), self.missing, strict=True):
            if not isinstance(found, Tensor):
                if (get_grad(x) is None) != found:
                    return False
            elif get_grad(x) is not found:
                if self._replays < _WORTHWHILE:
                    _short_lived.add(x)
                return False
        return True

    def begin(self, arguments: Sequence[Tensor]) -> None:
        """Make the changes that precede a replay. Old gradients go now, or the executor would have to save them."""
        self._replays += 1
        for place in self.marked:
            arguments[place].requires_grad_()
        for x in resolve(self.cleared, arguments):
            set_grad(x, None)

    def end(self, arguments: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        for owner, place in self.graded:
            set_grad(arguments[owner] if isinstance(owner, int) else owner, outputs[place])


class _GradUse(NamedTuple):
    """A step's first use of a tensor's `grad`."""

    tensor: Tensor
    old: weakref.ref | None
    is_needed: bool


class GradientLog:
    """Follows every use of `grad`, and every backward pass, in a step that is being recorded."""

    def __init__(self, tape: Any) -> None:
        self._tape = weakref.proxy(tape)  # A cycle would keep the step's state alive until the next collection.
        self._uses: dict[int, _GradUse] = {}
        self._replaced: set[int] = set()
        self._added: dict[int, str] = {}  # For those whose old gradient a backward pass adds to, where that is.
        self._first_node = torch_compat.next_node_number()
        self._spent_leaves: set[int] = set()  # Those to which a backward pass has led that frees its saved tensors.
        self.is_over = False  # Whether the step has returned.
        self.forward_length: int | None = None  # The instructions before its first backward pass.

    def is_new(self, node: Any) -> bool:
        """Whether the step has made this node of autograd's."""
        return node is not None and self._first_node <= torch_compat.node_number(node) < torch_compat.next_node_number()

    def use(self, x: Tensor, replaces: bool) -> None:
        if not self._tape.outlives(x):
            return
        if not x.is_leaf:
            return self._tape.refuse(_NO_LEAF)
        if id(x) not in self._uses:
            old = get_grad(x)
            self._uses[id(x)] = _GradUse(x, None if old is None else weakref.ref(old), not replaces)
        if replaces:
            self._replaced.add(id(x))
            self._check_old(self._uses[id(x)])

    def _running_total(self, use: _GradUse) -> Tensor | None:
        """The old gradient, if the step adds to it and leaves it in its place, so that the next will find it too."""
        x = use.tensor
        old: Any = use.old and use.old()
        if old is None or id(x) not in self._added or id(x) in self._replaced or x in _short_lived:
            return None
        is_plain = not (isinstance(old, wrappers.HostTensor) or old.storage_offset() or old.requires_grad)
        return old if is_plain and get_grad(x) is old else None

    def _check_old(self, use: _GradUse) -> None:
        """Refuse a step that touches any other old gradient: that is another tensor in each step."""
        old: Any = use.old and use.old()
        if old is not None and self._tape.has_touched(old) and self._running_total(use) is None:
            key = id(use.tensor)
            if key not in self._added:
                return self._tape.refuse(_READS_OLD)
            remedy = _CLEAR_FIRST if key in self._replaced else _CLEAR_IN_PLACE
            self._tape.refuse(f"a backward pass{self._added[key]} adds to the gradients from before it; {remedy}")

    def backward(self, roots: Sequence[Tensor], frees: bool, accumulates: bool) -> bool:
        """Note a backward pass. Returns whether it may add to a gradient that the step has not cleared."""
        if self.is_over:
            return False
        if self.forward_length is None:
            self.forward_length = len(self._tape.instructions)
        nodes = nodes_from(roots)
        if not all(self.is_new(x) or hasattr(x, "variable") for x in nodes):
            self._tape.refuse(_REACHES_OUT)
        leaves = [*(x for x in roots if x.is_leaf), *leaves_of(nodes)]
        self._spent_leaves.update(map(id, leaves if frees else ()))
        lasting = [x for x in leaves if accumulates and self._tape.outlives(x)]
        for x in lasting:
            self.use(x, replaces=False)
        uncleared = [x for x in lasting if id(x) not in self._replaced]
        place = reporting.users_place() if uncleared else ""
        for x in uncleared:
            self._added.setdefault(id(x), place)
        return bool(uncleared)

    def is_spent(self, x: Tensor) -> bool:
        """Whether the step's own backward pass has freed part of x's graph, and has led to all of its leaves."""
        nodes = nodes_from([x])
        return self._spent_leaves.issuperset(map(id, leaves_of(nodes))) and any(map(torch_compat.is_freed, nodes))

    def needed(self) -> list[tuple[Tensor, bool | Tensor]]:
        """The tensors whose `grad` the step has looked at, each with its entry of `GradientEffects.missing`."""
        found = [(x, self._running_total(x)) for x in self._uses.values() if x.is_needed]
        return [(x.tensor, x.old is None if total is None else total) for x, total in found]

    def tensors(self) -> list[Tensor]:
        """The tensors from before the step whose `grad` it has used."""
        return [use.tensor for use in self._uses.values()]

    def changed(self) -> list[Tensor]:
        """The tensors whose `grad` the step has replaced."""
        for use in self._uses.values():
            self._check_old(use)
        return [
            use.tensor
            for key, use in self._uses.items()
            if key in self._replaced or get_grad(use.tensor) is not (use.old and use.old())
        ]
