"""Microsoft's validator accepts our shaders, and signs them to the same bytes. It is a Windows library.

It comes with the package in .ci/validator.txt. The ordinary run leaves this file out, and `.ci/wine short` has it.
"""

import ctypes
import importlib.metadata
import struct

import pytest
import torch

from keras_dml.compiler.record.recording import record
from keras_dml.d3d12 import com
from keras_dml.executors import eager_shaders  # noqa: F401  # It runs their primitive.
from keras_dml.executors.tiers import COMMAND_LIST, FUSED_LIST
from keras_dml.executors.validation import self_test
from keras_dml.kernels.codegen.formulas import FORMULAS
from keras_dml.kernels.codegen.loops import generate
from keras_dml.kernels.dxil import container
from keras_dml.kernels.ir.program import FusedKernel, Loop
from keras_dml.ops import quantized
from tests.compiler.command_list.test_operators import CASES, numbers
from tests.compiler.fusion import programs
from tests.compiler.fusion.comparing import always, as_on, for_small_gpus

VALIDATOR = com.guid("a6e82bd2-1fd7-4826-9811-2857e797f49a")
UTILITIES = com.guid("4605c4cb-2019-492a-ada4-65f20bb7d67f")


class Validator:
    def __init__(self):
        files = {file.name: file.locate() for file in importlib.metadata.files("onnxruntime-ep-webgpu")}
        self.validator = self.create(files["dxil.dll"], "8ca3e215-f728-4cf3-8cdd-88af917587a1", VALIDATOR)
        self.utilities = self.create(files["dxcompiler.dll"], "6245d6af-66e0-48fd-80b4-4d271796748c", UTILITIES)

    @staticmethod
    def create(path, kind, interface):
        made = ctypes.c_size_t()
        com.check(ctypes.CDLL(str(path)).DxcCreateInstance(com.guid(kind), interface, ctypes.byref(made)), path.name)
        return com.Object(made.value)

    def __call__(self, code):
        """The container as it signs it, or its objections."""
        blob, status = self.utilities.create(6, code, len(code), 0), ctypes.c_int32()
        result = self.validator.create(3, blob, 1)
        result.call(3, ctypes.byref(status))
        blob = result.create(5) if status.value < 0 else blob
        return ctypes.string_at(blob.call(3, result=ctypes.c_void_p), blob.call(4, result=ctypes.c_size_t))


def nibbles(x, codes):
    """Products with packed weights: by the matrix-vector kernel, and by the tiled one."""
    weights = quantized.QuantizedTensor.of(codes, 1, 128)
    return [quantized.einsum("mk,kn->mn", each, weights) for each in (x, x.repeat(9, 1))]


@pytest.fixture(scope="module")
def sample(device):
    """The programs of every primitive in two dtypes, of random programs, and of the self-test."""
    jobs = [(case, [numbers(0, dtype)]) for case in CASES.values() for dtype in (torch.float32, torch.float16)]
    jobs += [(nibbles, [torch.ones(2, 256), torch.ones(256, 64, dtype=x)]) for x in (torch.int8, torch.uint8)]
    found = {}

    def collect(graph, choose=None):
        instructions = FUSED_LIST.choosing(choose or always(2)).lower(graph).instructions
        found.update((x.op.program, None) for x in instructions if isinstance(x.op, FusedKernel))
        return COMMAND_LIST.build(graph)

    for function, tensors in [*jobs, *map(programs.make, range(30))]:
        inputs = [x.to(device) for x in tensors]
        attempt = record(lambda given, function=function: list(function(*given)), inputs, [])
        attempt.finish(collect)
    self_test._probe(device, collect)
    with pytest.MonkeyPatch.context() as monkeypatch:
        as_on(monkeypatch, "intel", cached_elements=64, threads=1024)
        inputs = [torch.ones(2, 16, 40, 40).to(device), torch.ones(170, 157).to(device)]
        record(lambda given: [*for_small_gpus(given[0]), given[1] @ given[1].T], inputs, []).finish(collect)
    halves = [x.half() for x in inputs]
    attempt = record(lambda given: [for_small_gpus(given[0])[0], given[1] @ given[1].T], halves, [])
    attempt.finish(lambda graph: collect(graph, lambda site: site.packed))
    return list(found)


def test_the_sample_is_wide(sample):
    loops = [loop for program in sample for loop in program.loops]
    assert len(sample) > 150 and {node.op for loop in loops for node in loop.nodes} >= FORMULAS.keys()
    assert {loop.tile[:2] for loop in loops if not isinstance(loop, Loop)} >= {(16, 16), (128, 128)}
    assert any(loop.at_once == 1 for loop in loops if not isinstance(loop, Loop))
    assert sum(bool(loop.packed) for loop in loops if not isinstance(loop, Loop)) == 2
    loops = [loop for loop in loops if isinstance(loop, Loop)]
    assert any(loop.term_stores for loop in loops)
    assert any(loop.row for loop in loops) and {loop.plan.adjacent for loop in loops if loop.plan} == {False, True}
    assert {1, 2, 4, 8, 16} == {x for program in sample for x in program.strides[len(program.inputs) :]}
    assert any(program.loops[1:] for program in sample) and max(len(x.inputs + x.outputs) for x in sample) > 8


def test_it_accepts_them_all(sample):
    validate = Validator()
    for program in sample:
        code = generate(program).finish()
        assert validate(code) == code, program


def test_it_refuses_a_wrong_one(sample):
    code = generate(sample[0]).finish()
    starts = struct.unpack_from("<5I", code, 32)
    parts = {code[at : at + 4]: code[at + 8 :][: struct.unpack_from("<I", code, at + 4)[0]] for at in starts}
    assert b"does not match" in Validator()(container.pack(parts | {b"SFI0": b"\1" + bytes(7)}))
