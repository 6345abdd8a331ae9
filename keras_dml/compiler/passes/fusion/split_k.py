"""Split-K: cuts a matmul's sum into parts, which a second kernel adds. Some have too few tiles without."""

import torch

from keras_dml.engines.base import Target
from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.expressions import inside, only_if, reduce, substitute, value_of
from keras_dml.kernels.ir.nodes import Node, Op, ReductionPlan
from keras_dml.kernels.ir.program import ACCUMULATOR, TILE, FusionGroup, Matmul, Store, power_of_two
from keras_dml.primitives.lowering import ZERO, load

_FEWEST_TERMS = 128
_OF_A_LANE = 8  # The parts that one thread adds up.
_MOST_LANES = 32


def count(matmul: Matmul, target: Target) -> int:
    """How many parts it takes to fill the adapter."""
    wanted = _filling(matmul, target.matmul_groups)
    if not matmul.sizes.k % TILE:  # Equal parts save a test for each term.
        wanted = next((x for x in range(wanted, wanted // 2, -1) if not matmul.sizes.k // TILE % x), wanted)
    return _needed(matmul, wanted)


def other_counts(matmul: Matmul, target: Target) -> set[int]:
    """Those for an adapter of half and of twice the size. Direct3D does not tell how many groups run at a time."""
    return {_needed(matmul, _filling(matmul, x)) for x in (target.matmul_groups // 2, target.matmul_groups * 2)}


def _filling(matmul: Matmul, groups: int) -> int:
    return max(min(groups // matmul.groups, matmul.sizes.k // _FEWEST_TERMS), 1) if value_of(matmul.condition) else 1


def _needed(matmul: Matmul, parts: int) -> int:
    """So many, less those that would be empty."""
    return -(-matmul.sizes.k // _terms_of_a_part(matmul, parts))


def _terms_of_a_part(matmul: Matmul, parts: int) -> int:
    depth = max(matmul.tile.depth, TILE)
    return -(-matmul.sizes.k // (parts * depth)) * depth


def split(matmul: Matmul, parts: int) -> tuple[Matmul, FusionGroup]:
    """A matmul with a batch for each part, and the loop that adds them up and does the epilogue."""
    old = matmul.sizes
    new = old._replace(b=parts * old.b, k=_terms_of_a_part(matmul, parts))
    size = old.b * old.m * old.n
    b, m, n, term = new.variables
    k = indices.affine([(indices.div_mod(b, old.b, parts), new.k), (term, 1)])
    moved = {old.variables[0]: indices.div_mod(b, 1, old.b), old.variables[3]: indices.within(k, 0, old.k)}
    left, right = (only_if([inside(k, 0, old.k)], substitute(x, moved), ZERO) for x in matmul.operands)
    partial = matmul.stores[0].buffer.temporary(parts * size, torch.float32)
    address = indices.affine([(b, old.m * old.n), (m, old.n), (n, 1)])
    first = matmul._replace(sizes=new, left=left, right=right, stores=(Store(partial, address, ACCUMULATOR),))

    i = indices.variable("i", size)
    given: dict[Node, Node] = dict(zip(old.variables, indices.coordinates(i, old[:3]), strict=False))
    part = load(partial, indices.affine([(indices.variable("j", parts), size), (i, 1)]))
    lanes = min(power_of_two(parts // _OF_A_LANE), _MOST_LANES)
    given[ACCUMULATOR] = reduce(Op.ADD, part, ReductionPlan(parts, lanes))
    stores = (Store(x.target, substitute(x.address, given), substitute(x.value, given)) for x in matmul.stores)
    return first, FusionGroup(size, stores)
