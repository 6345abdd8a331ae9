"""What vkd3d refuses, though LLVM allows it, is not in our shaders. These tests need no vkd3d."""

import pytest

from keras_dml.kernels.codegen.loops import generate
from keras_dml.kernels.dxil import bitcode
from tests.compiler.fusion.comparing import always, fused
from tests.compiler.fusion.test_matmuls import tiles, whole


@pytest.mark.parametrize("tile", range(3))
def test_no_phi_of_a_product_names_itself(tile, device, monkeypatch):
    recording = fused(lambda a: [(a @ a).relu(), a.sum(0)], [whole(device, 170, 170)], always(tile))
    code, write = [], bitcode.Module.write
    monkeypatch.setattr(bitcode.Module, "write", lambda self, *given: code.extend(self.code) or write(self, *given))
    for each in recording.executable.graph.instructions:
        generate(each.op.program).finish()
    phis = [(result, operands) for result, kind, operands in code if kind == bitcode.PHI]
    assert tiles(recording) and phis and not any(x is result for result, operands in phis for x in operands)
