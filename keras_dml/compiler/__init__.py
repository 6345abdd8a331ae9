"""Turns a step into a graph (`record`), and rewrites the graph (`passes`). The `executors` package runs it."""
