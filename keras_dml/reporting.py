"""The fallback policy, and the account of what ran on the CPU. Importing this does not load torch."""

import contextlib
import dataclasses
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from keras_dml import environment

_POLICIES = ("warn", "silent", "error")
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


@dataclasses.dataclass
class Report:
    """What ran on the CPU, and how steps ran. Print it, or read its fields."""

    _rows: dict[tuple[str, str | None, str], Fallback] = dataclasses.field(default_factory=dict)
    #: Why a step runs eagerly, by "model_name.train_step" and the like.
    eager_steps: dict[str, str] = dataclasses.field(default_factory=dict)
    #: What last replayed a step: "fused list", "command list" or "python".
    executors: dict[str, str] = dataclasses.field(default_factory=dict)
    #: What that replay took.
    costs: dict[str, Costs] = dataclasses.field(default_factory=dict)

    @property
    def fallbacks(self) -> list[Fallback]:
        """The fallbacks, slowest first."""
        return sorted(self._rows.values(), key=lambda row: -row.seconds)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, ready for `json.dumps`."""
        steps: dict[str, Any] = {"eager_steps": dict(self.eager_steps), "executors": dict(self.executors)}
        steps["costs"] = {step: each._asdict() for step, each in self.costs.items()}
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
            lines.append(
                f"{step} is replayed by the {name} executor: {dispatches:,} dispatches, {size / 2**20:.1f} MiB."
            )
        return "\n".join(lines)


def aligned(table: Sequence[Sequence[str]], text_columns: int = sys.maxsize) -> list[str]:
    """A table's lines. The first `text_columns` are aligned to the left, and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    styles = [f"{'<' if at < text_columns else '>'}{width}" for at, width in enumerate(widths)]
    return ["  ".join(map(format, row, styles)).rstrip() for row in table]


_lock = threading.Lock()
_total = Report()
_open = [_total]
_policy: str | None = None
_warned: set[str] = set()


def report(reset: bool = False) -> Report:
    """Every fallback since the program began, or since the last `reset=True`."""
    with _lock:
        rows = {key: dataclasses.replace(row) for key, row in _total._rows.items()}
        copy = Report(rows, dict(_total.eager_steps), dict(_total.executors), dict(_total.costs))
        if reset:
            for each in (_total._rows, _total.eager_steps, _total.executors, _total.costs):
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


def note_replay(step: str, executor: str, dispatches: int, size: int) -> None:
    with _lock:
        for each in _open:
            each.executors[step] = executor
            each.costs[step] = Costs(dispatches, size)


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


def frames() -> Iterator[FrameType]:
    """This thread's stack, innermost first, and then the main thread's: autograd's threads work on its behalf."""
    frame: FrameType | None
    for frame in (sys._getframe(1), sys._current_frames().get(threading.main_thread().ident or 0)):
        while frame is not None:
            yield frame
            frame = frame.f_back
