"""Decides whether a replay can stand in for the user's own Python.

It can if that code reads only what a guard watches, leaves it all as it was, and calls only libraries that do the same.
`trace` finds the lines that ran, `reach` what they can get at, and `libraries` says which calls are harmless.
"""
