"""The checks whose results on vkd3d are not the CPU's, by cause. One that starts to pass must leave the list."""

import pytest

KNOWN = {
    "Direct3D converts to float16 toward zero": ["float32 to float16"],
    "vkd3d or Mesa converts a float32 of 2^31 or more to the largest int64": [
        "float32 to int64",
        "large int64 quotient",
    ],
    "vkd3d or Mesa gives 0 for every power of zero": ["power of special values"],
}


def cases(names):
    """Parameters for a test, of which the listed ones must fail an assertion."""
    causes = {name: cause for cause, listed in KNOWN.items() for name in listed}
    expected = {name: pytest.mark.xfail(reason=causes[name], raises=AssertionError, strict=True) for name in causes}
    return [pytest.param(name, marks=expected.get(name, ())) for name in names]
