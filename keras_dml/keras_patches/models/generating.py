"""Records KerasHub's `generate`: the pass over the prompt as one call, and the sampler's loop as one round.

KerasHub is imported after Keras, so `hub` says when to `declare` these patches.
"""

import dis
import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any

import keras
import torch

from keras_dml import patching, reporting
from keras_dml.jit import replayed
from keras_dml.jit.loops import Loops
from keras_dml.jit.policy import Policy, effective_mode
from keras_dml.jit.replayed import Replayed
from keras_dml.keras_patches import scopes
from keras_dml.keras_patches.fast_paths import core, on_adapter
from keras_dml.keras_patches.models import placement
from keras_dml.keras_patches.training import jit_compile
from keras_dml.keras_patches.training.guarding import GENERATION_ATTRIBUTE
from keras_dml.patching import Function, patch
from keras_dml.torch_compat import pytree

_PREFILL = "_build_cache"
_TO_FIT = (
    "To generate in less memory, give generate() a smaller max_length or fewer prompts, or quantize the model: "
    "model.quantize('int4') leaves a seventh of its size. Do that inside `with keras.device('cpu'):`."
)


class _Recordings:
    """What one model has recorded for `generate`."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.mode = functools.partial(jit_compile.mode, model)
        self.loops = Loops(f"{model.name}.generate", self.mode)
        self.prefills: dict[Function, Replayed] = {}


def _recordings(model: object) -> _Recordings | None:
    """A model's, if it may be replayed now."""
    if not isinstance(model, keras.Model) or torch.is_grad_enabled() or not replayed.is_free():
        return None
    found = vars(model).get(GENERATION_ATTRIBUTE)
    if found is None or found.model is not model:  # A shallow copy has the original's.
        found = vars(model)[GENERATION_ATTRIBUTE] = _Recordings(model)
    return found if effective_mode(found.mode()) else None


def _with_own_results(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Call it, and copy any result that is an argument or another result. A replay could not give those back."""
    seen = {*map(id, pytree.tree_leaves((args, kwargs)))}

    def own(x: torch.Tensor) -> torch.Tensor:
        is_new = id(x) not in seen
        seen.add(id(x))
        return x if is_new else x.clone()

    return pytree.tree_map_only(torch.Tensor, own, function(*args, **kwargs))


@functools.cache
def _drops_logits(function: Function) -> bool:
    """Whether a `_build_cache` names its logits and never reads them."""
    uses = [x for x in dis.get_instructions(function) if re.search(r"\b(_|logits)\b", x.argrepr)]
    return bool(uses) and not any("LOAD" in x.opname for x in uses)


def _without_logits(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Call a `_build_cache` without the logits that it throws away. For every position they can be half a GiB."""
    with scopes.setting(scopes.LOGITS_UNUSED, on_adapter() and _drops_logits(function)):
        return function(*args, **kwargs)


def _prefill(original: Function, model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
    function = functools.partial(_without_logits, original, model)
    if (own := _recordings(model)) is None:
        return function(*args, **kwargs)
    if original not in own.prefills:
        function = functools.partial(_with_own_results, function)
        own.prefills[original] = Replayed(model, f"{model.name}.prefill", function, own.mode, Policy(is_call=True))
    return own.prefills[original]((args, kwargs))


def _never_stops(cond: Function) -> bool:
    """Whether it is the condition of one of KerasHub's samplers that has no stop tokens. Then nothing is read back."""
    is_a_samplers = inspect.isfunction(cond) and cond.__globals__["__name__"].startswith("keras_hub.src.samplers.")
    return is_a_samplers and inspect.getclosurevars(cond).nonlocals.get("stop_token_ids", ()) is None


def _run_loop(
    original: Function,
    sampler: object,
    cond: Function,
    body: Function,
    model: object = None,
    loop_vars: Any = None,
    maximum_iterations: Any = None,
) -> Any:
    if (own := _recordings(model)) and isinstance(loop_vars, tuple | list) and maximum_iterations is not None:
        rounds = int(maximum_iterations)
        loop_vars = keras.tree.map_structure(core.convert_to_tensor, tuple(loop_vars))
        if rounds < 1:
            reporting.warn_once(
                "The prompt takes up all of max_length, so generate() has added nothing, and has cut off any more of "
                "it. Pass a larger max_length, or a shorter prompt."
            )
        if rounds < 1 or not cond(*loop_vars):
            return loop_vars
        loop_vars, maximum_iterations = own.loops.run(None if _never_stops(cond) else cond, body, loop_vars, rounds)
        if not maximum_iterations:
            return loop_vars
    return original(sampler, cond, body, model, loop_vars, maximum_iterations)


def _make_function(original: Function, model: keras.Model) -> Function:
    function = original(model)
    if on_adapter():
        _declare_prefill(next((kind for kind in type(model).__mro__ if _PREFILL in vars(kind)), object))
        return functools.partial(_explaining, function, model)
    return function


def _explaining(function: Function, model: keras.Model, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Generate for one batch, and say what to do about a failure."""
    try:
        return function(inputs, *args, **kwargs)
    except torch.OutOfMemoryError as error:
        error.args = (f"{error}\n{_TO_FIT}",)
        raise
    except (RuntimeError, IndexError, ValueError) as error:
        named = inputs.items() if isinstance(inputs, Mapping) else ()
        length = max((keras.ops.shape(x)[-1] for name, x in named if name.endswith("token_ids")), default=0)
        limit = getattr(getattr(model, "backbone", None), "max_sequence_length", None) or length
        if length <= limit:
            raise
        raise ValueError(
            f"{model.name} has learned {limit} positions, and cannot generate in a sequence of {length} tokens. Keep "
            f"max_length, which counts the prompt and the new tokens, at {limit} or less, and shorten the prompt."
        ) from error


@functools.cache
def _declare_prefill(owner: type) -> None:
    if owner.__module__.startswith("keras_hub."):
        patch(owner, _PREFILL, why="The pass over the prompt is recorded.", group=__name__)(_prefill)
        patching.apply(__name__)


def declare(causal_lm: type, sampler: type) -> None:
    patch(causal_lm, "generate", why="The variables must be where it computes.", group=__name__)(placement.settling)
    patch(causal_lm, "make_generate_function", why="A failure must name its remedy.", group=__name__)(_make_function)
    patch(sampler, "run_loop", why="Its round is recorded.", group=__name__)(_run_loop)
