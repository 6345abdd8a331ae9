"""Fits a target's tiles to a matmul, and a convolution's terms to a tile."""

from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.expressions import substitute
from keras_dml.kernels.ir.nodes import Node
from keras_dml.kernels.ir.program import THREADS, TILE, Matmul, MatmulSizes, Store, pieces_fetched
from keras_dml.kernels.ir.tile import Tile

_SCATTERED = 0.25  # In pieces of memory for each thread. Neighbours that read neighbouring floats fetch half as many.
_LONG = 256  # In terms.


def fitted(tile: Tile, sizes: MatmulSizes) -> Tile:
    """A tile that is no larger than a matmul needs. One that is halved grows the other way, with its threads."""

    def side(size: int, most: int) -> int:
        return min(most, max(TILE, 1 << (size - 1).bit_length()))

    rows = side(sizes.m, tile.rows)
    columns = side(sizes.n, tile.columns)
    if 2 * rows == tile.rows and sizes.n >= 2 * tile.columns:
        return tile._replace(rows=rows, columns=2 * tile.columns, across=2 * tile.across)
    if 2 * columns == tile.columns and sizes.m >= 2 * tile.rows:
        return tile._replace(rows=2 * tile.rows, columns=columns, across=tile.across // 2)
    return tile._replace(rows=rows, columns=columns, depth=max(tile.depth, THREADS // min(rows, columns)))


def tiled(matmul: Matmul, tile: Tile) -> Matmul:
    """A matmul with a fitted tile. A convolution is put in an order in which a slice has one tap.

    That tap is then found once, and so is whether it lies in the padding.
    """
    matmul = matmul._replace(tile=tile)
    if matmul.taps == 1:
        return matmul
    if reordered := _columns_by_tap(matmul) or _terms_by_tap(matmul):
        return reordered
    if matmul.at_once == 1 and tile.across > TILE:  # Each column that a thread fetches takes three registers.
        return matmul._replace(tile=tile._replace(depth=max(tile.depth // 2, THREADS // tile.rows)))
    return matmul


def _by_tap(variable: Node, taps: int, together: int) -> dict[Node, Node]:
    """Turns a count through each channel's taps into one that takes so many channels together, if they divide."""
    blocks, rest = divmod(variable.max_value + 1, together * taps)
    if rest or taps == 1:
        return {}
    block, tap, channel = indices.coordinates(variable, (blocks, taps, together))
    return {variable: indices.affine([(block, together * taps), (channel, taps), (tap, 1)])}


def _terms_by_tap(matmul: Matmul) -> Matmul | None:
    """The order for a convolution or its input's gradient, unless it would scatter the loads of the filters."""
    _, m, _, k = variables = matmul.sizes.variables
    if not (order := _by_tap(k, matmul.taps, matmul.tile.depth)):
        return None
    left, right = (substitute(x, order) for x in matmul.operands)
    is_scattered = min(pieces_fetched(left, x, variables) for x in (m, k) if x.max_value) > _SCATTERED
    return None if is_scattered else matmul._replace(left=left, right=right)


def _columns_by_tap(matmul: Matmul) -> Matmul | None:
    """The order for the filters' gradient. Its loads run along k, and its few stores may be scattered."""
    *_, n, k = variables = matmul.sizes.variables
    order = _by_tap(n, matmul.pixels, matmul.tile.columns)
    if not order or matmul.sizes.k < _LONG:
        return None
    if pieces_fetched(matmul.right, k, variables) >= pieces_fetched(matmul.right, n, variables):
        return None
    stores = tuple(Store(x.target, *(substitute(node, order) for node in x[1:])) for x in matmul.stores)
    return matmul._replace(right=substitute(matmul.right, order), stores=stores)
