"""Records one call of a function, and refuses the recording if the call does more than a replay would."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from keras_dml.compiler import equality
from keras_dml.compiler.executable import Executable
from keras_dml.compiler.graph import Graph
from keras_dml.compiler.record import tracing
from keras_dml.compiler.record.gradients import tracing_grad
from keras_dml.compiler.record.lazy import LazyTape
from keras_dml.compiler.record.recording import KEEPS_A_TENSOR, Attempt, must_gate, record
from keras_dml.compiler.record.tape import Tape
from keras_dml.executors import fitting, tiered
from keras_dml.executors.command_list import arena
from keras_dml.jit import framework, results, signatures
from keras_dml.jit.cache import Entry, RecordingCache
from keras_dml.jit.guards import Guard, ModelVersion, Snapshot
from keras_dml.jit.policy import Policy
from keras_dml.jit.signatures import Arguments
from keras_dml.jit.user_code.reach import ClosureGuard, ReachableModels, ReachableState
from keras_dml.jit.user_code.trace import Trace
from keras_dml.runtime import native
from keras_dml.tensors import wrappers
from keras_dml.torch_compat import pytree

Result = TypeVar("Result")
_RESULTS = (Tensor, int, float, str, type(None), results.Given)
_COUNTS_ON_THE_HOST = "its torch optimizer or scheduler counts on the host; use capturable=True, and schedule outside"


class _CallState(threading.local):
    def __init__(self) -> None:
        self.is_inside = False  # What a replayed function calls is a part of it, and is not recorded alone.
        self.cleared: set[int] = set()  # The ids of the layers whose losses the last recorded call has cleared.


thread = _CallState()


class _Observed(NamedTuple):
    """What the guards see at one moment."""

    model: Snapshot
    version: ModelVersion
    closure: ClosureGuard | None
    reach: Snapshot  # The closure's snapshot if the user's code is followed, and otherwise the model's.


class Recorder:
    """Follows and records the calls of one function, and puts the recordings in its cache."""

    def __init__(self, guard: Guard, policy: Policy, recordings: RecordingCache) -> None:
        self._guard = guard
        self._policy = policy
        self._cache = recordings
        self.closure: ClosureGuard | None = None  # What the user's code reached when it was last followed.
        self.was_rejected = False  # Whether the engine has turned down one of its kernels, which only running shows.
        self.interruption: str | None = None  # Why its last traced call went on eagerly, if it then ran out of memory.
        self._bytes_an_element = 0.0  # The most temporaries that a call has had, for each element of its arguments.

    def known_closure(self, arguments: Arguments, version: ModelVersion) -> ClosureGuard | None:
        """What the user's code reached when it was last followed, if that is still the same."""
        closure = self.closure
        return closure if closure and closure.key == (arguments.objects, version) and closure.holds() else None

    def follow(self, arguments: Arguments, work: Callable[[], Result]) -> tuple[Result, ClosureGuard]:
        """Do the work, and find what the user's code in it can reach."""
        with (trace := Trace()).running():
            result = work()
        snapshot, version = self._guard.look()
        reach = ReachableState([self._guard.root, *(x.value for x in arguments.objects)], trace, snapshot)
        guarded = ReachableModels(reach) if self._policy.guards_only_models else reach
        self.closure = closure = ClosureGuard((arguments.objects, version), guarded)
        return result, closure

    def refuse_early(self, arguments: Arguments, closure: ClosureGuard | None) -> str | None:
        """Refuse, before it runs, a call whose closure or arguments cannot be guarded. Gives the reason."""
        _, version, _, reach = self._observe(closure)
        earlier = self._cache.entries.get((arguments.signature, version))
        reason = self._policy.obstacle(reach) if closure else None
        if isinstance(reach, ReachableState) and reach.obstacle:
            reason = reach.obstacle + self._policy.or_else
        if any(id(x) in reach.tensors or (earlier and id(x) in earlier.reachable) for x in arguments.tensors):
            reason = reason or "one of its arguments is a tensor that it also reaches in another way; pass a clone()"
        if reason:
            version.refusals[self._policy.refusal_key(arguments)] += 1
            self.closure = None
        return reason

    def record(
        self, run: Callable[[Snapshot], object], arguments: Arguments, closure: ClosureGuard | None, is_gated: bool
    ) -> tuple[object, str | None]:
        """Record `run`, which is given the model's snapshot. Gives its results, and the reason if it was refused.

        `is_gated` says that its replays are likely to follow a check, and so should not have to settle one. If there
        is a recording already and the graph is the same, what has been compiled for it is kept.
        """
        tiered.choice()  # A mistake in it shows before the step has run.
        before = self._observe(closure)
        earlier = self._cache.entries.get((arguments.signature, before.version))
        layers = before.reach.layers
        had_losses = [(layer, bool(layer._losses)) for layer in layers if closure]
        structures = []

        def step(_: Sequence[Tensor]) -> list[object]:
            leaves, structure = results.flatten(run(before.model), layers, arguments.given)
            structures.append(structure)
            return leaves

        def lower(graph: Graph) -> Executable:
            if earlier and earlier.is_lazy and equality.are_same(earlier.graph, graph):
                return earlier.recording.executable
            self._measure(graph, arguments)
            return tiered.compile(graph, self._cache.usualness(arguments.signature))

        is_gated = is_gated or must_gate(arguments.tensors)
        with self._taping(arguments, is_gated, bool(before.reach.user_code), earlier) as tape:
            attempt, after = self._attempt(step, arguments, before, tape)
            returned = results.unflatten(attempt.results, structures[0], layers, arguments.given)
            key = arguments.signature, after.version
            self._cache.saw(key)
            if self._policy.is_call:
                recording = results.finish_call(attempt, after.closure.snapshot.trace if after.closure else None, lower)
            else:
                recording = attempt.finish(lower)
            if isinstance(recording, str):
                kind = self._policy.refusal_key(arguments)
                after.version.refusals[kind] = before.version.refusals[kind] + 1
                self._cache.entries.pop(key, None)
                return returned, recording
            is_lazy = isinstance(tape, LazyTape) and tape.run_by(recording.executable, attempt.graph)
        entry = Entry(
            recording,
            attempt.graph,
            is_lazy,
            structures[0],
            layers,
            after.model,
            after.closure,
            reachable=after.reach.tensors | {id(x): x for x in attempt.tape.state()},
            suspects=_suspects(arguments, before, after, earlier),
            had_losses=[(layer, had) for layer, had in had_losses if id(layer) not in thread.cleared],
        )
        self._cache.add(key, entry)
        return returned, None

    def trace(self, work: Callable[[], Result], arguments: Arguments, has_user_code: bool) -> Result:
        """Run a call that is not to be recorded from a trace of it, all at once."""
        with self._taping(arguments, must_gate(arguments.tensors), has_user_code, None, makes_state=True) as tape:
            for x in arguments.tensors:
                tape.add_input(x)
            with tracing_grad():
                return pytree.tree_map(tape.views.released, tracing.traced(tape, work))

    @contextlib.contextmanager
    def _taping(
        self,
        arguments: Arguments,
        is_gated: bool,
        has_user_code: bool,
        earlier: Entry | None,
        makes_state: bool = False,
    ) -> Iterator[Tape]:
        """A block with a tape, at whose end all of its kernels have run."""
        if not self.may_be_lazy(arguments):
            arena.make_room(arguments.device, earlier and earlier.recording.executable.costs[1])
            yield Tape(is_gated)
            return

        def run_once(graph: Graph) -> Sequence[Tensor]:
            self._measure(graph, arguments)
            return tiered.run_once(graph)

        tape = LazyTape(run_once, is_gated, makes_state, has_user_code)
        self.interruption = None
        try:
            tape.begin()
            yield tape
        except BaseException as error:
            is_full = isinstance(error, torch.OutOfMemoryError)
            self.interruption = tape.refusal if is_full else None
            # The user's code may count on what it has written so far.
            is_dropped = not has_user_code and (is_full or isinstance(error, KeyboardInterrupt))
            end = tape.abandon if is_dropped else tape.finish
            with contextlib.suppress(torch.OutOfMemoryError):  # It would hide the cause.
                end()
            raise
        finally:
            tape.finish()

    def _measure(self, graph: Graph, arguments: Arguments) -> None:
        self._bytes_an_element = max(self._bytes_an_element, fitting.peak(graph) / _elements(arguments))

    def needs_planning(self, arguments: Arguments) -> bool:
        """Whether a call would probably run out of memory if it ran eagerly, going by those that have been traced."""
        return not fitting.fits_eagerly(arguments.device, self._bytes_an_element * _elements(arguments))

    def may_be_lazy(self, arguments: Arguments) -> bool:
        """Whether a call can be traced without running. A direct one mostly keeps its tensors for a backward pass."""
        is_plain = not any(map(wrappers.is_offset, arguments.tensors))
        return is_plain and not self.was_rejected and not self._policy.waits_until_hot

    def _observe(self, closure: ClosureGuard | None) -> _Observed:
        model, version = self._guard.look()
        return _Observed(model, version, closure, closure.snapshot if closure else model)

    def _attempt(
        self, step: Callable[[Sequence[Tensor]], list[object]], arguments: Arguments, before: _Observed, tape: Tape
    ) -> tuple[Attempt, _Observed]:
        """Run the step while it is recorded, and note on its tape every reason to refuse it."""
        thread.cleared = set()
        optimizers = Snapshot(tuple(before.reach.torch_optimizers))
        known = [x for x in before.reach.tensors.values() if native.is_dml(x)]
        has_user_code = bool(before.reach.user_code or before.closure)
        work = functools.partial(record, step, arguments.tensors, known, has_user_code, tape)
        attempt, closure = self.follow(arguments, work) if before.closure else (work(), None)
        after = self._observe(closure)
        if not optimizers.holds():
            attempt.tape.refuse(_COUNTS_ON_THE_HOST)
        for reason in _effects(attempt, arguments, before, after):
            attempt.tape.refuse(reason)
        if self._policy.mode == "auto" and (change := _change(before, after, self._policy)):
            attempt.tape.refuse(f"it changes {change}")
        return attempt, after


def _elements(arguments: Arguments) -> int:
    return 1 + sum(x.numel() for x in arguments.tensors)


def _effects(attempt: Attempt, arguments: Arguments, before: _Observed, after: _Observed) -> Iterator[str]:
    """What a recorded call has done that a replay would not, whatever its `jit_compile`."""
    tensors = before.reach.tensors | after.reach.tensors
    if any(attempt.tape.has_touched(tensors[key]) for key in before.reach.tensors.keys() ^ after.reach.tensors.keys()):
        yield KEEPS_A_TENSOR
    if not all(isinstance(x, (*_RESULTS, *framework.current.variables)) for x in attempt.results):
        yield "it returns more than tensors and numbers; return only those"
    if not arguments.are_unchanged():
        yield "it changes its arguments: a list, a dictionary, or a tensor's attributes or hooks; change a copy"
    if signatures.settings() != arguments.settings:
        yield "it changes a setting of Keras's or torch's; set that before the step"
    if before.closure and after.closure and not before.closure.snapshot.trace.covers(after.closure.snapshot.trace):
        yield "it takes other branches from step to step; pass what decides as an argument, or choose with where()"


def _change(before: _Observed, after: _Observed, policy: Policy) -> str | None:
    """The state in Python that a recorded call has changed, if any."""
    if after.version is before.version and (before.closure is None or before.closure.holds()):
        return None
    if isinstance(before.reach, ReachableState):
        return before.reach.difference(before.reach.renewed()) + policy.or_else
    return "the attributes of its layers" + policy.keep_it


def _suspects(
    arguments: Arguments, before: _Observed, after: _Observed, earlier: Entry | None
) -> dict[int, weakref.ref[Tensor]]:
    """The arguments, by their places, that code which was not followed may also have reached in another way."""
    is_all_seen = after.closure.snapshot.is_complete if after.closure else not before.reach.user_code
    if is_all_seen:
        return {}
    return {at: weakref.ref(x) for at, x in enumerate(arguments.tensors) if earlier is None or earlier.may_reach(x)}
