"""Replaces a graph's elementwise primitives, copies, reductions and matmuls by kernels of our own."""
