"""Neighbouring elements are loaded and stored as words and vectors where they can be, with the same results."""

import pytest
import torch
from torch.nn import functional as F

from keras_dml.kernels.codegen.loops import generate
from keras_dml.kernels.ir.nodes import Op
from keras_dml.kernels.ir.program import MAX_TOTALS
from keras_dml.primitives import linear
from tests.compiler.fusion.comparing import always, check, use_target
from tests.compiler.fusion.test_matmuls import whole
from tests.compiler.fusion.test_tiles import convolved


def halves(device, *shape):
    return whole(device, *shape, dtype=torch.float16)


def last_program(recording):
    return recording.executable.graph.instructions[-1].op.program


def loads(loop):
    return sum(x.op is Op.LOAD for x in loop.nodes)


def test_a_thread_takes_one_word_of_each_tensor(device):
    x = halves(device, 30, 14)
    x[0, :3] = torch.tensor([torch.nan, -torch.inf, 65504])
    program = last_program(check(lambda x, y: [x * y + x], x, x.flip(1)))
    (loop,) = program.loops
    assert (loop.size, loads(loop), len(loop.stores), program.outputs) == (30 * 7, 2, 1, (torch.int32,))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [x[:, 1:] + x[:, :-1]],
        lambda x: [x[:3, :5] * 2],
        lambda x: [x.T.contiguous()],
        lambda x: [torch.cat([x[:, :3], x * 2, x[:, 3:4]], 1)],
        lambda x: [torch.stack([x + 1, x], -1)],
        lambda x: [x[:, 1:5].mul_(2), x[2, 2:6].add_(1)],
        lambda x: [F.pad(x, (1, 1)), x > 0],
    ],
    ids=["shifted", "odd", "transposed", "joined", "interleaved", "in place", "padded"],
)
@pytest.mark.parametrize(("dtype", "row"), [(torch.float16, 22), (torch.float32, 24)], ids=["words", "vectors"])
def test_elements_that_do_not_fill_them_leave_their_neighbours_alone(function, dtype, row, device, monkeypatch):
    use_target(monkeypatch, cached_elements=16, **({"threads": 8} if dtype is torch.float32 else {}))
    check(lambda x: [y.clone() for y in function(x)], whole(device, 18, row, dtype=dtype))


@pytest.mark.parametrize(("row", "length"), [(24, 4), (22, 2), (21, 1)])
def test_a_long_loop_takes_the_longest_vectors_that_fit_its_rows(row, length, device, monkeypatch):
    use_target(monkeypatch, threads=256)
    x = whole(device, 33, row)
    x[-1, -1] = torch.nan
    program = last_program(check(lambda x, y: [x * 2 + y], x, x[0].clone(), is_tried=True))
    assert program.strides == [4 * length] * 3


def test_a_short_loop_keeps_its_threads(device):
    assert last_program(check(lambda x: [x * 2], whole(device, 32, 24))).strides == [4, 4]


def test_a_mask_is_stored_four_to_a_word(device, monkeypatch):
    use_target(monkeypatch, threads=256)
    assert last_program(check(lambda x: [x > 0], whole(device, 33, 24), is_tried=True)).outputs == (torch.int32,)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_reduction_loads_vectors_along_either_axis(axis, device, monkeypatch):
    use_target(monkeypatch, threads=256)
    x = whole(device, 52, 100)
    x[-1, -1] = -torch.inf
    assert last_program(check(lambda x: [x.sum(axis), x.amax(axis)], x, is_tried=True)).strides[0] == 16


def test_widened_reductions_of_one_kernel_share_their_shared_memory(device, monkeypatch):
    use_target(monkeypatch, threads=1024)
    given = [whole(device, 64, 16 + 4 * n) for n in range(10)]
    program = last_program(check(lambda *given: [x.sum(0) for x in given], *given))
    assert sum(x.width for x in program.loops if x.plan.lanes > 1) > MAX_TOTALS
    assert generate(program)._shared_bytes <= 4096


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (5, 2), (7, 1)])
def test_a_depthwise_convolution_and_its_gradients_take_four_channels(size, stride, device, monkeypatch):
    def function(x, weight):
        geometry = [stride] * 2, [size // 2] * 2, [1, 1], False, [0, 0], 8
        return [y.permute(0, 2, 3, 1) for y in convolved(x.permute(0, 3, 1, 2), weight, *geometry)]

    use_target(monkeypatch, threads=64, cached_elements=16)
    graph = check(function, whole(device, 2, 9, 12, 8), whole(device, size, size, 1, 8)).executable.graph
    assert {x.name for x in graph.instructions} <= {"fused", "fused reduction"}
    assert any(16 in x.op.program.strides for x in graph.instructions)


def test_a_reduction_takes_its_terms_in_pairs(device):
    (loop,) = last_program(check(lambda x: [x.float().sum(1), x.float().amax(1)], halves(device, 5, 202))).loops
    assert loop.plan.extent == 101


@pytest.mark.parametrize("number", range(3))
def test_a_product_stores_words(number, device, monkeypatch):
    monkeypatch.setattr(linear, "FEW_TERMS", 0)
    a, b = halves(device, 150, 38), halves(device, 38, 134)
    a[149, 37], b[5, 133] = torch.nan, -torch.inf
    for function in (lambda a, b: [a @ b + b[0]], lambda a, b: [b.T @ a.T]):
        program = last_program(check(function, a, b, choose=always(number)))
        assert (program.loops[0].width, program.outputs) == (2, (torch.int32,))


@pytest.mark.parametrize(("sides", "strides"), [((68, 36, 132), [16] * 3), ((67, 38, 134), [8] * 3)], ids=str)
def test_a_product_loads_and_stores_vectors(sides, strides, device, monkeypatch):
    monkeypatch.setattr(linear, "FEW_TERMS", 0)
    a, b = whole(device, *sides[:2]), whole(device, *sides[1:])
    a[-1, -1], b[5, -1] = torch.nan, -torch.inf
    assert last_program(check(lambda a, b: [a @ b], a, b, choose=always(2), is_tried=True)).strides == strides
