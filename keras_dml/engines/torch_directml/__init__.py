"""The engine for torch 2.4.1. Only this package imports torch-directml, or knows how it is built."""
