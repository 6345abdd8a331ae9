"""A fused kernel as data: expressions, indices, and the loops that store them."""
