"""Our own shaders, through another compiler. The shim rewrites none of them, and a step that would step down fails."""

import pytest
import torch

from keras_dml.executors import autotune
from keras_dml.executors.tiers import COMMAND_LIST, FUSED_LIST
from keras_dml.executors.validation import self_test
from tests.compiler.command_list.test_operators import CASES, numbers
from tests.compiler.fusion import models, programs
from tests.compiler.fusion.comparing import always, as_on, check, for_small_gpus
from tests.compiler.fusion.test_matmuls import tiles, whole
from tests.training import assert_close


@pytest.mark.parametrize("tier", [COMMAND_LIST, FUSED_LIST], ids=lambda tier: tier.name)
def test_the_self_test(tier, device):
    self_test.require(device, tier)


@pytest.mark.parametrize("name", CASES)
def test_every_primitive(name, device):
    check(CASES[name], numbers(1, torch.float32).to(device))


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(seed, device):
    function, tensors = programs.make(seed)
    check(function, *(x.to(device) for x in tensors))


@pytest.mark.parametrize("name", models.MODELS)
def test_training(name, monkeypatch):
    monkeypatch.setattr(autotune, "_choice", lambda site, contest: site.candidates[0])  # Ours, and not DirectML's.
    (actual, executors), (expected, _) = (models.train(name, each, monkeypatch) for each in ("fused", "python"))
    assert executors == {"fused list"}
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("number", "tile"), list(enumerate([(64, 64), (128, 64), (128, 128)])), ids=str)
def test_our_products(number, tile, dtype, device):
    def products(a, b, x, weight):
        return [a @ b, torch.conv2d(x, weight, padding=1).relu()]

    given = (whole(device, *x, dtype=dtype) for x in [(170, 157), (157, 172), (2, 5, 13, 14), (130, 5, 3, 3)])
    assert tiles(check(products, *given, choose=always(number))) == [tile] * 2


@pytest.mark.parametrize("vendor", ["amd", "intel"])
def test_the_kernels_of_small_gpus(vendor, device, monkeypatch):
    as_on(monkeypatch, vendor, cached_elements=64, threads=1024)
    given = whole(device, 2, 16, 40, 40), whole(device, 170, 157)
    assert (128, 128) in tiles(check(lambda x, a: [*for_small_gpus(x), a @ a.T], *given, choose=always(2)))
