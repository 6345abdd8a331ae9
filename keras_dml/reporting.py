"""The fallback policy, and the account of what ran on the CPU. Importing this does not load torch."""

import collections
import contextlib
import dataclasses
import math
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from keras_dml import environment

_POLICIES = ("warn", "silent", "error")
_MANY_BATCHES = 20
_LIBRARIES = ("keras_dml", "keras", "torch", "torchvision", "numpy", "contextlib", "functools")


class FallbackWarning(UserWarning):
    """An operator ran on the CPU."""


class FallbackError(RuntimeError):
    """An operator had to run on the CPU, and the policy is "error"."""


@dataclasses.dataclass
class Fallback:
    """The calls of one operator that ran on the CPU, for one layer and one reason."""

    operator: str
    layer: str | None
    reason: str
    calls: int = 0
    bytes: int = 0
    seconds: float = 0.0


class Costs(NamedTuple):
    """What one replay of a step takes."""

    dispatches: int
    bytes: int  # Its temporaries, at their peak.


class Batches(NamedTuple):
    """How many calls of a step there have been, and how many of them were replays."""

    replayed: int = 0
    total: int = 0


@dataclasses.dataclass
class Report:
    """What ran on the CPU, and how steps ran. Print it, or read its fields."""

    _rows: dict[tuple[str, str | None, str], Fallback] = dataclasses.field(default_factory=dict)
    #: Why a step runs eagerly, by "model_name.train_step" and the like.
    eager_steps: dict[str, str] = dataclasses.field(default_factory=dict)
    #: What last replayed a step's usual batch: "fused list", "command list" or "python".
    executors: dict[str, str] = dataclasses.field(default_factory=dict)
    #: What that replay took.
    costs: dict[str, Costs] = dataclasses.field(default_factory=dict)
    #: For a step that does not fit as it is: the work that it repeats to save memory, as a share of its own.
    recomputed: dict[str, float] = dataclasses.field(default_factory=dict)
    #: How many of a step's calls were replays.
    batches: dict[str, Batches] = dataclasses.field(default_factory=dict)
    #: How far the compiler is, in percent, while it works between the steps.
    compiling: int | None = None
    _shapes: dict[str, collections.Counter[int]] = dataclasses.field(default_factory=dict)  # The replays of each.

    @property
    def fallbacks(self) -> list[Fallback]:
        """The fallbacks, slowest first."""
        return sorted(self._rows.values(), key=lambda row: -row.seconds)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, ready for `json.dumps`."""
        steps: dict[str, Any] = {"eager_steps": dict(self.eager_steps), "executors": dict(self.executors)}
        steps["costs"] = {step: each._asdict() for step, each in self.costs.items()}
        steps["recomputed"] = dict(self.recomputed)
        steps["batches"] = {step: self.batches[step]._asdict() for step in self.executors}
        steps["compiling"] = self.compiling
        return {"fallbacks": [dataclasses.asdict(row) for row in self.fallbacks], **steps}

    def __repr__(self) -> str:
        table = [("Operator on the CPU", "Calls", "Bytes", "ms", "Layer", "Why")] + [
            (row.operator, f"{row.calls:,}", f"{row.bytes:,}", f"{row.seconds * 1e3:.1f}", row.layer or "-", row.reason)
            for row in self.fallbacks
        ]
        lines = aligned(table) if self._rows else ["Nothing ran on the CPU fallback."]
        lines += [f"{step} runs eagerly: {reason}." for step, reason in self.eager_steps.items()]
        for step, name in self.executors.items():
            dispatches, size = self.costs[step]
            replayed, total = self.batches[step]
            lines.append(
                f"{step} is replayed by the {name} executor: {dispatches:,} dispatches, {size / 2**20:.1f} MiB. "
                f"{replayed:,} of {total:,} batches ({replayed / total:.0%}) were replayed."
            )
            if extra := self.recomputed.get(step):
                cost = f"about {max(extra, 0.01):.0%} more work"
                lines.append(f"  To fit the adapter's memory it recomputes some results: {cost}, and the same numbers.")
            if total >= _MANY_BATCHES and 2 * replayed < total and step not in self.eager_steps:
                lines.append("  The others had new shapes, or met a changed model. Pad batches to a few sizes.")
        if self.compiling is not None:
            lines.append(f"Steps are slower while keras-dml compiles: {self.compiling}% is done.")
        return "\n".join(lines)


def aligned(table: Sequence[Sequence[str]], text_columns: int = sys.maxsize) -> list[str]:
    """A table's lines. The first `text_columns` are aligned to the left, and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    styles = [f"{'<' if at < text_columns else '>'}{width}" for at, width in enumerate(widths)]
    return ["  ".join(map(format, row, styles)).rstrip() for row in table]


@dataclasses.dataclass
class _Progress:
    """What the user has seen of the compiler."""

    due: float = 0.0  # When it will have taken long.
    shown: float = -math.inf  # When a progress bar last looked.
    is_told: bool = False


_PATIENCE = 5.0  # In seconds.
_progress = _Progress()
_lock = threading.Lock()
_total = Report()
_open = [_total]
_policy: str | None = None
_warned: set[str] = set()


def report(reset: bool = False) -> Report:
    """Every fallback since the program began, or since the last `reset=True`."""
    with _lock:
        rows = {key: dataclasses.replace(row) for key, row in _total._rows.items()}
        copy = Report(
            rows,
            dict(_total.eager_steps),
            dict(_total.executors),
            dict(_total.costs),
            dict(_total.recomputed),
            dict(_total.batches),
            _total.compiling,
        )
        if reset:
            for each in (
                _total._rows,
                _total.eager_steps,
                _total.executors,
                _total.costs,
                _total.recomputed,
                _total.batches,
                _total._shapes,
            ):
                each.clear()
    return copy


@contextlib.contextmanager
def track() -> Iterator[Report]:
    """A report of the fallbacks, on any thread, inside a `with` block."""
    tracked = Report()
    with _lock:
        _open.append(tracked)
    try:
        yield tracked
    finally:
        with _lock:
            _open[:] = [each for each in _open if each is not tracked]


def set_fallback(policy: str | None) -> None:
    """When an operator needs the CPU: "warn" once, be "silent", or "error". None returns to KERAS_DML_FALLBACK."""
    global _policy
    _policy = None if policy is None else _parse(policy, "set_fallback")


def policy() -> str:
    text = environment.read("KERAS_DML_FALLBACK")
    return _policy or _parse(text or "warn", "KERAS_DML_FALLBACK")


def _parse(text: str, source: str) -> str:
    if (choice := environment.unquote(str(text)).lower()) not in _POLICIES:
        raise ValueError(f"{source} must be 'warn', 'silent' or 'error', not {text!r}.")
    return choice


def add(operator: str, layer: str | None, reason: str, size: int, seconds: float) -> None:
    with _lock:
        for each in _open:
            row = each._rows.setdefault((operator, layer, reason), Fallback(operator, layer, reason))
            row.calls += 1
            row.bytes += size
            row.seconds += seconds


def announce(operator: str, layer: str | None, reason: str) -> None:
    """Apply the policy to a fallback: raise, warn once, or do nothing."""
    where = f" in layer {layer}" if layer else ""
    if policy() == "error":
        raise FallbackError(
            f"{operator}{where} needs the CPU: {reason}. To allow that, set KERAS_DML_FALLBACK=warn "
            "or call keras_dml.set_fallback('warn')."
        )
    if policy() == "warn":
        message = f"{operator}{where} runs on the CPU: {reason}. The result is right; keras_dml.report() has the cost."
        warn_once(message, FallbackWarning, operator.partition(".")[0])


def note_eager(step: str, reason: str | None) -> None:
    """Note why a step runs eagerly. None takes the reason back, once the step has been recorded."""
    with _lock:
        for each in _open:
            each.eager_steps.pop(step, None)
            each.eager_steps.update({step: reason} if reason else {})


def note_call(step: str, is_replayed: bool) -> None:
    with _lock:
        for each in _open:
            _count(each, step, is_replayed)


def _count(report: Report, step: str, is_replayed: bool) -> None:
    replayed, total = report.batches.get(step, (0, 0))
    report.batches[step] = Batches(replayed + is_replayed, total + 1)


def note_replay(step: str, shapes: int, executor: str, costs: tuple[int, int], extra: float) -> None:
    """Count a replay. `shapes` stands for those of its batch, and the report describes the commonest."""
    with _lock:
        for each in _open:
            _count(each, step, True)
            counts = each._shapes.setdefault(step, collections.Counter())
            counts[shapes] += 1
            if counts[shapes] == max(counts.values()):
                each.executors[step] = executor
                each.costs[step] = Costs(*costs)
                each.recomputed.pop(step, None)
                each.recomputed.update({step: extra} if extra else {})


def note_compiling(percent: float | None, is_blocking: bool = False) -> None:
    """Note how far the compiler is, or None once it is done. If that takes long and no bar shows it, say so once."""
    now = time.monotonic()
    with _lock:
        if percent is None or _total.compiling is None:
            _progress.due = now + _PATIENCE
        for each in _open:
            each.compiling = None if percent is None else int(percent)
    is_unseen = is_blocking or now > _progress.shown + _PATIENCE
    if now > _progress.due and is_unseen and not _progress.is_told and sys.stderr and not environment.is_quiet():
        _progress.is_told = True
        meanwhile = "Later runs will not wait so long" if is_blocking else "Steps are slower until it is done"
        print(f"\nkeras-dml is compiling ({percent:.0f}%). {meanwhile}.", file=sys.stderr)


def is_compiling() -> bool:
    return _total.compiling is not None


def progress_for_bar() -> int | None:
    """`Report.compiling`, for a progress bar that is about to show it."""
    _progress.shown = time.monotonic()
    return _total.compiling


def warn_once(message: str, category: type[Warning] = UserWarning, key: str | None = None) -> None:
    """Warn at the line of the user's code that led here."""
    if (key or message) in _warned:
        return
    _warned.add(key or message)
    if (frame := users_frame()) is None:
        warnings.warn(message, category, stacklevel=2)
    else:
        module = frame.f_globals.get("__name__", Path(frame.f_code.co_filename).stem)
        warnings.warn_explicit(message, category, frame.f_code.co_filename, frame.f_lineno, module)


def users_frame() -> FrameType | None:
    return next((x for x in frames() if x.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES), None)


def users_place() -> str:
    """The user's file and line, in brackets, to follow the words of a reason. It is empty if there is none."""
    frame = users_frame()
    return f" ({frame.f_code.co_filename}:{frame.f_lineno})" if frame else ""


def frames() -> Iterator[FrameType]:
    """This thread's stack, innermost first, and then the main thread's: autograd's threads work on its behalf."""
    frame: FrameType | None
    for frame in (sys._getframe(1), sys._current_frames().get(threading.main_thread().ident or 0)):
        while frame is not None:
            yield frame
            frame = frame.f_back
