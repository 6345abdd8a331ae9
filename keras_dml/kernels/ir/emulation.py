"""Computes some of a program's stores with NumPy, so that the CPU can judge its shader."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from keras_dml.kernels.ir import expressions, indices
from keras_dml.kernels.ir.nodes import REDUCTIONS, Node, Op, walk
from keras_dml.kernels.ir.program import Loop, Matmul, accumulator

Values = dict[Node, np.ndarray]  # Each has a row for each sample, and a column for each term of a sum.
_TERMS = 1 << 15  # For all the samples of a loop.
_FEWEST = 4
_MOST = 256


def _erf(x: np.ndarray) -> np.ndarray:
    return torch.from_numpy(np.array(x)).erf().numpy()


def _half_bits(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float16).view(np.uint16).astype(np.int64)


def _word(x: np.ndarray) -> np.ndarray:
    return x.astype(np.int32).astype(np.int64)


_FUNCTIONS: dict[Op, Callable[..., np.ndarray]] = {
    **{Op(name): getattr(np, name) for name in ("add", "abs", "floor", "ceil", "sqrt", "exp", "log", "sin", "cos")},
    **{Op(name): getattr(np, name) for name in ("tanh", "isnan", "isinf", "signbit", "where")},
    **{op: getattr(np, op.value) for op in Op if op.value.startswith(("logical", "bitwise"))},
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.PRODUCT: np.multiply,
    Op.MULTIPLY_ADD: lambda a, b, c: a.astype(np.float64) * b + c,
    Op.DIV: lambda a, b: a / b if a.dtype.kind == "f" else np.trunc(a / b),
    Op.REMAINDER: np.remainder,
    Op.NEG: lambda x: 0 - x,
    Op.SGN: lambda x: (x > 0) * 1 - (x < 0),
    Op.MAXIMUM: np.fmax,
    Op.MINIMUM: np.fmin,
    Op.ROUND: np.rint,
    Op.SIGMOID: lambda x: 1 / (1 + np.exp(-x)),
    Op.ERF: _erf,
    Op.GELU: lambda x: x * (_erf(x * math.sqrt(0.5)) + 1) / 2,
    Op.EQ: np.equal,
    Op.GT: np.greater,
    Op.GE: np.greater_equal,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.TO_FLOAT: np.asarray,
    Op.TO_INTEGER: np.trunc,
    Op.ROUND_TO_HALF: lambda x: x.astype(np.float16),
    Op.OVERFLOWING: lambda x: np.where(abs(x) == 65504, x * np.inf, x),
    Op.QUOTIENT: np.divide,
    Op.ANY_QUOTIENT: np.divide,
    Op.ANGLE: lambda x: x - np.rint(x / math.tau).astype(np.float64) * math.tau,
    Op.BYTE_OF: lambda word, part: word >> 8 * part & 0xFF,
    Op.SIGNED_BYTE_OF: lambda word, part: (word >> 8 * part & 0xFF ^ 0x80) - 0x80,
    Op.NIBBLE_OF: lambda word, part: word >> 4 * part & 0xF,
    Op.SIGNED_NIBBLE_OF: lambda word, part: (word >> 4 * part & 0xF ^ 8) - 8,
    Op.HALF_OF: lambda word, part: (word >> 16 * part & 0xFFFF).astype(np.uint16).view(np.float16),
    Op.HALVES_TO_WORD: lambda low, high: _half_bits(low) | _half_bits(high) << 16,
}
_REDUCERS: dict[Op, np.ufunc] = {Op.REDUCE_ADD: np.add, Op.REDUCE_MUL: np.multiply, Op.REDUCE_MAXIMUM: np.fmax}
# How far a GPU's result may be from these: relative to its size, and besides that.
_ROUNDING = 2.0**-21
_ERRORS = {
    **dict.fromkeys((Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.QUOTIENT, Op.ANY_QUOTIENT, Op.SQRT), (_ROUNDING, 0.0)),
    **dict.fromkeys((Op.PRODUCT, Op.MULTIPLY_ADD), (_ROUNDING, 0.0)),
    **dict.fromkeys((Op.EXP, Op.SIGMOID), (4 * _ROUNDING, 0.0)),
    **dict.fromkeys((Op.LOG, Op.TANH, Op.ERF, Op.GELU, Op.ANGLE), (4 * _ROUNDING, 4 * _ROUNDING)),
    **dict.fromkeys((Op.SIN, Op.COS), (0.0, 8e-4)),
    **dict.fromkeys((Op.REDUCE_ADD, Op.REDUCE_MUL, Op.REDUCE_SQUARES, Op.ACCUMULATOR), (16 * _ROUNDING, 0.0)),
    Op.ROUND_TO_HALF: (2.0**-11, 0.0),
}


class Emulator:
    """Evaluates a loop's expressions for some of its elements. Each of `views` repeats for all of its 32-bit words."""

    def __init__(
        self, views: Sequence[np.ndarray], seed: int, noise: np.random.Generator | None = None, stray: int = 0
    ) -> None:
        """The seed chooses the elements. With `noise`, each inexact result is off by as much as a GPU's may be.

        An index that is out of its range counts as `stray`: 0 for the first, or -1 for the last.
        """
        self._stray = stray
        self._views = views
        self._choosing = np.random.default_rng(seed)
        self._noise = noise

    def stores(self, loop: Loop | Matmul) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """For each of its stores: the view, some addresses, and their values. The first and last are among them."""
        with np.errstate(all="ignore"):
            if isinstance(loop, Matmul):
                values = self._products(loop)
                kept = self._computed(loop.condition, values) != 0
            else:
                values = self._chosen([indices.variable("i", loop.size)], loop.plan.extent if loop.plan else 1)
                kept = np.ones((1, 1), bool)
            given = dict(values)
            stores = []
            for x in loop.stores:
                roots = (self._computed(root, values) for root in (x.address, x.value))
                chosen, places, numbers = np.broadcast_arrays(kept & self._is_defined(x.value, given), *roots)
                stores.append((x.view, places[chosen], numbers[chosen]))
            return stores

    def _is_defined(self, root: Node, given: Values) -> np.ndarray:
        """Where a value does not rest on an index out of its range. A sum that is stored ahead of its guard may."""
        if not any(x.op is Op.WITHIN for x in walk([root], given)):
            return np.ones((1, 1), bool)
        first, second = (Emulator(self._views, 0, stray=stray)._computed(root, dict(given)) for stray in (0, -1))
        return (first == second) | (first != first) & (second != second)

    def _chosen(self, variables: Sequence[Node], terms: int) -> Values:
        count = min(max(_TERMS // terms, _FEWEST), _MOST)
        last = [x.max_value for x in variables]
        rows = np.vstack(
            [np.zeros(len(last), np.int64), last, self._choosing.integers(np.add(last, 1), size=(count - 2, len(last)))]
        )
        return {x: rows[:, [at]] for at, x in enumerate(variables) if x.op is Op.VARIABLE}

    def _products(self, matmul: Matmul) -> Values:
        """Samples of a matmul's results, as its epilogue sees them."""
        b, m, n, _ = matmul.sizes.variables
        columns = matmul.sizes._replace(n=matmul.sizes.n // matmul.width).variables[2]
        values = self._chosen([b, m, columns], matmul.sizes.k * matmul.width)
        for number, total in enumerate(map(accumulator, range(matmul.width))):
            own = {x: values[x] for x in (b, m) if x in values}
            own[n] = values.get(columns, np.zeros((1, 1), np.int64)) * matmul.width + number
            if n.op is not Op.VARIABLE:
                del own[n]
            left, right = (self._computed(x, own) for x in matmul.operands)
            terms = left * right
            sums = _reduced(np.add, terms, matmul.sizes.k)
            if matmul.packed and self._noise:
                sums = sums + self._noise.choice([-1, 1], sums.shape) * _error_in_half(terms, matmul)
            values[total] = self._rounded(total, sums)
        return values

    def _computed(self, root: Node, values: Values) -> np.ndarray:
        for node in walk([root], values):
            values[node] = self._rounded(node, self._value(node, [values[x] for x in node.args]))
        return values[root]

    def _rounded(self, node: Node, x: Any) -> np.ndarray:
        if not node.is_float:
            return np.asarray(x, np.int64) if node.max_value >= 0 else _word(np.asarray(x, np.int64))
        if self._noise and node.op in _ERRORS:
            relative, absolute = _ERRORS[node.op]
            x = x * (1 + relative * self._noise.uniform(-1, 1, x.shape)) + absolute * self._noise.uniform(
                -1, 1, x.shape
            )
        return np.asarray(x, np.float32)

    def _value(self, node: Node, args: list[np.ndarray]) -> Any:
        op = node.op
        params = node.params
        if op is Op.VARIABLE:  # That of a sum.
            return np.arange(params[0])[None]
        if op is Op.LITERAL:
            return np.full((1, 1), expressions.value_of(node))
        if op is Op.LOAD:
            words = self._views[node.view].take(args[0] % len(self._views[node.view]))
            return words.view(np.float32) if node.is_float else words
        if op is Op.AFFINE:
            return functools.reduce(np.add, map(np.multiply, args, params[1:]), np.full((1, 1), params[0]))
        if op is Op.DIV_MOD:
            return args[0] // params[0] % params[1]
        if op is Op.WITHIN:
            index = args[0] - params[0]
            return np.where((index >= 0) & (index < params[1]), index, self._stray % params[1])
        if op is Op.INSIDE:
            return (params[0] <= args[0]) & (args[0] < sum(params))
        if op is Op.FLIPPED:
            return params[0] - 1 - args[0]
        if op is Op.POSITION:
            return np.clip(args[0] + params[0] * (args[0] < 0), 0, params[0] - 1)
        if op is Op.REDUCE_SQUARES:
            terms = np.hstack(np.broadcast_arrays(*args))
            return np.var(terms, 1, np.float64, keepdims=True) * node.plan.extent * len(args)
        if op in REDUCTIONS:
            return _reduced(_REDUCERS[op], args[0], node.plan.extent)
        return _FUNCTIONS[op](*args)


def _reduced(combine: np.ufunc, terms: np.ndarray, count: int) -> np.ndarray:
    wide = np.float64 if terms.dtype.kind == "f" else np.int64
    return combine.reduce(np.broadcast_to(terms, (len(terms), count)), 1, wide, keepdims=True)


def _error_in_half(terms: np.ndarray, matmul: Matmul) -> np.ndarray:
    """About how far a sum is off if the terms of each slice are added in float16."""
    terms = np.broadcast_to(terms, (len(terms), matmul.sizes.k))
    slices = np.add.reduceat(terms, range(0, matmul.sizes.k, matmul.tile.depth), 1)
    return 2.0**-11 * np.linalg.norm(np.hstack([terms, slices]), axis=1, keepdims=True)
