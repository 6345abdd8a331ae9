"""Functions with a hand-written gradient, for the layers where autograd's takes too many dispatches."""
