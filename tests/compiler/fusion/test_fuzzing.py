"""The fuser against eager, on random programs: 48, or with `--full` 4,048, in tests that `-n` can share out."""

import pytest
import torch

from keras_dml.compiler.passes.fusion import access, grouping, inlining, teams
from keras_dml.kernels.ir import program
from tests.compiler.fusion import programs
from tests.compiler.fusion.comparing import check

# With all but the first, small tensors take the paths of large ones.
SETTINGS = {
    "usual": {},
    "tight": {(access, "LARGE"): 16, (inlining, "_SMALL"): 0, (inlining, "_FAR"): 2, (teams, "_FEWEST"): 1},
    "short": {(inlining, "_MAX_NODES"): 6, (grouping, "_MAX_OPEN"): 2, (teams, "ENOUGH"): 64, (teams, "_MOST"): 8},
    "turns": {(program, "ENOUGH"): 2, (access, "LARGE"): 16},
}


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(100, 1100, 100))])
@pytest.mark.parametrize("setting", SETTINGS)
def test_random_programs(setting, first, device, monkeypatch):
    for (module, name), value in SETTINGS[setting].items():
        monkeypatch.setattr(module, name, value)
    start = 10_000 * list(SETTINGS).index(setting) + first
    for seed in range(start, start + (100 if first else 12)):
        function, tensors = programs.make(seed)
        if all(x.float().nan_to_num(0, 0, 0).abs().max() < 1 << 20 for x in function(*map(torch.clone, tensors))):
            check(function, *(x.to(device) for x in tensors), note=f"seed {seed}")
