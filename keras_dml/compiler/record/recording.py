"""Records one call of a step, with all that it does besides running kernels.

The step is given its real arguments, so the recorded call is an eager call in all that can be seen of it.
"""

import dataclasses
import functools
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from keras_dml import torch_compat
from keras_dml.compiler.executable import Executable, Executor
from keras_dml.compiler.graph import Graph
from keras_dml.compiler.record import border, tracing
from keras_dml.compiler.record.gradients import (
    GradientEffects,
    Owner,
    get_grad,
    owners_of,
    resolve,
    set_grad,
    tracing_grad,
)
from keras_dml.compiler.record.tape import WRITES_AN_ARGUMENT, Tape
from keras_dml.compiler.verifier import InvalidGraph
from keras_dml.d3d12 import Refused, Region
from keras_dml.operands import Operand
from keras_dml.runtime import native
from keras_dml.tensors import checks, draws, dtypes, rebinding, sharing, wrappers

Step = Callable[[Sequence[Tensor]], list[Any]]
KEEPS_A_TENSOR = (
    "it keeps a tensor from one step to the next outside of a Keras variable; assign it to one, or copy_() it into a "
    "buffer, and take weight_norm and spectral_norm from torch.nn.utils.parametrizations"
)


class ResultSlot(NamedTuple):
    """Stands for a tensor among a step's results. A tensor that is returned twice has one place."""

    place: int


def fill(template: Sequence[Any], outputs: Sequence[Tensor]) -> list[Any]:
    return [outputs[x.place] if type(x) is ResultSlot else x for x in template]


@dataclasses.dataclass
class Recording:
    """Does what the step did, as long as it `holds`, for the arguments that it `accepts`."""

    executable: Executable
    template: list[Any]  # The step's results.
    gradients: GradientEffects
    state: rebinding.Watch
    written: list[Tensor]  # A view of each buffer of the state that it changes.
    modified: list[Owner]  # What autograd sees it change. That leaves out a write through `data`.
    draws: list[draws.Draw]
    statuses: list[torch.device]  # Where it is given the status of the checks,
    checked: list[torch.device]  # where it has checks of its own,
    ungated: list[torch.device]  # and where it writes whatever the status is.

    @property
    def holds(self) -> bool:
        return self.state.holds

    def accepts(self, arguments: Sequence[Tensor]) -> bool:
        """Whether it can serve these. An offset view is read first, so it must not view what the step changes."""
        views = [x for x in arguments if wrappers.is_offset(x)] if self.written else ()
        return self.gradients.hold(arguments) and not (views and self._writes_to(views))

    def _writes_to(self, tensors: Iterable[Tensor]) -> bool:
        try:
            return not self._written_regions.isdisjoint(map(sharing.region, tensors))
        except Refused:  # It cannot be told.
            return True

    @functools.cached_property
    def _written_regions(self) -> set[Region]:
        """The memory that it changes, which stays where it is for as long as the recording `holds`."""
        return set(map(sharing.region, self.written))

    def __call__(self, arguments: Sequence[Tensor]) -> list[Any]:
        for device in self.ungated:
            checks.settle(device)
        for device in self.statuses:
            checks.settle_others(device)
        given = [wrappers.stretch(x) if wrappers.is_offset(x) else x for x in arguments]
        self.gradients.begin(arguments)
        torch_compat.increment_versions(resolve(self.modified, arguments))  # Autograd and autocast tell a change by it.
        for device in self.checked:
            checks.begin(device)
        outputs = self.executable([*given, *(draw() for draw in self.draws), *map(checks.status, self.statuses)])
        self.gradients.end(arguments, outputs)
        for device in self.statuses:
            checks.settle_if_due(device)
        return fill(self.template, outputs)


@dataclasses.dataclass
class Attempt:
    """A step that has run while it was being recorded."""

    inputs: Sequence[Tensor]
    results: list[Any]
    template: list[Any]
    returned: list[Tensor]  # The tensors among the results, once each. They are the graph's first outputs.
    is_aliased: bool  # Whether one of those shares memory with another, with an argument or with state.
    tape: Tape
    graph: Graph
    gradients: GradientEffects
    modified: list[Owner]

    def returning(self, count: int, **changes: Any) -> "Attempt":
        """The same, with the first outputs of its graph as its results."""
        return dataclasses.replace(self, template=[*map(ResultSlot, range(count))], **changes)

    def finish(self, lower: Executor) -> Recording | str:
        """The recording, or why there can be none."""
        tape = self.tape
        owners = tape.owners()
        if any(x is None for x in owners):  # The next step would use another.
            tape.refuse(KEEPS_A_TENSOR)
        if tape.refusal:
            return tape.refusal
        try:
            executable = lower(self.graph)
        except InvalidGraph as error:
            return f"its recording is invalid, which is a fault of keras-dml's: {error}; please report that"
        return Recording(
            executable,
            self.template,
            self.gradients,
            rebinding.Watch([*tape.state(), *owners]),
            [x.tensor for x in tape.written_state() if x.tensor is not None],
            self.modified,
            list(tape.draws.values()),
            list(tape.statuses),
            [device for device, status in tape.statuses.items() if tape.has_written(status.buffer)],
            list(tape.ungated_devices),
        )


def _host_generators(user_code: bool) -> tuple:
    """The state of the host's generators. NumPy's, which other threads change too, counts only for user code."""
    state: Any = np.random.get_state()
    return random.getstate(), user_code and (state[1].tobytes(), state[2:])


def must_gate(inputs: Sequence[Tensor]) -> bool:
    """Whether a step on these follows a check that is still pending."""
    return any(checks.is_pending(x.device) for x in inputs)


def record(
    step: Step, inputs: Sequence[Tensor], known: Sequence[Tensor], user_code: bool = True, tape: Tape | None = None
) -> Attempt:
    """Run a step on distinct tensors. `known` are others from before it, which it may change."""
    tape = tape or Tape(must_gate(inputs))
    generators = _host_generators(user_code)
    given = [tape.add_input(x) for x in inputs]
    versions = {id(x): torch_compat.version_of(x) for x in (*inputs, *known)}
    required = [x.requires_grad for x in inputs]
    with tracing_grad():
        results = tracing.traced(tape, lambda: step(inputs))
    tape.gradients.is_over = True
    if _host_generators(user_code) != generators:
        tape.refuse(draws.ON_THE_HOST)
    tape.require_generator(draws.state())
    if any(map(wrappers.is_offset, inputs)) and any(tape.has_written(x.buffer) for x in given):
        tape.refuse(WRITES_AN_ARGUMENT)

    results = [*map(tape.views.released, results)]
    returned = distinct(x for x in results if isinstance(x, Tensor))
    cleared = tape.gradients.changed()
    grads = [(x, tape.views.released(grad)) for x in cleared if (grad := get_grad(x)) is not None]
    for x, grad in grads:
        set_grad(x, grad)
    tensors = distinct([*returned, *(grad for _, grad in grads)])
    places = {id(x): place for place, x in enumerate(tensors)}
    aliased, outputs = tracing.traced(tape, lambda: add_outputs(tape, tensors))
    if any(places[id(x)] in aliased or x.requires_grad or not border.is_plain(x) for _, x in grads):
        tape.refuse(
            "it leaves a gradient that shares its memory, or has a gradient or attributes of its own; "
            "assign a detached clone()"
        )

    graded = owners_of([x for x, _ in grads], inputs)
    needed = tape.gradients.needed()
    effects = GradientEffects(
        needed=owners_of([x for x, _ in needed], inputs),
        missing=[is_missing for _, is_missing in needed],
        marked=[place for place, x in enumerate(inputs) if x.requires_grad and not required[place]],
        cleared=owners_of(cleared, inputs),
        graded=[(owner, places[id(grad)]) for owner, (_, grad) in zip(graded, grads, strict=True)],
    )
    if any(was and not x.requires_grad for x, was in zip(inputs, required, strict=True)):
        tape.refuse("it detaches one of its arguments in place; use detach()")
    modified = _modified(tape, [*inputs, *known], versions)
    if any(x.grad_fn is not None for x in modified):
        tape.refuse("it writes a value with a gradient into a tensor that outlives it; detach() the value first")
    return Attempt(
        inputs,
        results,
        [ResultSlot(places[id(x)]) if isinstance(x, Tensor) else x for x in results],
        returned,
        any(place < len(returned) for place in aliased),
        tape,
        Graph([*given, *tape.draws, *tape.statuses.values()], tape.instructions, outputs, len(tensors) - len(returned)),
        effects,
        owners_of(modified, inputs),
    )


def distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(x): x for x in tensors}.values())


def add_outputs(tape: Tape, tensors: Sequence[Tensor]) -> tuple[set[int], list[Operand]]:
    """The places of those that are `aliased`, and the operands of all. Call it under the tape."""
    if not all(native.is_dml(x) and x.dtype in dtypes.HELD and x.numel() for x in tensors):
        tape.refuse("it returns a tensor that is empty, or whose data is not on the adapter; leave that out")
    if tape.refusal:
        return set(), []
    return border.aliased(tape, tensors), [tape.add_output(x) for x in tensors]


def _modified(tape: Tape, known: Sequence[Tensor], versions: dict[int, int]) -> list[Tensor]:
    """The tensors from before the step whose version it has raised."""
    before = tape.versions | versions
    lasting = distinct([*known, *tape.state()])
    return [x for x in lasting if torch_compat.version_of(x) != before[id(x)]]
