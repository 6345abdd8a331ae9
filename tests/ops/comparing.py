"""Runs a function on the CPU and on the adapter, over tensors in several layouts, and compares all that it does."""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.ops.fallbacks import has_float64

LAYOUTS = ("contiguous", "permuted", "gapped", "offset")
HALF_STEP = 2**-10  # What a product's conversion to float16 may lose: Direct3D truncates.
TOLERANCE = {torch.float16: 4 * HALF_STEP, torch.float32: 1e-5, torch.float64: 1e-13}
ANGLES = 8e-4  # The error that Direct3D allows a sine and a cosine.


def place(x, device, layout="contiguous"):
    """A copy of x on a device. The gaps of its buffer hold a value that would show in a result."""
    if not isinstance(x, torch.Tensor):
        return device if isinstance(x, (str, torch.device)) and str(x) == "cpu" else x
    data = x.detach().resolve_conj()
    backwards = list(reversed(range(x.dim())))
    if layout == "contiguous":
        result = data.clone().to(device)
    elif layout == "permuted":
        result = data.permute(backwards).clone(memory_format=torch.contiguous_format).to(device).permute(backwards)
    else:
        pair = [data, torch.full_like(data, 77)]
        result = torch.stack(pair[::-1] if layout == "offset" else pair, -1).to(device)[..., int(layout == "offset")]
    return result.detach().requires_grad_(x.requires_grad)


def tensors(value):
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


def uneven(x):
    """An upstream gradient that differs in every element."""
    return torch.linspace(0.5, 1.5, x.numel()).reshape(x.shape).to(x.dtype).to(x.device)


def evaluate(function, args, kwargs, device, layout="contiguous"):
    """The results, the gradients and the arguments afterwards, all on the CPU."""
    args, kwargs = tree_map(lambda x: place(x, device, layout), (args, kwargs))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = function(*args, **kwargs)
        sources = [x for x in tensors((args, kwargs)) if x.requires_grad]
        roots = [x for x in tensors(results) if x.requires_grad]
        gradients = []
        if sources and roots:
            gradients = torch.autograd.grad(roots, sources, [uneven(x) for x in roots], allow_unused=True)
    numbers = [x for x in tree_leaves(results) if isinstance(x, (bool, int, float, complex))]
    found = {"results": tensors(results), "gradients": tensors(gradients), "arguments": tensors((args, kwargs))}
    return {"numbers": numbers, **{name: [x.detach().cpu() for x in each] for name, each in found.items()}}


def _typical(x):
    """A sum whose terms cancel is small, but has the error of its neighbours."""
    sizes = x.to(torch.complex128).abs()
    return sizes[sizes.isfinite()].median().nan_to_num().clamp(1, 100).item()


def assert_same(actual, expected, tolerance, held=True):
    """A float may be off by `tolerance` times the sum of its size and the typical one. Other values must be equal.

    With `held`, a dtype that the adapter holds as float32 is expected as that.
    """
    torch.testing.assert_close(actual["numbers"], expected["numbers"], rtol=tolerance, atol=tolerance, equal_nan=True)
    for name in ("results", "gradients", "arguments"):
        assert len(actual[name]) == len(expected[name]), f"the number of {name} differs"
        for mine, theirs in zip(actual[name], expected[name], strict=True):
            if held and (theirs.dtype is torch.bfloat16 or (theirs.dtype is torch.float64 and not has_float64())):
                theirs = theirs.float()
            limit = tolerance if theirs.is_floating_point() or theirs.is_complex() else 0
            limits = {"rtol": limit, "atol": limit and limit * _typical(theirs), "equal_nan": True}
            torch.testing.assert_close(mine, theirs, **limits, msg=lambda text, name=name: f"{name}: {text}")


def check(device, function, *args, layout="contiguous", tolerance=None, **kwargs):
    """`function` does on the adapter what it does on the CPU, or raises on both."""
    try:
        expected = evaluate(function, args, kwargs, "cpu", layout)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        try:
            evaluate(function, args, kwargs, device, layout)
        except (RuntimeError, IndexError, TypeError, ValueError):
            return
        raise AssertionError(f"only the CPU raises: {error}") from error
    if tolerance is None:
        half = any(x.dtype is torch.float16 for x in (*expected["results"], *expected["arguments"]))
        tolerance = TOLERANCE[torch.float16 if half else torch.float32]
    actual = evaluate(function, args, kwargs, device, layout)
    assert_same(actual, expected, tolerance)
