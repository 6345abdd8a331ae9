"""Runs a step twice from the same state, to compare a new executable with one that is trusted.

The state is kept on the host meanwhile, so a trial takes no more of the adapter's memory than a step.
"""

import threading
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from keras_dml import engines, layout
from keras_dml.compiler.graph import Graph
from keras_dml.d3d12 import Refused
from keras_dml.operands import Operand, Role
from keras_dml.primitives import movement
from keras_dml.runtime import native, pool, recovery
from keras_dml.tensors import buffers, constants, memory

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]
_SAMPLE = 1 << 16  # How many of a large tensor's elements are compared.
_NUDGE = 2.0**-18
_HALF_NUDGE = 2.0**-11
_PATTERN = 4099
_SHORT = 8192


class Differs(Refused):
    """The candidate's results are not the reference's."""


class _TrialThread(threading.local):
    is_in_trial = False


_thread = _TrialThread()


def is_in_trial() -> bool:
    """Whether a step must do without the other workers, who have trials of their own at other times."""
    return _thread.is_in_trial


def run(
    graph: Graph,
    inputs: Sequence[Tensor],
    candidate: Run,
    reference: Run,
    rounds: bool = False,
    referee: Run | None = None,
) -> tuple[Sequence[Tensor], bool]:
    """One step by the candidate, and whether it has proved much. If this raises, the state is as it was.

    One that `rounds` differently may be off by as much as the reference is when its weights change in their last bits.
    Before `Differs` is raised the `referee` runs the step, since the fault may be the reference's.
    """
    with native.raw_mode():
        changing = _flat(graph, inputs, (x for each in graph.instructions for x in each.writes))
        state = list(changing)
        before = [*map(memory.fetch, changing)]
        starts = [*map(_sample, changing)]

    def step(executable: Run) -> tuple[Sequence[Tensor], list[Tensor]]:
        pool.drain(graph.device())
        _thread.is_in_trial = True
        try:
            with pool.lean(True):
                outputs = executable(inputs)
        finally:
            _thread.is_in_trial = False
        with native.raw_mode():
            return outputs, [*map(_sample, (*changing, *outputs[: len(outputs) - graph.seldom_read]))]

    def reference_run(executable: Run = reference) -> list[Tensor]:
        found = step(executable)[1]
        _restore(state, before)
        return found

    try:
        expected = reference_run()
        outputs, found = step(candidate)
        is_telling = engines.current().is_dry_run() or _changes_most(expected, starts)
        starts += [torch.zeros_like(x) for x in expected[len(changing) :]]
        if engines.current().is_dry_run() or all(map(_agree, found, expected, starts, expected)):
            if not any(each.is_on_host for each in graph.instructions):
                return outputs, is_telling
            del outputs
            _restore(state, before)
            return candidate(inputs), is_telling
        del outputs
        if rounds:
            with native.raw_mode():
                known = set(map(engines.current().region, changing))
                read = _flat(graph, inputs, (x for each in graph.instructions for x in each.reads))
                others = [x for x in read if x.is_floating_point() and engines.current().region(x) not in known]
                state = [*state, *others]
                before = [*before, *map(memory.fetch, others)]
        nudge = _nudge(graph)
        for x, host in zip(state, before, strict=True):
            _restore([x], [_nudged(host, nudge) if rounds else host])
        if not all(map(_agree, found, expected, starts, reference_run())):
            if referee:
                reference_run(referee)
            raise Differs(f"{'they' if rounds else 'the list'} gave other numbers on this driver")
        return candidate(inputs), is_telling
    except BaseException:
        if graph.device() not in recovery.lost:
            _restore(state, before)
        raise


def _changes_most(after: Sequence[Tensor], before: Sequence[Tensor]) -> bool:
    """Whether a step changes most of the state that it writes. One that a loss scaler skips hides its backward pass."""
    pairs = zip(after, before, strict=False)
    return sum(len(x) * (-1 if torch.equal(x, old) else 1) for x, old in pairs if x.is_floating_point()) >= 0


def _flat(graph: Graph, inputs: Sequence[Tensor], operands: Iterable[Operand]) -> list[Tensor]:
    """The operands that are state or inputs, as one flat view of each allocation."""
    given = {x.buffer: tensor for x, tensor in zip(graph.inputs, inputs, strict=True)}
    lasting = {x.buffer: None for x in operands if x.buffer.role in (Role.STATE, Role.INPUT)}
    tensors = [(x.size, given[x] if x.tensor is None else x.tensor) for x in sorted(lasting, key=lambda x: x.size)]
    return list({engines.current().region(x): buffers.restride(x, (size,), (1,)) for size, x in tensors}.values())


def _nudge(graph: Graph) -> float:
    """A relative change that is a matter of rounding. It must outlast a cast to float16, in a step that has any."""
    has_halves = any(x.buffer.dtype is torch.float16 for each in graph.instructions for x in each.writes)
    return _HALF_NUDGE if has_halves else _NUDGE


def _nudged(x: Tensor, size: float) -> Tensor:
    if not x.is_floating_point():
        return x
    noise = torch.rand(_PATTERN, generator=torch.Generator().manual_seed(len(x)), dtype=torch.float32, device="cpu")
    factors = 1 + (2 * noise - 1) * max(size, torch.finfo(x.dtype).eps)
    return (x * factors.repeat(-(-len(x) // _PATTERN))[: len(x)]).to(x.dtype)


def _restore(state: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Upload saved values into the state. A Ctrl-C waits until it is done."""
    try:
        with native.raw_mode():
            for x, host in zip(state, values, strict=True):
                if host.numel() <= _SAMPLE or host.nbytes % 4:
                    memory.copy(x, constants.send(host, x.device))
                else:
                    movement.copy(host, x)
                    engines.current().is_lost(
                        x.device
                    )  # It waits, so that the next upload can reuse the staging memory.
    except KeyboardInterrupt:
        _restore(state, values)
        raise


def _sample(x: Tensor) -> Tensor:
    """Evenly spaced elements, and the last."""
    if (count := x.numel()) <= 2 * _SAMPLE or not layout.is_dense(x.shape, x.stride()):
        return memory.fetch(x).flatten()
    apart = count // _SAMPLE | 1
    parts = memory.read(x, (count // apart,), (apart,), 0), memory.read(x, (256,), (1,), count - 256)
    return torch.cat([*map(memory.fetch, parts)])


def _agree(found: Tensor, expected: Tensor, start: Tensor, again: Tensor) -> bool:
    """Whether a result is within a thousandth of the step's change, plus the noise of the reference on this driver."""
    if torch.equal(found, expected):
        return True
    change, noise = ((expected.double() - x.double()).abs().nan_to_num(0, 0).max().item() for x in (start, again))
    if not expected.is_floating_point():
        return noise > 0
    # A short tensor whose change is largely noise, as a bias's before a batch norm is, can only show a gross fault.
    margin = 1000 if len(found) <= _SHORT and noise > change / 100 else 8
    rounding = 4 * torch.finfo(expected.dtype).eps
    return torch.allclose(found.double(), expected.double(), rounding, 1e-3 * change + margin * noise, equal_nan=True)
