"""Measures the memory that some code needs, without running it."""

from keras_dml.compiler.graph import Instruction
from keras_dml.compiler.record.lazy import LazyTape
from keras_dml.operands import Role


class Meter(LazyTape):
    """A tape that notes, in bytes, the most that new tensors would hold at once, and the largest of them."""

    peak = largest = _bound = 0

    def _append(self, instruction: Instruction) -> None:
        super()._append(instruction)
        sizes = [x.buffer.bytes for x in instruction.writes if x.buffer.role is Role.TEMPORARY]
        self.largest = max([self.largest, *sizes])
        self._bound = self._bound + sum(sizes)
        if self._bound > 1.01 * self.peak:  # Counting at every operator would take quadratic time.
            live = {buffer for _, buffer in list(self._buffers.values()) if buffer.role is Role.TEMPORARY}
            self._bound = sum(buffer.bytes for buffer in live)
            self.peak = max(self.peak, self._bound)
