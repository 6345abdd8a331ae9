"""The passes. Each is a function from a graph to a new graph that computes the same, and changes no argument.

`executors.tiers` puts them in order. Its `autotune`, which needs an adapter to time on, is not here. `recomputation`
comes last, once `executors.fitting` knows how much memory is free.
"""

from collections.abc import Callable

from keras_dml.compiler.graph import Graph
from keras_dml.compiler.passes.expansion import expand, expand_unfusable
from keras_dml.compiler.passes.fusion.decompositions import decompose
from keras_dml.compiler.passes.fusion.horizontal import batch_kernels
from keras_dml.compiler.passes.fusion.inlining import fuse
from keras_dml.compiler.passes.fusion.matmuls import own_kernels
from keras_dml.compiler.passes.fusion.producers import absorb_producers
from keras_dml.compiler.passes.fusion.prologues import inline_prologues
from keras_dml.compiler.passes.in_place import update_in_place
from keras_dml.compiler.passes.overlap import send_early
from keras_dml.compiler.passes.simplify import (
    cse,
    eliminate_copies,
    eliminate_dead_code,
    fold_constants,
    merge_aliases,
    store_directly,
)

__all__ = [
    "SIMPLIFY",
    "Pass",
    "absorb_producers",
    "batch_kernels",
    "decompose",
    "eliminate_dead_code",
    "expand",
    "expand_unfusable",
    "fuse",
    "inline_prologues",
    "merge_aliases",
    "own_kernels",
    "update_in_place",
]

Pass = Callable[[Graph], Graph]
SIMPLIFY = (eliminate_dead_code, eliminate_copies, fold_constants, cse, eliminate_dead_code, store_directly, send_early)
