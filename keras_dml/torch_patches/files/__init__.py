"""Saving and loading: tensors of an adapter in files, and files from strangers."""
