"""Compares a recorded and fused function, with its gradients, with the CPU."""

import torch

from tests.compiler.fusion.comparing import fused
from tests.ops.comparing import TOLERANCE, assert_same, tensors


def check_fused(device, function, *inputs):
    """It is recorded on other values than it is replayed on."""

    def both_passes(*given):
        given = [x.detach().requires_grad_(like.requires_grad) for x, like in zip(given, inputs, strict=True)]
        results = tensors(function(*given))
        roots = [y for y in results if y.requires_grad]
        sources = [x for x in given if x.requires_grad]
        upstream = [y.detach().nan_to_num().clamp(1, 2) for y in roots]
        gradients = torch.autograd.grad(roots, sources, upstream, materialize_grads=True) if roots else ()
        return [y.detach() for y in (*results, *gradients)]

    def outcome(results):
        return {"numbers": [], "results": [y.cpu() for y in results], "gradients": [], "arguments": []}

    recording = fused(both_passes, [x.detach().flip(0).to(device) for x in inputs])
    actual = recording([x.detach().to(device) for x in inputs])
    assert_same(outcome(actual), outcome(both_passes(*inputs)), TOLERANCE[torch.float32])
