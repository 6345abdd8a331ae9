"""Writes scalar instructions as a signed DXIL shader, with no compiler installed."""
