"""Cuts a product's terms into parts, whose sums a second kernel adds. A weight's gradient has too few tiles without."""

import torch

from keras_dml.compiler.graph import Buffer, Role
from keras_dml.compiler.passes.fusion import access
from keras_dml.compiler.passes.fusion.definitions import over
from keras_dml.compiler.passes.fusion.grouping import Group
from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.expressions import inside, literal, only_if, substitute, value_of
from keras_dml.kernels.ir.nodes import Node
from keras_dml.kernels.ir.program import TILE, TOTAL, Product, Store

_GROUPS = 512  # Enough for a large GPU.
_FEWEST_TERMS, _MOST_PARTS, _UNROLLED = 256, 32, 8


def parts(product: Product) -> int:
    if not value_of(product.condition):
        return 1
    wanted = max(min(_GROUPS // product.groups, product.sizes.terms // _FEWEST_TERMS, _MOST_PARTS), 1)
    return -(-product.sizes.terms // _share(product, wanted))


def _share(product: Product, count: int) -> int:
    return -(-product.sizes.terms // (count * TILE)) * TILE


def split(product: Product, count: int) -> tuple[Product, Group]:
    """Each part is a batch of the new product."""
    old, device = product.sizes, product.stores[0].target.device
    new = old._replace(batches=count * old.batches, terms=_share(product, count))
    size = old.multiplications // old.terms
    batch, row, column, term = new.variables
    k = indices.total([(indices.digit(batch, old.batches, count), new.terms), (term, 1)])
    places = {old.variables[0]: indices.digit(batch, 1, old.batches), old.variables[3]: indices.within(k, 0, old.terms)}
    left, right = (only_if([inside(k, 0, old.terms)], substitute(x, places), literal(0.0)) for x in product.operands)
    partial = Buffer(Role.TEMPORARY, torch.float32, device, count * size)
    place = indices.total([(batch, old.rows * old.columns), (row, old.columns), (column, 1)])
    first = product._replace(sizes=new, left=left, right=right, stores=(Store(partial, place, TOTAL),))

    i = indices.variable("i", size)
    total = over("add", [count], lambda j: access.load(partial, indices.total([(j[0], size), (i, 1)])), _UNROLLED)
    given: dict[Node, Node] = {TOTAL: total, **dict(zip(old.variables, indices.coordinates(i, old[:3]), strict=False))}
    stores = (Store(x.target, substitute(x.place, given), substitute(x.value, given)) for x in product.stores)
    return first, Group(size, stores)
