"""Turns a kernel's program into scalar instructions."""
