"""Runs LLVM: from a shader's container to a shared library, a Windows object file, or PTX."""

import os
import subprocess
import tempfile
from pathlib import Path

import llvmlite.binding as llvm

from .container import read_bitcode
from .translate import translate


class Backend:
    """Compiles for `target`, an x86-64 level or "ptx", and links with the C compiler `cc` if there is one."""

    def __init__(self, target: str, cc: list[str]) -> None:
        self.ptx = target == "ptx"
        self.cc = cc
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        if self.ptx:
            nvidia = llvm.Target.from_triple("nvptx64-nvidia-cuda")
            self.machine = nvidia.create_target_machine(cpu="sm_80", features="+ptx70", opt=3)
        else:
            host = llvm.Target.from_default_triple()
            self.machine = host.create_target_machine(cpu=target, opt=2, reloc="pic", codemodel="small")

    def compile(self, container: bytes, output: Path) -> None:
        """Write a shader's code to a file. It appears whole or not at all, so processes may share a cache."""
        source = self.translate(container)
        with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
            module.triple = self.machine.triple
            module.data_layout = str(self.machine.target_data)
            if "@__nv_" in source:
                _link_libdevice(module, context)
            module.verify()
            self._optimize(module)
            code = self.machine.emit_assembly(module).encode() if self.ptx else self.machine.emit_object(module)

        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
            file = Path(scratch, "shader.o")
            file.write_bytes(code)
            os.replace(self._link(file) if self.cc and not self.ptx else file, output)

    def translate(self, container: bytes) -> str:
        """A shader as LLVM assembly for the target."""
        # A context renames a type whose name it has seen, so each parse gets its own.
        with llvm.create_context() as context, llvm.parse_bitcode(read_bitcode(container), context) as shader:
            return translate(str(shader), self.ptx)

    def _optimize(self, module: llvm.ModuleRef) -> None:
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = self.ptx
        builder = llvm.create_pass_builder(self.machine, tuning)
        builder.getModulePassManager().run(module, builder)

    def _link(self, file: Path) -> Path:
        library = file.with_suffix(".so")
        # libc is in every process already, and reading its symbols is a third of the link's time.
        command = [*self.cc, "-shared", "-nostdlib", "-o", str(library), str(file), "-lm", "-lgcc"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(f"linking failed: {done.stderr.strip()}")
        return library


def _link_libdevice(module: llvm.ModuleRef, context: llvm.ContextRef) -> None:
    """CUDA's mathematical functions, made internal so that the unused ones are dropped."""
    path = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "nvvm/libdevice/libdevice.10.bc")
    library = llvm.parse_bitcode(path.read_bytes(), context)
    library.triple = module.triple
    library.data_layout = module.data_layout
    module.link_in(library)
    for function in module.functions:
        if function.name != "kernel" and not function.is_declaration:
            function.linkage = "internal"
