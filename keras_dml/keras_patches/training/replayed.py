"""A function that runs eagerly at first, is then recorded, and from then on is replayed."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras.src.backend.common import global_state
from torch import Tensor
from torch.utils import _pytree as pytree

from keras_dml import compiler, reporting
from keras_dml.compiler.executors import default
from keras_dml.compiler.executors.command_list import arena
from keras_dml.compiler.record import tracer
from keras_dml.compiler.record.recording import KEEPS_A_TENSOR, Attempt, record
from keras_dml.keras_patches.fast_paths import is_open
from keras_dml.keras_patches.training import guards, recordings, settings, signatures
from keras_dml.keras_patches.training.guards import Guard, Snapshot, Version
from keras_dml.keras_patches.training.recordings import Entry, Outside, Recordings
from keras_dml.keras_patches.training.user_code.reach import Reach
from keras_dml.keras_patches.training.user_code.trace import Trace
from keras_dml.runtime import native, pool
from keras_dml.tensors import wrappers

_IMAGE_LAYERS = "keras.src.layers.preprocessing.image_preprocessing."
_SCOPES = ("stateless_scope", "symbolic_scope", "autocast_scope", "remat_scope_stack", "current_call_ctx")
_RESULTS = (Tensor, keras.Variable, int, float, str, type(None))
_LONG = 100  # In eager calls.
DEBUGGED = "a debugger or a coverage tool is following its code"
_OR_ELSE = "; compile with jit_compile=True if that can be left out of most steps"


class _Thread(threading.local):
    is_inside = False  # What one of these functions calls is a part of it, and is not recorded alone.


_thread = _Thread()


def supports_jit(layers: Sequence[keras.Layer]) -> bool:
    """Keras's image layers say that they do not, but only because XLA lacks their operators."""
    return all(x.supports_jit or type(x).__module__.startswith(_IMAGE_LAYERS) for x in layers)


def is_free() -> bool:
    """Whether a replay would pass by nothing that this thread is in the middle of."""
    if _thread.is_inside or not is_open() or tracer.is_busy():
        return False
    return not any(map(global_state.get_global_attribute, _SCOPES))


class Replayed:
    """`root` is what the guards start from. `mode` gives its `jit_compile`: True, False or "auto"."""

    _UNRECORDABLE = ""  # What to say of data that a recording cannot take, if anything.

    def __init__(self, root: Any, name: str, function: Callable[[Any], Any], mode: Callable[[], Any]) -> None:
        self._root, self._name, self._function, self._get_mode = root, name, function, mode
        self._mode, self._recordings, self.guard = None, Recordings(), Guard(root)
        self._outside: Outside | None = None  # What the user's code reached when it was last followed.
        self._reason: str | None = None  # Why it runs eagerly.
        self.replays = self._calls = self._slow_calls = 0

    def __len__(self) -> int:
        return len(self._recordings)

    def __bool__(self) -> bool:
        return True

    def __call__(self, data: Any) -> Any:
        self._calls += 1
        if (mode := settings.mode(self._get_mode())) != self._mode:
            self._mode, self._recordings, self.guard, self._outside = mode, Recordings(), Guard(self._root), None
            self._explain(None)
        if not mode or not is_free():
            return self._eager(data)
        tensors: list[Tensor] = []
        try:
            signature = self._flatten(data, tensors), signatures.settings()
        except signatures.Unrecordable:
            if self._UNRECORDABLE:
                self._explain(self._UNRECORDABLE)
                self._count_slow_call()
            return self._eager(data)
        if not self._is_familiar(signature):
            return self._eager(signatures.rebuild(signature[0], iter(tensors)))
        is_followed = False
        if len(self._recordings) or self._recordings.can_pay:
            snapshot, version = self.guard.look()
            if found := self._recordings.find((signature, version)):
                return self._replay(found, signature, tensors)
            if self._recordings.can_pay and version.refusals < 2:  # The first may be chance.
                is_due, obstacle = self._recordings.is_due((signature, version)), self._obstacle(snapshot)
                follows = not obstacle and self._follows(snapshot)
                outside = self._known(signature, version) if follows else None
                is_followed = follows and outside is None
                if is_due and not is_followed:
                    self._explain(obstacle)
                    if obstacle is None:
                        return self._record(signature, tensors, outside)
        return self._run_eagerly(signature, tensors, is_followed)

    # What the kinds of function differ in.

    def _flatten(self, data: Any, tensors: list[Tensor]) -> Any:
        return signatures.flatten(data, tensors)

    def _is_familiar(self, signature: Any) -> bool:
        return True

    def _follows(self, snapshot: Snapshot) -> bool:
        return self._mode == "auto" and bool(snapshot.user_code)

    def _watched(self, reach: Reach) -> Any:
        return reach

    def _before_recording(self, snapshot: Snapshot) -> None:
        """It runs as the start of the recorded call."""

    def _finish(self, attempt: Attempt, outside: Outside | None) -> Any:
        return attempt.finish(compiler.lower)

    def _run(self, entry: Entry, signature: Any, tensors: list[Tensor]) -> list[Any]:
        return entry.recording([*map(wrappers.plain, tensors)])

    # What they share.

    def _eager(self, data: Any) -> Any:
        was_inside, _thread.is_inside = _thread.is_inside, True
        try:
            # Only a function that stays eager has use for a pool.
            with pool.lean(pool.thread.lean or self._calls <= 2 or self.replays > 0):
                return self._function(data)
        finally:
            _thread.is_inside = was_inside

    def _explain(self, reason: str | None) -> None:
        if reason or self._reason:
            reporting.note_eager(self._name, reason)
        self._reason = reason

    def _count_slow_call(self) -> None:
        self._slow_calls = self._slow_calls + 1 if self._reason else 0
        if self._slow_calls == _LONG:
            reporting.warn_once(
                f"{self._name} has run eagerly {_LONG} times, which is several times slower than a replay: "
                f"{self._reason}. The results are right. jit_compile=False or {settings.VARIABLE}=off silences this."
            )

    def _obstacle(self, snapshot: Snapshot) -> str | None:
        if snapshot.off_device:
            return "some of its variables are not on the adapter"
        if snapshot.obstacle:
            return snapshot.obstacle
        if snapshot.host_bytes > guards.MAX_HOST_BYTES and self._mode == "auto":
            return "it holds large arrays on the host; compile with jit_compile=True if they do not change"
        if self._follows(snapshot) and not Trace.is_possible():
            return DEBUGGED
        return None if supports_jit(snapshot.layers) else "one of its layers does not support jit_compile"

    def _known(self, signature: Any, version: Version) -> Outside | None:
        """What the user's code reached when it was last followed, if that is still the same."""
        outside, key = self._outside, (signatures.objects(signature[0]), version)
        return outside if outside and outside.key == key and outside.holds() else None

    def _following(self, signature: Any, work: Callable[[], Any], is_followed: bool) -> tuple[Any, Outside | None]:
        if not is_followed:
            return work(), None
        with (trace := Trace()).running():
            results = work()
        (snapshot, version), objects = self.guard.look(), signatures.objects(signature[0])
        reach = Reach([self._root, *(x.value for x in objects)], trace, snapshot)
        self._outside = outside = Outside((objects, version), self._watched(reach))
        return results, outside

    def _run_eagerly(self, signature: Any, tensors: list[Tensor], is_followed: bool) -> Any:
        self._explain(self._reason)
        self._count_slow_call()
        if self._reason is None and self._recordings.can_pay:
            arena.make_room(signatures.device())
        self._recordings.book(recordings.FOLLOWING if is_followed and self._outside else recordings.EAGER_STEP)
        before = self._outside
        data = signatures.rebuild(signature[0], iter(tensors))
        results, now = self._following(signature, lambda: self._eager(data), is_followed)
        if before and now and now.key == before.key and self._mode == "auto":
            self._explain(f"{before.snapshot.difference(now.snapshot)} has changed between calls")
        if self._recordings.can_pay:
            self._recordings.saw((signature, self.guard.look()[1]))
        return results

    def _replay(self, entry: Entry, signature: Any, tensors: list[Tensor]) -> Any:
        self._explain(None)
        self._recordings.book(recordings.REPLAY)
        self.replays, self._slow_calls = self.replays + 1, 0
        results = self._run(entry, signature, tensors)
        executable = entry.recording.executable
        reporting.note_replay(self._name, executable.name, *executable.costs)
        return _unpack(results, entry.structure, entry.layers)

    def _leaves(self, signature: Any, inputs: Sequence[Tensor], layers: list[keras.Layer]) -> tuple[list[Any], Any]:
        results = self._eager(signatures.rebuild(signature[0], iter(inputs)))
        return pytree.tree_flatten((results, {at: list(x._losses) for at, x in enumerate(layers) if x._losses}))

    def _record(self, signature: Any, tensors: list[Tensor], outside: Outside | None) -> Any:
        (own, version), structures = self.guard.look(), []
        before: Any = outside.snapshot if outside else own
        if obstacle := outside and (before.obstacle + _OR_ELSE if before.obstacle else self._obstacle(before)):
            version.refusals, self._outside = version.refusals + 1, None
            self._explain(obstacle)
            return self._run_eagerly(signature, tensors, False)
        default.choice()  # A mistake in it shows before the step has run.
        arena.make_room(signatures.device())
        self._recordings.book(recordings.RECORDING)

        def step(inputs: Sequence[Tensor]) -> list[Any]:
            self._before_recording(own)
            leaves, structure = self._leaves(signature, inputs, before.layers)
            structures.append(structure)
            return leaves

        parameters = [x for x in before.tensors.values() if x.requires_grad and native.is_dml(x)]
        grads, optimizers = recordings.Grads(parameters), Snapshot(tuple(before.torch_optimizers))
        work = functools.partial(record, step, tensors, parameters, bool(before.user_code or outside))
        attempt, new_outside = self._following(signature, work, outside is not None)
        own_after, new_version = self.guard.look()
        after: Any = new_outside.snapshot if new_outside else own_after
        refuse = attempt.tape.refuse
        kept = before.tensors.keys() & after.tensors.keys()
        if any(attempt.tape.has_touched(x) for key, x in (before.tensors | after.tensors).items() if key not in kept):
            refuse(KEEPS_A_TENSOR)
        if not optimizers.holds():
            refuse("its torch optimizer or scheduler counts on the host; use capturable=True, and schedule outside")
        if outside and not before.trace.covers(after.trace):
            refuse("it takes other branches from step to step")
        if self._mode == "auto" and (new_version is not version or (outside and not outside.holds())):
            what = before.difference(before.renewed()) + _OR_ELSE if outside else "the attributes of its layers"
            refuse(f"it changes {what}")
        if not all(isinstance(result, _RESULTS) for result in attempt.results):
            refuse("it returns more than tensors and numbers")
        results = _unpack(attempt.results, structures[0], before.layers)
        self._recordings.saw((signature, new_version))
        if isinstance(recording := self._finish(attempt, new_outside), str):
            new_version.refusals = version.refusals + 1
            self._explain(recording)
        else:
            watched = grads if outside and attempt.has_backward else None
            entry = Entry(recording, structures[0], before.layers, own_after, new_outside, watched)
            self._recordings.add((signature, new_version), entry)
        return results


def _unpack(leaves: list[Any], structure: Any, layers: list[keras.Layer]) -> Any:
    """The results. What the layers gave to `add_loss` goes back where `model.losses` looks for it."""
    results, losses = pytree.tree_unflatten(leaves, structure)
    for at, layer in enumerate(layers):
        if layer._losses or at in losses:
            layer._losses[:] = losses.get(at, ())
    return results
