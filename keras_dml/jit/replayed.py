"""A function that runs eagerly at first, is then recorded, and from then on is replayed."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from keras_dml import reporting, torch_compat
from keras_dml.compiler.record import backward, tracing
from keras_dml.executors.command_list import arena
from keras_dml.jit import cache, framework, results, signatures
from keras_dml.jit.cache import Entry, RecordingCache
from keras_dml.jit.guards import Guard, ModelVersion, Snapshot
from keras_dml.jit.policy import JIT, VARIABLE, Mode, Policy, effective_mode
from keras_dml.jit.recorder import Recorder, thread
from keras_dml.jit.signatures import Arguments
from keras_dml.jit.user_code.reach import ReachableState
from keras_dml.runtime import pool
from keras_dml.tensors import checks

_LONG = 100  # In eager calls.
_LEAN_CALLS = 2  # A function takes this many to be recorded, and meanwhile has no use for a pool.
_MAX_REFUSALS = 2  # The first may be chance.


def is_free() -> bool:
    """Whether a replay would pass by nothing that this thread is in the middle of."""
    if thread.is_inside or torch_compat.is_transforming() or tracing.is_busy():
        return False
    return framework.current.allows_replay()


class Replayed:
    """Runs each call of a function in the fastest way that is right: eagerly, while recording it, or as a replay.

    `root` is what the guards start from, and `mode` gives its `jit_compile`. It is called with a step's batch, or with
    a pair of a call's arguments and keywords.
    """

    def __init__(
        self, root: object, name: str, function: Callable[..., object], mode: Callable[[], Mode], policy: Policy
    ) -> None:
        self.root = root
        self.replays = 0
        self._name = name
        self._function = function
        self._get_mode = mode
        self._reason: str | None = None  # Why it runs eagerly.
        self._calls = _LEAN_CALLS if policy.waits_until_hot else 0
        self._slow_calls = 0
        self._checks = checks.count()  # At the start of the last call.
        self._start_over(policy)

    def _start_over(self, policy: Policy) -> None:
        self.guard = Guard(self.root)
        self.cache = RecordingCache()
        self._recorder = Recorder(self.guard, policy, self.cache)
        self._policy = policy
        self._explain(None)

    def __len__(self) -> int:
        """The number of its recordings."""
        return len(self.cache.entries)

    def __bool__(self) -> bool:
        return True

    def __call__(self, data: object) -> Any:
        self._calls += 1
        if (mode := effective_mode(self._get_mode())) != self._policy.mode:
            self._start_over(dataclasses.replace(self._policy, mode=mode))
        if not mode or not is_free():
            return self._eager(data)
        try:
            arguments = self._policy.arguments(data)
        except signatures.Unrecordable:
            if self._policy.unrecordable:
                self._explain(self._policy.unrecordable)
                self._count_slow_call()
            return self._eager(data)
        earlier_checks = self._checks
        self._checks = checks.count()
        if self._policy.waits_until_hot and not self.cache.is_hot(arguments.signature):
            return self._eager(arguments.data)
        if self._policy.guards_only_models:
            self.cache.drop_unused_objects(arguments.objects)
        if not self.cache.entries and not self.cache.can_pay:
            return self._run_eagerly(arguments)
        snapshot, version = self.guard.look()
        if entry := self.cache.find((arguments.signature, version), arguments.tensors):
            return self._replay(entry, arguments)
        return self._on_miss(arguments, snapshot, version, is_gated=self._checks != earlier_checks)

    def _before_recording(self, snapshot: Snapshot) -> None:
        """Runs as the start of the recorded call. A subclass may prepare the model here."""

    def _on_miss(self, arguments: Arguments, snapshot: Snapshot, version: ModelVersion, is_gated: bool) -> object:
        """Run a call for which there is no recording, and make one if it is due."""
        if not self.cache.can_pay or version.refusals >= _MAX_REFUSALS:
            return self._run_eagerly(arguments)
        obstacle = self._policy.obstacle(snapshot)
        closure = None
        if not obstacle and self._policy.follows(snapshot):
            closure = self._recorder.known_closure(arguments, version)
            if closure is None:
                return self._run_eagerly(arguments, is_followed=True)
        if not self.cache.is_due((arguments.signature, version)):
            return self._run_eagerly(arguments)
        obstacle = obstacle or self._recorder.refuse_early(arguments, closure)
        self._explain(obstacle)
        if obstacle:
            return self._run_eagerly(arguments)

        def run(model: Snapshot) -> object:
            self._before_recording(model)
            return self._eager(arguments.data)

        returned, refusal = self._recorder.record(run, arguments, closure, is_gated)
        if refusal:
            self._explain(refusal)
        return returned

    def _eager(self, data: Any) -> object:
        was_inside = thread.is_inside
        try:
            thread.is_inside = True
            with pool.lean(pool.thread.lean or self._calls <= _LEAN_CALLS or self.replays > 0):
                return self._function(*data[0], **data[1]) if self._policy.is_call else self._function(data)
        finally:
            thread.is_inside = was_inside

    def _run_eagerly(self, arguments: Arguments, is_followed: bool = False) -> object:
        """Run a call that might have been recorded, and note the state that it leaves."""
        self._explain(self._reason)
        self._count_slow_call()
        if self._reason is None and self.cache.can_pay:
            arena.make_room(framework.current.device())
        self.cache.book(cache.FOLLOWING if is_followed and self._recorder.closure else cache.EAGER_STEP)
        returned = self._follow(arguments) if is_followed else self._eager(arguments.data)
        if self.cache.can_pay:
            self.cache.saw((arguments.signature, self.guard.look()[1]))
        return returned

    def _follow(self, arguments: Arguments) -> object:
        """Run a call while following the user's code, and report what has changed since that was last done."""
        before = self._recorder.closure
        returned, now = self._recorder.follow(arguments, lambda: self._eager(arguments.data))
        if before and before.key == now.key and isinstance(before.snapshot, ReachableState):
            self._explain(f"{before.snapshot.difference(now.snapshot)} has changed between calls")
        return returned

    def _replay(self, entry: Entry, arguments: Arguments) -> object:
        self._explain(None)
        self.cache.book(cache.REPLAY)
        self.replays += 1
        self._slow_calls = 0
        if isinstance(entry.recording, backward.Differentiable):
            again = functools.partial(
                self._run_again, entry, arguments, self.guard.last_version, torch.is_grad_enabled()
            )
            leaves = entry.recording(arguments.tensors, again)
        else:
            leaves = entry.recording(arguments.tensors)
        executable = entry.recording.executable
        reporting.note_replay(self._name, executable.name, *executable.costs)
        return results.unflatten(leaves, entry.structure, entry.layers)

    def _run_again(
        self, entry: Entry, arguments: Arguments, version: ModelVersion, had_grad: bool, inputs: Sequence[Tensor]
    ) -> list[object]:
        """Repeat a replayed call eagerly, for a backward pass that its recording cannot serve."""
        with torch.set_grad_enabled(had_grad):
            is_same = self.guard.look()[1] is version and (entry.closure is None or entry.closure.holds())
            if not is_same or signatures.settings() != arguments.settings:
                raise backward.changed_since()
            version.refusals = _MAX_REFUSALS
            losses = [list(x._losses) for x in entry.layers]
            self._explain("its backward pass is differentiated, is batched, or leaves out some of its results")
            try:
                return results.flatten(self._eager(arguments.rebuilt(iter(inputs))), entry.layers)[0]
            finally:
                for layer, own in zip(entry.layers, losses, strict=True):
                    layer._losses[:] = own

    def _explain(self, reason: str | None) -> None:
        if reason or self._reason:
            reporting.note_eager(self._name, reason)
        self._reason = reason

    def _count_slow_call(self) -> None:
        self._slow_calls = self._slow_calls + 1 if self._reason else 0
        if self._slow_calls == _LONG:
            reporting.warn_once(
                f"{self._name} has run eagerly {_LONG} times, which is several times slower than a replay: "
                f"{self._reason}. The results are right. jit_compile=False or {VARIABLE}=off silences this."
            )


class Jitted(Replayed):
    """A function under `keras_dml.jit`. Its arrays and tensors go to the adapter even when it runs eagerly."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function, getattr(function, "__name__", type(function).__name__), function, lambda: True, JIT)

    def __call__(self, data: object) -> Any:
        return super().__call__(signatures.on_device(data))
