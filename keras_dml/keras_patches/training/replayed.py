"""A function that runs eagerly at first, is then recorded, and from then on is replayed."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras.src.backend.common import global_state
from torch import Tensor

from keras_dml import reporting
from keras_dml.compiler.record import tracing
from keras_dml.compiler.record.recording import KEEPS_A_TENSOR, Attempt, record
from keras_dml.executors import tiered
from keras_dml.executors.command_list import arena
from keras_dml.keras_patches.fast_paths import is_open
from keras_dml.keras_patches.training import guards, recordings, settings, signatures
from keras_dml.keras_patches.training.guards import Guard, Snapshot, Version
from keras_dml.keras_patches.training.recordings import ClosureGuard, Entry, Recordings
from keras_dml.keras_patches.training.signatures import Arguments
from keras_dml.keras_patches.training.user_code.reach import ReachableState
from keras_dml.keras_patches.training.user_code.trace import Trace
from keras_dml.patching import Function, patch
from keras_dml.runtime import native, pool
from keras_dml.tensors import checks
from keras_dml.torch_compat import pytree

_IMAGE_LAYERS = "keras.src.layers.preprocessing.image_preprocessing."
_SCOPES = ("stateless_scope", "symbolic_scope", "autocast_scope", "remat_scope_stack", "current_call_ctx")
_RESULTS = (Tensor, keras.Variable, int, float, str, type(None))
_LONG = 100  # In eager calls.
DEBUGGED = "a debugger or a coverage tool is following its code"
_COUNTS_ON_THE_HOST = "its torch optimizer or scheduler counts on the host; use capturable=True, and schedule outside"
_OR_ELSE = "; compile with jit_compile=True if that can be left out of most steps"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_inside = False  # What one of these functions calls is a part of it, and is not recorded alone.
        self.cleared: set[int] = set()  # The ids of the layers whose losses the last recorded call has cleared.


_thread = _Thread()


@patch(keras.Layer, "_clear_losses", why="A recording must know whose losses a step replaces.")
def _clear_losses(original: Function, layer: keras.Layer) -> None:
    if _thread.is_inside and native.thread.tracer:
        _thread.cleared.add(id(layer))
    original(layer)


def supports_jit(layers: Sequence[keras.Layer]) -> bool:
    """Keras's image layers say that they do not, but only because XLA lacks their operators."""
    return all(x.supports_jit or type(x).__module__.startswith(_IMAGE_LAYERS) for x in layers)


def is_free() -> bool:
    """Whether a replay would pass by nothing that this thread is in the middle of."""
    if _thread.is_inside or not is_open() or tracing.is_busy():
        return False
    return not any(map(global_state.get_global_attribute, _SCOPES))


class Replayed:
    """`root` is what the guards start from. `mode` gives its `jit_compile`: True, False or "auto"."""

    _UNRECORDABLE = ""  # What to say of data that a recording cannot take, if anything.

    def __init__(self, root: Any, name: str, function: Callable[[Any], Any], mode: Callable[[], Any]) -> None:
        self._root, self._name, self._function, self._get_mode = root, name, function, mode
        self._mode, self._recordings, self.guard = None, Recordings(), Guard(root)
        self._outside: ClosureGuard | None = None  # What the user's code reached when it was last followed.
        self._reason: str | None = None  # Why it runs eagerly.
        self.replays = self._calls = self._slow_calls = 0
        self._checks = checks.count()  # At the start of the last call.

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
        try:
            arguments = self._arguments(data)
        except signatures.Unrecordable:
            if self._UNRECORDABLE:
                self._explain(self._UNRECORDABLE)
                self._count_slow_call()
            return self._eager(data)
        follows_checks, self._checks = checks.count() != self._checks, checks.count()
        if not self._is_hot(arguments):
            return self._eager(arguments.data)
        is_followed = False
        if len(self._recordings) or self._recordings.can_pay:
            snapshot, version = self.guard.look()
            key = arguments.signature, version
            if found := self._recordings.find(key, arguments.tensors):
                return self._replay(found, arguments)
            if self._recordings.can_pay and version.refusals < 2:  # The first may be chance.
                is_due, obstacle = self._recordings.is_due(key), self._obstacle(snapshot)
                follows = not obstacle and self._follows(snapshot)
                outside = self._known(arguments, version) if follows else None
                is_followed = follows and outside is None
                if is_due and not is_followed:
                    self._explain(obstacle)
                    if obstacle is None:
                        return self._record(arguments, outside, follows_checks)
        return self._run_eagerly(arguments, is_followed)

    # What the kinds of function differ in.

    def _arguments(self, data: Any) -> Arguments:
        return Arguments(data, is_call=False)

    def _is_hot(self, arguments: Arguments) -> bool:
        return True

    def _follows(self, snapshot: Snapshot) -> bool:
        return self._mode == "auto" and bool(snapshot.user_code)

    def _watched(self, reach: ReachableState) -> Any:
        return reach

    def _before_recording(self, snapshot: Snapshot) -> None:
        """It runs as the start of the recorded call."""

    def _finish(self, attempt: Attempt, outside: ClosureGuard | None) -> Any:
        return attempt.finish(tiered.compile)

    def _run(self, entry: Entry, arguments: Arguments) -> list[Any]:
        return entry.recording(arguments.tensors)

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

    def _known(self, arguments: Arguments, version: Version) -> ClosureGuard | None:
        """What the user's code reached when it was last followed, if that is still the same."""
        outside, key = self._outside, (arguments.objects, version)
        return outside if outside and outside.key == key and outside.holds() else None

    def _following(
        self, arguments: Arguments, work: Callable[[], Any], follows: bool
    ) -> tuple[Any, ClosureGuard | None]:
        if not follows:
            return work(), None
        with (trace := Trace()).running():
            results = work()
        (snapshot, version), objects = self.guard.look(), arguments.objects
        reach = ReachableState([self._root, *(x.value for x in objects)], trace, snapshot)
        self._outside = outside = ClosureGuard((objects, version), self._watched(reach))
        return results, outside

    def _run_eagerly(self, arguments: Arguments, is_followed: bool) -> Any:
        self._explain(self._reason)
        self._count_slow_call()
        if self._reason is None and self._recordings.can_pay:
            arena.make_room(signatures.device())
        self._recordings.book(recordings.FOLLOWING if is_followed and self._outside else recordings.EAGER_STEP)
        before = self._outside
        results, now = self._following(arguments, lambda: self._eager(arguments.data), is_followed)
        if before and now and now.key == before.key and self._mode == "auto":
            self._explain(f"{before.snapshot.difference(now.snapshot)} has changed between calls")
        if self._recordings.can_pay:
            self._recordings.saw((arguments.signature, self.guard.look()[1]))
        return results

    def _replay(self, entry: Entry, arguments: Arguments) -> Any:
        self._explain(None)
        self._recordings.book(recordings.REPLAY)
        self.replays, self._slow_calls = self.replays + 1, 0
        results = self._run(entry, arguments)
        executable = entry.recording.executable
        reporting.note_replay(self._name, executable.name, *executable.costs)
        return _unpack(results, entry.structure, entry.layers)

    def _leaves(self, data: Any, layers: list[keras.Layer]) -> tuple[list[Any], Any]:
        results = self._eager(data)
        return pytree.tree_flatten((results, {at: list(x._losses) for at, x in enumerate(layers) if x._losses}))

    def _record(self, arguments: Arguments, outside: ClosureGuard | None, follows_checks: bool) -> Any:
        own, version = self.guard.look()
        before: Any = outside.snapshot if outside else own
        earlier = self._recordings.get((arguments.signature, version))
        obstacle = outside and self._obstacle(before)
        if isinstance(before, ReachableState) and before.obstacle:
            obstacle = before.obstacle + _OR_ELSE
        if any(id(x) in before.tensors or (earlier and id(x) in earlier.reachable) for x in arguments.tensors):
            obstacle = obstacle or "one of its arguments is a tensor that it also reaches in another way"
        if obstacle:
            version.refusals, self._outside = version.refusals + 1, None
            self._explain(obstacle)
            return self._run_eagerly(arguments, False)
        tiered.choice()  # A mistake in it shows before the step has run.
        arena.make_room(signatures.device())
        self._recordings.book(recordings.RECORDING)
        structures = []

        def step(_: Sequence[Tensor]) -> list[Any]:
            self._before_recording(own)
            leaves, structure = self._leaves(arguments.data, before.layers)
            structures.append(structure)
            return leaves

        has_user_code = bool(before.user_code or outside)
        had_losses = [(layer, bool(layer._losses)) for layer in before.layers if outside]
        _thread.cleared = set()
        optimizers = Snapshot(tuple(before.torch_optimizers))
        known = [x for x in before.tensors.values() if native.is_dml(x)]
        work = functools.partial(record, step, arguments.tensors, known, has_user_code, follows_checks)
        attempt, new_outside = self._following(arguments, work, outside is not None)
        own_after, new_version = self.guard.look()
        after: Any = new_outside.snapshot if new_outside else own_after
        if not optimizers.holds():
            attempt.tape.refuse(_COUNTS_ON_THE_HOST)
        for reason in _effects(attempt, arguments, before, after):
            attempt.tape.refuse(reason)
        if outside and not before.trace.covers(after.trace):
            attempt.tape.refuse("it takes other branches from step to step")
        if self._mode == "auto" and (new_version is not version or (outside and not outside.holds())):
            what = before.difference(before.renewed()) + _OR_ELSE if outside else "the attributes of its layers"
            attempt.tape.refuse(f"it changes {what}")
        results = _unpack(attempt.results, structures[0], before.layers)
        key = arguments.signature, new_version
        self._recordings.saw(key)
        if isinstance(recording := self._finish(attempt, new_outside), str):
            new_version.refusals = version.refusals + 1
            self._explain(recording)
            return results
        reachable = after.tensors | {id(x): x for x in attempt.tape.state()}
        is_unseen = has_user_code and not (outside and after.is_complete)
        suspects = {
            place: weakref.ref(x)
            for place, x in enumerate(arguments.tensors)
            if is_unseen and (earlier is None or earlier.may_reach(x))
        }
        had_losses = [pair for pair in had_losses if id(pair[0]) not in _thread.cleared]
        entry = Entry(recording, structures[0], before.layers, own_after, new_outside, reachable, suspects, had_losses)
        self._recordings.add(key, entry)
        return results


def _effects(attempt: Attempt, arguments: Arguments, before: Snapshot, after: Snapshot) -> Iterator[str]:
    """What a recorded call has done at its border that a replay would not."""
    kept = before.tensors.keys() & after.tensors.keys()
    if any(attempt.tape.has_touched(x) for key, x in (before.tensors | after.tensors).items() if key not in kept):
        yield KEEPS_A_TENSOR
    if not all(isinstance(result, _RESULTS) for result in attempt.results):
        yield "it returns more than tensors and numbers"
    if not arguments.are_unchanged():
        yield "it changes its arguments: a list, a dictionary, or a tensor's attributes or hooks"
    if signatures.settings() != arguments.settings:
        yield "it changes a setting of Keras's or torch's"


def _unpack(leaves: list[Any], structure: Any, layers: list[keras.Layer]) -> Any:
    """The results. What the layers gave to `add_loss` goes back where `model.losses` looks for it."""
    results, losses = pytree.tree_unflatten(leaves, structure)
    for at, layer in enumerate(layers):
        if layer._losses or at in losses:
            layer._losses[:] = losses.get(at, ())
    return results
