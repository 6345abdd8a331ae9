"""Turns a step into a graph (`record`), rewrites the graph (`passes`), and makes it callable (`executors`)."""

from keras_dml.compiler.passes import overlap, simplify

PASSES = (*simplify.PASSES, overlap.send_early)
