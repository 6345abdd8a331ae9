"""Translates shader model 5 bytecode, which Windows' DirectML.dll has for most operators, into LLVM assembly.

A register is four words with no type. Each word becomes a stack slot, which LLVM turns back into values.
"""

from .shader import translate

__all__ = ["translate"]
