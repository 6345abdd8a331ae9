"""Runs a graph: the tiers, their executors, autotuning, and the checks of a driver."""
