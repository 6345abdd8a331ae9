"""Runs a graph from Direct3D 12 command lists, with its temporaries in an arena."""
