"""The time that replayed steps spend in each kernel, by the GPU's clock. Importing this does not load torch."""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from keras_dml import reporting

_SHOWN = 12


@dataclasses.dataclass
class KernelTime:
    """The calls of one operator on one set of shapes. `bytes` is what their operands and results hold."""

    operator: str
    shapes: str
    calls: int = 0
    bytes: int = 0
    seconds: float = 0.0


@dataclasses.dataclass(eq=False)
class Profile:
    """The time by kernel, as totals over `steps`. Print it, or read its fields."""

    steps: int = 0
    _rows: dict[tuple[str, str], KernelTime] = dataclasses.field(default_factory=dict)

    @property
    def kernels(self) -> list[KernelTime]:
        """The kernels, slowest first."""
        return sorted(self._rows.values(), key=lambda row: -row.seconds)

    def to_dict(self) -> dict[str, Any]:
        """The profile as plain data, ready for `json.dumps`."""
        return {"steps": self.steps, "kernels": [dataclasses.asdict(row) for row in self.kernels]}

    def __repr__(self) -> str:
        if not self.steps:
            return "No step ran from a command list, so no kernel was timed. keras_dml.report() says how steps ran."
        by_operator = collections.defaultdict(list)
        for row in self.kernels:
            by_operator[row.operator].append(row)
        groups = sorted(by_operator.items(), key=lambda group: -sum(row.seconds for row in group[1]))
        operators = [(*self._figures(rows), name) for name, rows in groups[:_SHOWN]]
        kernels = [(*self._figures([row]), f"{row.operator}: {row.shapes}") for row in self.kernels[:_SHOWN]]
        heading = ("ms", "Share", "Calls", "GB/s")
        total = (*self._figures(self.kernels), "all")
        table = [(*heading, "Operator"), total, *operators, ("",) * 5, (*heading, "The slowest kernels"), *kernels]
        return "\n".join([f"For each step, as the mean of {self.steps}:", *reporting.aligned(table)])

    def _figures(self, rows: list[KernelTime]) -> tuple[str, ...]:
        seconds, total = (sum(row.seconds for row in each) or 1e-12 for each in (rows, self._rows.values()))
        calls = sum(row.calls for row in rows) / self.steps
        speed = sum(row.bytes for row in rows) / seconds
        return f"{seconds * 1e3 / self.steps:.2f}", f"{seconds / total:.0%}", f"{calls:,.0f}", f"{speed / 1e9:,.1f}"


_lock = threading.Lock()
_open: list[Profile] = []


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """The time by kernel of the steps that are replayed, on any thread, inside a `with` block. It slows them."""
    _open.append(found := Profile())
    try:
        yield found
    finally:
        _open.remove(found)


def is_on() -> bool:
    return bool(_open)


def add(step: Iterable[tuple[str, str, int, float]]) -> None:
    """Add one step's kernels to the open profiles, each as its operator, shapes, bytes and seconds."""
    kernels = list(step)
    with _lock:
        for each in list(_open):
            each.steps += 1
            for operator, shapes, size, seconds in kernels:
                row = each._rows.setdefault((operator, shapes), KernelTime(operator, shapes))
                row.calls += 1
                row.bytes += size
                row.seconds += seconds
