"""The fuser against eager, on random programs: 48, or with `--full` 4,048, in tests that `-n` can share out."""

import pytest
import torch

from keras_dml.compiler.passes.fusion import grouping, inlining, reductions
from tests.compiler.fusion import programs
from tests.compiler.fusion.comparing import check, use_target

# With all but the first, small tensors take the paths of large ones.
SETTINGS = {
    "usual": ({}, {}),
    "tight": (
        {"cached_elements": 16},
        {(inlining, "_SMALL"): 0, (inlining, "_FAR"): 2, (reductions, "_FEWEST"): 1},
    ),
    "short": ({"threads": 64}, {(inlining, "_MAX_NODES"): 6, (grouping, "_MAX_OPEN"): 2, (reductions, "_MOST"): 8}),
    "unrolled": ({"threads": 2, "cached_elements": 16}, {}),
}


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(100, 1100, 100))])
@pytest.mark.parametrize("setting", SETTINGS)
def test_random_programs(setting, first, device, monkeypatch):
    sizes, limits = SETTINGS[setting]
    use_target(monkeypatch, **sizes)
    for (module, name), value in limits.items():
        monkeypatch.setattr(module, name, value)
    start = 10_000 * list(SETTINGS).index(setting) + first
    for seed in range(start, start + (100 if first else 12)):
        function, tensors = programs.make(seed)
        if all(x.float().nan_to_num(0, 0, 0).abs().max() < 1 << 20 for x in function(*map(torch.clone, tensors))):
            check(function, *(x.to(device) for x in tensors), note=f"seed {seed}")
