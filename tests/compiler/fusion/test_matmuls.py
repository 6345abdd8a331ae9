"""Our kernels for products and convolutions give DirectML's results, and are used only where they are faster."""

import collections
import random

import pytest
import torch
from torch.nn import functional as F

from keras_dml import caches
from keras_dml.executors import autotune
from keras_dml.executors.command_list import programs
from keras_dml.executors.command_list.executor import CommandList
from keras_dml.kernels.ir import program
from keras_dml.primitives import linear
from tests.compiler.fusion.comparing import always, check, fused, names, use_target


@pytest.fixture(autouse=True)
def none_is_small(monkeypatch):
    monkeypatch.setattr(linear, "FEW_TERMS", 0)


def whole(device, *shape, dtype=torch.float32):
    """Small integers, whose sums are exact."""
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype).to(device)


def tiles(recording):
    instructions = recording.executable.graph.instructions
    return [each.op.program.loops[0].tile[:2] for each in instructions if each.name == "fused matmul"]


@pytest.mark.parametrize(("number", "tile"), [(0, (64, 64)), (1, (128, 64)), (2, (128, 128))])
def test_each_tile_with_tails_transposes_and_special_values(number, tile, device):
    a, b = whole(device, 150, 37), whole(device, 37, 131)
    a[149, 36], a[3, 0], b[5, 130] = torch.nan, torch.inf, -torch.inf
    assert tiles(check(lambda a, b: [a @ b, b.T @ a.T], a, b, choose=always(number), is_tried=True)) == [tile] * 2


def test_float16_is_added_up_in_float32(device):
    """In float16, 2048 + 1 is 2048."""
    a = torch.ones(3, 3000, dtype=torch.float16, device=device)
    recording = fused(lambda a: [a @ a.T], [a], always(0))
    assert tiles(recording) == [(16, 16)] and recording([a])[0].tolist() == [[3000] * 3] * 3


def test_more_groups_than_an_axis_takes(device, monkeypatch):
    monkeypatch.setattr(program, "MAX_GROUPS", 4)
    recording = check(lambda x: [x @ x.mT], whole(device, 7, 9, 5), choose=always(0))
    assert recording.executable.graph.instructions[-1].op.program.grid == (4, 2)


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(100, 600, 100))])
def test_random_convolutions_and_their_gradients(first, device):
    def ours(site):
        sites.append(site)
        return site.candidates[0]

    sites = []
    for seed in range(first, first + (100 if first else 8)):
        rng = random.Random(seed)
        size, stride, padding = ([rng.choice(each) for _ in range(2)] for each in ([1, 1, 2, 3, 5], [1, 2, 3], [0, 1]))
        dilation, groups, transposed = rng.choice([1, 1, 2]), rng.choice([1, 1, 3]), rng.random() < 0.3
        inputs, outputs = rng.choice([2, 3, 7]), rng.choice([2, 5, 20])
        dtype = rng.choice([torch.float32, torch.float16])

        def function(x, weight, bias, geometry=(stride, padding, [dilation] * 2, transposed, [0, 0], groups)):
            given = [each.detach().requires_grad_() for each in (x, weight)]
            y = torch.convolution(*given, bias, *geometry)
            return y.detach(), *torch.autograd.grad(y, given, y.detach().clamp(-1, 1))

        x = whole(device, rng.randint(1, 3), inputs * groups, rng.randint(9, 14), rng.randint(9, 14), dtype=dtype)
        shape = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
        weight, bias = whole(device, *shape, *size, dtype=dtype), whole(device, outputs * groups, dtype=dtype)
        sites.clear()
        recording = check(function, x, weight, bias, choose=ours, note=f"seed {seed}")
        assert len(tiles(recording)) + sum(x.candidates[0].is_matvec for x in sites) >= 2


def test_nan_reaches_only_the_pixels_that_a_transposed_convolution_gives_it_to(device):
    x = whole(device, 1, 2, 5, 5)
    x[0, 0, 2, 2] = torch.nan
    weight = whole(device, 2, 3, 3, 3)
    recording = check(lambda x, weight: [F.conv_transpose2d(x, weight, stride=2)], x, weight, choose=always(0))
    assert tiles(recording) and recording([x, weight])[0].isnan().sum() == 3 * 9


def test_ours_does_the_work_of_the_kernel_after_it(device):
    def block(x, weight, vectors):
        y = F.batch_norm(F.conv2d(x, weight, padding=1), vectors[0], vectors[1].abs(), vectors[2], vectors[3])
        return [(y + x).relu()]

    x = whole(device, 2, 6, 9, 9)
    x[0, 0, 0, 0], x[1, 1, 4, 4] = torch.nan, -torch.inf
    recording = check(block, x, whole(device, 6, 6, 3, 3), whole(device, 4, 6), choose=always(0))
    assert names(recording) == ["fused matmul"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [(x @ x).T.contiguous()],
        lambda x: [x @ x + x.cumsum(0)],
        lambda x: [x.add_(x @ x)],
        lambda x: [(x @ x).mean(1)],
        lambda x: [x @ x + x.add_(1).cumsum(0)[:1] + x],
    ],
    ids=["other order", "operand made later", "in place", "reduction", "operand changed"],
)
def test_a_kernel_that_cannot_run_with_it_stays_apart(function, device):
    found = names(check(function, whole(device, 70, 70), choose=always(0)))
    assert "fused matmul" in found and found[-1] != "fused matmul"


@pytest.fixture
def choose(device, monkeypatch, tmp_path):
    """Takes DirectML's milliseconds and those of each tile. Gives the tiles in use, and those that were timed."""
    monkeypatch.setenv(caches.VARIABLE, str(tmp_path))
    monkeypatch.setattr(autotune, "_MANY", 130**3)
    measure = CommandList.seconds

    def run(theirs, *ours, side=130, function=lambda x: [x @ x], grids=None):
        timed = []
        grids = [] if grids is None else grids

        def seconds(self):
            assert 0 < measure(self) < 60
            if (first := self.graph.instructions[0]).name == "mm":
                return theirs / 1000 * (first.writes[0].elements / side**2) ** 8
            timed.append(first.op.program.loops[0].tile[:2])
            if isinstance(given := ours[min(len(timed), len(ours)) - 1], Exception):
                raise given
            grids.append(first.op.program.grid[0])
            return given / 1000

        monkeypatch.setattr(CommandList, "seconds", seconds)
        return tiles(check(function, whole(device, side, side))), timed

    return run


SMALL, MIDDLE, LARGE = (64, 64), (128, 64), (128, 128)


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ((0.5, 0.6, 0.8), ([MIDDLE], [MIDDLE, LARGE, SMALL])),
        ((0.55, 0.4, 0.5), ([LARGE], [MIDDLE, LARGE, SMALL])),
        ((1.5, 0.97, 2), ([], [MIDDLE, LARGE, SMALL])),
        ((3, 0.5), ([SMALL], [MIDDLE, SMALL])),
    ],
)
def test_the_fastest_is_chosen_once(ours, expected, choose):
    assert choose(1, *ours) == expected
    assert choose(None) == (expected[0], [])


@pytest.mark.parametrize("fastest", [2, 4, 8])
def test_a_matmul_with_few_tiles_is_timed_in_fewer_and_in_more_parts(fastest, choose, device, monkeypatch):
    def parts(graph):
        return [x.op.program.loops[0].sizes.b for x in graph.instructions if x.name == "fused matmul"]

    def chosen():
        return parts(check(lambda x: [x @ x.T], whole(device, 48, 1024)).executable.graph)

    use_target(monkeypatch, matmul_groups=4)
    times = {(): 1, (2,): 0.8, (4,): 0.8, (8,): 0.8, (fastest,): 0.5}
    monkeypatch.setattr(CommandList, "seconds", lambda self: times.pop(tuple(parts(self.graph))) / 1000)
    assert chosen() == [fastest] and not times
    assert chosen() == [fastest]  # From the cache.


def test_a_small_product_is_not_timed(choose):
    assert choose(None, side=129) == ([], [])


@pytest.mark.parametrize(("ours", "chosen"), [((90, 200, 200), [MIDDLE]), ((110, 110, 110), [])])
def test_where_directml_is_slow_ours_is_timed_on_a_part_of_its_groups(ours, chosen, choose, monkeypatch):
    """The tiles make 6, 4 and 9 groups, of which a third may run."""
    use_target(monkeypatch, matmul_groups=4)
    assert choose(300, *ours, grids=(grids := []))[0] == chosen
    assert grids == [2, 1, 3]


def test_other_tiles_are_compiled_only_for_the_matmuls_that_matter(choose, monkeypatch):
    monkeypatch.setattr(programs, "_pipelines", collections.OrderedDict())
    timed = choose(1, 2, side=180, function=lambda x: [x @ x, x[:90].contiguous() @ x.T])[1]
    assert sorted(timed) == [SMALL, MIDDLE, MIDDLE, LARGE]


def test_a_choice_that_runs_out_of_memory_is_made_another_time(choose):
    assert choose(1, torch.OutOfMemoryError()) == ([], [MIDDLE])
    assert choose(1, 0.5, 0.7)[0] == [MIDDLE]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("terms", "parts"), [(512, 4), (555, 4), (2900, 21)])
def test_a_long_sum_with_few_results_is_made_in_parts(terms, parts, dtype, device):
    a, b = whole(device, 2, 20, terms, dtype=dtype), whole(device, 2, terms, 30, dtype=dtype)
    a[0, 3, -1], b[1, 0, 5] = torch.nan, torch.inf
    recording = check(lambda a, b: [(a @ b).relu()], a, b, choose=always(0))
    assert recording.executable.graph.instructions[-2].op.program.loops[0].sizes.b == 2 * parts
