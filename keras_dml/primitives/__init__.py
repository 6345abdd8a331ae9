"""The operations that a graph is made of, one module to a family. Each is one `Primitive`, with all its lowerings.

Those that DirectML lacks are declared with `expanded`, beside the kernels in `ops` and `tensors` that need them.
"""
