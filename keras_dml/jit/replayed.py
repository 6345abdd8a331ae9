"""A function that runs eagerly at first, is then recorded, and from then on is replayed."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from keras_dml import reporting, torch_compat
from keras_dml.compiler.record import backward, tracing
from keras_dml.compiler.record.recording import Recording
from keras_dml.executors.command_list import arena
from keras_dml.jit import cache, framework, results, signatures
from keras_dml.jit.cache import Entry, RecordingCache
from keras_dml.jit.guards import Guard, ModelVersion, Snapshot
from keras_dml.jit.net import Net
from keras_dml.jit.policy import JIT, TURNED_OFF, VARIABLE, Mode, Policy, effective_mode
from keras_dml.jit.recorder import Recorder, thread
from keras_dml.jit.signatures import Arguments
from keras_dml.jit.user_code.reach import ClosureGuard, ReachableState
from keras_dml.runtime import pool, recovery
from keras_dml.tensors import checks

_LONG = 100  # In eager calls.
_LEAN_CALLS = 2  # A function takes this many to be recorded, and meanwhile has no use for a pool.
# In elements.
_MANY_WEIGHTS = 1 << 21
_LARGE_BATCH = 1 << 18
_MUCH_WORK = 1 << 31  # Their product.
_MAX_REFUSALS = 2  # The first may be chance.


def is_free(is_torchs: bool = False) -> bool:
    """Whether a replay would pass by nothing that this thread is in the middle of.

    A call under `torch.compile` may be in inference mode, and Keras may be on the CPU meanwhile.
    """
    if thread.is_inside or torch_compat.is_transforming() or tracing.is_busy(may_infer=is_torchs):
        return False
    return (is_torchs and framework.current.device().type == "cpu") or framework.current.allows_replay()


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
        self._net = Net()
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
        return self.run(arguments)

    def why_eager(self) -> str | None:
        """Why the call that has just run out of memory was not planned as a whole, if that is known."""
        return self._recorder.interruption if self._policy.mode else TURNED_OFF

    def is_outdated(self) -> bool:
        """Whether anything that it reaches has changed since its last call."""
        closure = self._recorder.closure
        return not self.guard.last_snapshot.holds() or bool(closure and not closure.holds())

    def run(self, arguments: Arguments) -> Any:
        """Make a call that may be recorded."""
        self.cache.note_call(arguments.signature)
        earlier_checks = self._checks
        self._checks = checks.count()
        if self._policy.waits_until_hot and not self.cache.is_hot(arguments.signature):
            return self._eager(arguments.data)
        if self._policy.guards_only_models or self._policy.is_torchs:
            self.cache.drop_unused_objects(arguments.objects)
        if not self.cache.entries and not self.cache.can_pay:
            return self._run_eagerly(arguments)
        snapshot, version = self.guard.look()
        if entry := self.cache.find((arguments.signature, version), arguments.tensors):
            if entry.closure and entry.is_lazy and self._policy.traces_again and self._net.is_due():
                return self._trace_again(entry, arguments)
            return self._replay(entry, arguments)
        return self._on_miss(arguments, snapshot, version, is_gated=self._checks != earlier_checks)

    def repeating(self, data: object) -> Callable[[], Any]:
        """What makes one call many times, for a loop that runs no other code between them.

        Once a call with none of the user's code has been replayed, nothing can change, so the guards are left out.
        """
        replay: Callable[[], Any] | None = None

        def call() -> Any:
            nonlocal replay
            if replay:
                return replay()
            before = self.replays
            result = self(data)
            if self.replays > before and not self.guard.last_snapshot.user_code:
                arguments = self._policy.arguments(data)
                entry = self.cache.entries.get((arguments.signature, self.guard.last_version))
                replay = entry and functools.partial(self._replay, entry, arguments)
            return result

        return call

    def _before_recording(self, snapshot: Snapshot) -> None:
        """Runs as the start of the recorded call. A subclass may prepare the model here."""

    def _on_miss(self, arguments: Arguments, snapshot: Snapshot, version: ModelVersion, is_gated: bool) -> object:
        """Run a call for which there is no recording, and make one if it is due."""
        key = arguments.signature, version
        is_free = self.cache.is_free(key)
        if (
            not (is_free or self.cache.can_pay)
            or version.refusals[self._policy.refusal_key(arguments)] >= _MAX_REFUSALS
        ):
            return self._run_eagerly(arguments)
        obstacle = self._policy.obstacle(snapshot)
        closure = None
        if not obstacle and self._policy.follows(snapshot):
            closure = self._recorder.known_closure(arguments, version)
            if closure is None:
                return self._run_eagerly(arguments, snapshot, is_followed=True)
        if not self.cache.is_due(key):
            return self._run_eagerly(arguments, None if obstacle else snapshot)
        obstacle = obstacle or self._recorder.refuse_early(arguments, closure)
        self._explain(obstacle)
        if obstacle:
            return self._run_eagerly(arguments)
        self.cache.book(0 if is_free else cache.RECORDING)
        with self._net.tracing():
            returned = self._record(arguments, closure, is_gated)
        reporting.note_call(self._name, is_replayed=False)
        return returned

    def _record(self, arguments: Arguments, closure: ClosureGuard | None, is_gated: bool) -> object:
        def run(model: Snapshot) -> object:
            self._before_recording(model)
            return self._eager(arguments.data, is_counted=False)

        returned, refusal = self._recorder.record(run, arguments, closure, is_gated)
        if refusal:
            self._explain(refusal)
        return returned

    def _trace_again(self, entry: Entry, arguments: Arguments) -> object:
        """Trace a call that could be replayed, in case the guards have missed a change. If not, that is a replay."""
        assert isinstance(entry.recording, Recording)
        key = arguments.signature, self.guard.last_version
        with self._net.tracing(is_extra=True):
            returned = self._record(arguments, entry.closure, is_gated=not entry.recording.ungated)
        if (now := self.cache.entries.get(key)) and now.recording.executable is entry.recording.executable:
            self._count_replay()
            self._report_replay(now, arguments)
        else:
            self._net.has_caught = True
            reporting.note_call(self._name, is_replayed=False)
        return returned

    def _eager(self, data: Any, is_counted: bool = True) -> object:
        was_inside = thread.is_inside
        rejections = recovery.thread.rejections
        if is_counted and not was_inside:
            reporting.note_call(self._name, is_replayed=False)
        try:
            thread.is_inside = True
            with pool.lean(pool.thread.lean or self._calls <= _LEAN_CALLS or self.replays > 0):
                return self._function(*data[0], **data[1]) if self._policy.is_call else self._function(data)
        finally:
            thread.is_inside = was_inside
            self._recorder.was_rejected |= recovery.thread.rejections != rejections

    def _run_eagerly(self, arguments: Arguments, model: Snapshot | None = None, is_followed: bool = False) -> object:
        """Run a call that might have been recorded, and note the state that it leaves.

        If `model` is given, a recording is likely to follow. A large call then runs from a trace, as that will. So does
        one that needs its memory planned, and the very first, which shows that.
        """
        self._explain(self._reason)
        self._count_slow_call()
        self.cache.book(cache.FOLLOWING if is_followed and self._recorder.closure else cache.EAGER_STEP)
        work = functools.partial(self._eager, arguments.data)
        work = functools.partial(self._follow, arguments, work) if is_followed else work
        if self._is_worth_tracing(arguments, model):
            rejections = recovery.thread.rejections
            returned = self._recorder.trace(work, arguments, not model or bool(model.user_code))
            self._recorder.was_rejected |= recovery.thread.rejections != rejections
        else:
            if self._reason is None and (model or self.cache.can_pay):
                arena.make_room(arguments.device)
            returned = work()
        if model or self.cache.can_pay:
            self.cache.saw((arguments.signature, self.guard.look()[1]))
        return returned

    def _is_worth_tracing(self, arguments: Arguments, model: Snapshot | None) -> bool:
        if not self._recorder.may_be_lazy(arguments):
            return False
        if self._calls == 1 or (model and not self._reason):
            if is_large((model or self.guard.last_snapshot).tensors.values(), arguments.tensors):
                return True
        return self._recorder.needs_planning(arguments)

    def _follow(self, arguments: Arguments, work: Callable[[], object]) -> object:
        """Run a call while following the user's code, and report what has changed since that was last done."""
        before = self._recorder.closure
        returned, now = self._recorder.follow(arguments, work)
        if before and before.key == now.key and isinstance(before.snapshot, ReachableState):
            changed = before.snapshot.difference(now.snapshot)
            self._explain(f"{changed} has changed between calls{self._policy.keep_it}")
        return returned

    def _count_replay(self) -> None:
        self._explain(None)
        self.cache.book(cache.REPLAY)
        self.replays += 1
        self._slow_calls = 0

    def _report_replay(self, entry: Entry, arguments: Arguments) -> None:
        executable = entry.recording.executable
        reporting.note_replay(self._name, hash(arguments.layout), executable.name, executable.costs, executable.extra)

    def _replay(self, entry: Entry, arguments: Arguments) -> object:
        self._count_replay()
        if isinstance(entry.recording, backward.Differentiable):
            again = functools.partial(
                self._run_again, entry, arguments, self.guard.last_version, torch.is_grad_enabled()
            )
            leaves = entry.recording(arguments.tensors, again)
        else:
            leaves = entry.recording(arguments.tensors)
        self._report_replay(entry, arguments)
        return results.unflatten(leaves, entry.structure, entry.layers, arguments.given)

    def _run_again(
        self, entry: Entry, arguments: Arguments, version: ModelVersion, had_grad: bool, inputs: Sequence[Tensor]
    ) -> list[object]:
        """Repeat a replayed call eagerly, for a backward pass that its recording cannot serve."""
        with torch.set_grad_enabled(had_grad):
            is_same = self.guard.look()[1] is version and (entry.closure is None or entry.closure.holds())
            if not is_same or signatures.settings() != arguments.settings:
                raise backward.changed_since()
            version.refusals[self._policy.refusal_key(arguments)] = _MAX_REFUSALS
            losses = [list(x._losses) for x in entry.layers]
            self._explain(
                "its backward pass is differentiated, is batched, or leaves out some of its results" + results.AS_ONE
            )
            try:
                others = dict(zip(map(id, arguments.tensors), inputs, strict=True))
                given = [others.get(id(x), x) for x in arguments.given]
                return results.flatten(self._eager(arguments.rebuilt(iter(inputs))), entry.layers, given)[0]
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
            setting = "" if self._policy.is_torchs else "jit_compile=False or "
            reporting.warn_once(
                f"{self._name} has run eagerly {_LONG} times, which is several times slower than a replay: "
                f"{self._reason}. The results are right. {setting}{VARIABLE}=off silences this."
            )


def is_large(state: Iterable[Tensor], arguments: Iterable[Tensor]) -> bool:
    """Whether a call is of real size, as far as can be told before it runs."""
    weights, batch = (sum(x.numel() for x in each if not is_lazy(x)) for each in (state, arguments))
    return weights >= _MANY_WEIGHTS or batch >= _LARGE_BATCH or weights * batch >= _MUCH_WORK


class Jitted(Replayed):
    """A function under `keras_dml.jit`. Its arrays and tensors go to the adapter even when it runs eagerly."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function, getattr(function, "__name__", type(function).__name__), function, lambda: True, JIT)

    def __call__(self, data: object) -> Any:
        return super().__call__(signatures.on_device(data))
