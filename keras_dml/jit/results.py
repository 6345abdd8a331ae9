"""A function's results as a recording holds them, and the checks that a replay can give all of them back."""

import dataclasses
from collections.abc import Sequence

import torch

from keras_dml.compiler.executable import Executor
from keras_dml.compiler.record import backward, border, spent
from keras_dml.compiler.record.recording import Attempt, Recording
from keras_dml.compiler.record.tape import WRITES_AN_ARGUMENT
from keras_dml.engines.base import DEVICE_TYPE
from keras_dml.jit.framework import Layer
from keras_dml.jit.policy import DEBUGGED
from keras_dml.jit.user_code import trace
from keras_dml.torch_compat import pytree

AS_ONE = "; put keras_dml.jit around the whole step, and return plain tensors from that"
AnyRecording = Recording | spent.Spent | backward.Differentiable


@dataclasses.dataclass(frozen=True)
class Given:
    """Stands for an argument that is returned as it came."""

    place: int


def flatten(results: object, layers: Sequence[Layer], given: Sequence[object]) -> tuple[list[object], pytree.TreeSpec]:
    """The leaves and the structure of the results, together with what the layers gave to `add_loss`."""
    losses = {at: list(x._losses) for at, x in enumerate(layers) if x._losses}
    places = {id(x): Given(at) for at, x in enumerate(given)}
    leaves, structure = pytree.tree_flatten((results, losses), (lambda x: id(x) in places) if places else None)
    return [places.get(id(x), x) for x in leaves], structure


def unflatten(
    leaves: list[object], structure: pytree.TreeSpec, layers: Sequence[Layer], given: Sequence[object]
) -> object:
    """The results again. The layers' losses go back where `model.losses` looks for them."""
    leaves = [given[x.place] if type(x) is Given else x for x in leaves]
    results, losses = pytree.tree_unflatten(leaves, structure)
    for at, layer in enumerate(layers):
        if layer._losses or at in losses:
            layer._losses[:] = losses.get(at, ())
    return results


def finish_call(attempt: Attempt, followed: trace.Trace | None, lower: Executor) -> AnyRecording | str:
    """The recording of a call, or why there is none. The user can see more of its results than their values."""
    tape = attempt.tape
    if any(tape.has_written(x.buffer) for x in attempt.graph.inputs[: len(attempt.inputs)]):
        tape.refuse(WRITES_AN_ARGUMENT)
    if any(getattr(x, "_keras_mask", None) is not None for x in attempt.returned):
        tape.refuse("its result has a mask" + AS_ONE)
    if not all(map(border.is_plain, attempt.returned)):
        tape.refuse("its result has a class, attributes or hooks of its own" + AS_ONE)
    if attempt.is_aliased:
        tape.refuse("its result shares memory with another, with an argument or with a weight; clone() it")
    differentiable = [x for x in attempt.returned if x.requires_grad]
    if not differentiable:
        return attempt.finish(lower)
    if all(map(tape.gradients.is_spent, differentiable)):
        return spent.finish(attempt, lower)
    effects = attempt.gradients
    if effects.cleared or effects.marked or any(x.requires_grad for x in tape.state(written=True)):
        tape.refuse("its result can still be differentiated, and it changes weights or gradients; detach() it")
    tape.run_pending()  # The results' own backward pass needs what they have saved.
    if torch.is_autocast_enabled(DEVICE_TYPE):
        tape.refuse("its result has a gradient, and it runs under autocast" + AS_ONE)
    if followed and "register_hook" in followed.called:
        tape.refuse("it puts hooks on its tensors" + AS_ONE)
    if not trace.Trace.is_possible():
        tape.refuse(DEBUGGED)
    return backward.finish(attempt, lower, trace.forbidden())
