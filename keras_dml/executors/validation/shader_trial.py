"""Tries one shader of ours on made-up numbers, against what NumPy makes of its program."""

import logging
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import torch

from keras_dml import caches, engines
from keras_dml.compiler.graph import Graph, Instruction
from keras_dml.d3d12 import Refused
from keras_dml.executors.background import Work
from keras_dml.executors.command_list import programs
from keras_dml.executors.command_list.executor import CommandList
from keras_dml.executors.validation import crashes, made_up
from keras_dml.executors.validation.conditions import tuning_key
from keras_dml.kernels.ir.emulation import Emulator
from keras_dml.kernels.ir.program import FusedKernel
from keras_dml.operands import Buffer
from keras_dml.primitives import movement
from keras_dml.tensors import buffers, constants, memory

_log = logging.getLogger(__name__)
_KIND = "trials"
_passed: set[Hashable] = set()
_NOISY_RUNS = 4
_FLUSHED = 1e-30  # A GPU makes zero of subnormal numbers, and so of what is computed from them.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-3}


class Differs(Refused):
    """A kernel of a list gives wrong numbers."""


def is_close(found: np.ndarray, expected: np.ndarray, tolerance: float, slack: np.ndarray | float = 0.0) -> bool:
    """Whether they are equal but for rounding, which goes by an element's size and by the usual one."""
    sizes = np.abs(np.nan_to_num(expected, posinf=0, neginf=0))
    with np.errstate(invalid="ignore"):
        is_near = np.abs(found - expected) <= tolerance * (sizes + sizes.mean()) + slack + _FLUSHED
    return bool((is_near | (found == expected) | (np.isnan(found) & np.isnan(expected))).all())


def once(key: Hashable, trial: Work[None]) -> Work[None]:
    """A trial, unless it has passed in this run or an earlier one."""
    if key not in _passed and caches.read(_KIND, key) is None:
        yield from trial
        caches.write(_KIND, key, b"")
    _passed.add(key)


def run(each: Instruction) -> Work[None]:
    """Raise `Differs`, unless a kernel's shader gives the CPU's results."""
    assert isinstance(each.op, FusedKernel)
    driver = repr(tuning_key(each.writes[0].buffer.device))
    return once((driver, programs.shader_of(each.op.program).digest), _compare(each))


def _compare(each: Instruction) -> Work[None]:
    """Rounding can tip a comparison inside a shader, so it gets a second chance."""
    for seed in range(2):
        if ShaderTrial(each, seed).passes():
            return
        yield None
    _log.debug("This kernel gave wrong numbers:\n%s", Graph([], [each], []))
    raise Differs(f"they gave other numbers on this driver ({each.name})")


class ShaderTrial:
    """One run of a fused kernel, with a buffer of words for each of its views."""

    def __init__(self, each: Instruction, seed: int) -> None:
        assert isinstance(each.op, FusedKernel)
        self._program = each.op.program
        self._seed = seed
        self._originals = [x.buffer for x in (*each.args[0], *each.writes)]
        self._sizes = [-(-size // 4) for _, size in each.op.spans]  # In words.
        for is_signed in (True, False):  # Roots and logarithms of negative numbers would show nothing.
            periods = (made_up.period(x.dtype, x.size, [seed, at], is_signed) for at, x in enumerate(self._originals))
            self._periods = [x.view(torch.int32) for x in periods]
            self._stores = self._emulated(None)
            self._expected = [self._numbers(view, values) for view, _, values in self._stores]
            if all(np.isfinite(x).all() for x in self._expected):
                break

    def _emulated(self, noise: np.random.Generator | None) -> list[tuple[int, np.ndarray, np.ndarray]]:
        emulator = Emulator([x.numpy() for x in self._periods], self._seed, noise)
        return [store for loop in self._program.loops for store in emulator.stores(loop) if len(store[1])]

    def _stored_as(self, view: int) -> np.dtype:
        dtype = self._program.outputs[view - len(self._program.inputs)]
        return np.dtype(str(dtype).removeprefix("torch.").replace("bool", "uint8"))

    def _numbers(self, view: int, values: np.ndarray) -> np.ndarray:
        """What is stored in a view, as its buffer's numbers. A word may hold two of float16."""
        with np.errstate(all="ignore"):
            stored = values.astype(self._stored_as(view))
            are_halves = self._originals[view].dtype is torch.float16
            return (stored.view(np.float16) if are_halves else stored).astype(np.float64)

    def _read(self, view: int, buffer: Buffer, places: np.ndarray) -> np.ndarray:
        """Some of what the kernel has stored."""
        dtype = self._stored_as(view)
        words, parts = np.divmod(places, 4 // dtype.itemsize)
        if buffer.size <= made_up.PERIOD:
            found = memory.fetch(made_up.tensor(buffer.flat)).numpy()[words]
        else:
            chosen = constants.send(torch.from_numpy(words).int(), buffer.device)
            out = buffers.empty(words.shape, buffer.dtype, buffer.device)
            found = memory.fetch(movement.index_select(made_up.tensor(buffer.flat), 0, chosen, out=out)).numpy()
        return self._numbers(view, found.view(dtype).reshape(len(words), -1)[np.arange(len(words)), parts])

    def passes(self) -> bool:
        device = self._originals[0].device
        views = [made_up.repeating(*each, device) for each in zip(self._periods, self._sizes, strict=True)]
        count = len(self._program.inputs)
        written = [x.flat for x in views[count:]]
        kernel = FusedKernel(self._program, tuple((0, 4 * size) for size in self._sizes))
        alone = Instruction(kernel, ([x.flat for x in views[:count]], written), tuple(written))
        made = CommandList(Graph([], [alone], []))
        made.is_profiled = False
        with crashes.attempt(device, programs.SUSPECT, programs.shader_of(self._program).digest.hex(), kernel.name):
            made([])
        found = [self._read(view, views[view], places) for view, places, _ in self._stores]
        if engines.current().is_dry_run():
            return True
        return self._agree(found, [0.0] * len(found)) or self._agree(found, self._slack())

    def _agree(self, found: Sequence[np.ndarray], slack: Iterable[np.ndarray | float]) -> bool:
        tolerances = [TOLERANCES.get(self._originals[view].dtype, 0) for view, _, _ in self._stores]
        return all(map(is_close, found, self._expected, tolerances, slack))

    def _slack(self) -> list[np.ndarray]:
        """How far each result may be off where errors of rounding grow: several times as far as noise moves it."""
        noise = np.random.default_rng(0)
        runs = [[self._numbers(view, x) for view, _, x in self._emulated(noise)] for _ in range(_NOISY_RUNS)]
        with np.errstate(invalid="ignore"):
            return [8 * np.abs(np.stack(others) - x).max(0) for x, *others in zip(self._expected, *runs, strict=True)]
