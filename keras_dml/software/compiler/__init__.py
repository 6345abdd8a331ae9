"""Compiles DirectML's compute shaders for the CPU, or to PTX.

A shader is DXIL: LLVM bitcode whose every GPU operation is a call of `dx.op.*`, with the opcode as first argument.
Each call is pointed at a small inlined function, and LLVM does the rest. This package runs in a process of its own, and
imports only the standard library and llvmlite.
"""
