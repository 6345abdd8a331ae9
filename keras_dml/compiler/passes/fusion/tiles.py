"""Fits a target's tiles to a matmul, and a convolution's terms to a tile."""

from keras_dml.engines.base import Tile
from keras_dml.kernels.ir import indices
from keras_dml.kernels.ir.expressions import substitute
from keras_dml.kernels.ir.program import THREADS, TILE, Matmul, MatmulSizes, pieces_fetched

_SCATTERED = 0.25  # In pieces of memory for each thread. Neighbours that read neighbouring floats fetch half as many.


def fitted(tile: Tile, sizes: MatmulSizes) -> Tile:
    """A tile that is no larger than a matmul needs. A lean one that is halved grows the other way, with its threads."""

    def side(size: int, most: int) -> int:
        return min(most, max(TILE, 1 << (size - 1).bit_length()))

    rows = side(sizes.m, tile.rows)
    columns = side(sizes.n, tile.columns)
    if tile.is_lean and 2 * rows == tile.rows and sizes.n >= 2 * tile.columns:
        return tile._replace(rows=rows, columns=2 * tile.columns, across=2 * tile.across)
    if tile.is_lean and 2 * columns == tile.columns and sizes.m >= 2 * tile.rows:
        return tile._replace(rows=2 * tile.rows, columns=columns, across=tile.across // 2)
    return tile._replace(rows=rows, columns=columns, depth=max(tile.depth, THREADS // min(rows, columns)))


def tiled(matmul: Matmul, tile: Tile) -> Matmul:
    """A matmul with a fitted tile."""
    if not tile.is_lean or matmul.taps == 1:
        return matmul._replace(tile=tile)
    if reordered := _by_tap(matmul, tile.depth):
        return reordered._replace(tile=tile)
    if tile.at_once == 1 and tile.across > TILE:  # Each column that a thread fetches takes three registers.
        tile = tile._replace(depth=max(tile.depth // 2, THREADS // tile.rows))
    return matmul._replace(tile=tile)


def _by_tap(matmul: Matmul, depth: int) -> Matmul | None:
    """A convolution in which each slice has one tap, of several channels, unless that would scatter the filters.

    That tap is found once for a slice, and so is whether it lies in the padding.
    """
    blocks, rest = divmod(matmul.sizes.k, depth * matmul.taps)
    if rest:
        return None
    _, m, _, k = variables = matmul.sizes.variables
    block, tap, channel = indices.coordinates(k, (blocks, matmul.taps, depth))
    term = indices.affine([(block, depth * matmul.taps), (channel, matmul.taps), (tap, 1)])
    left, right = (substitute(x, {k: term}) for x in matmul.operands)
    is_scattered = min(pieces_fetched(left, x, variables) for x in (m, k) if x.max_value) > _SCATTERED
    return None if is_scattered else matmul._replace(left=left, right=right)
