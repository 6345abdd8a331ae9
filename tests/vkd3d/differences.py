"""The checks whose results on vkd3d are not the CPU's, by cause. One that starts to pass must leave the list."""

import os

import pytest

ON_EVERY_DRIVER = {
    "Direct3D converts to float16 toward zero": ["float32 to float16"],
    "vkd3d converts a float32 of 2^31 or more to the largest int64": [
        "float32 to int64",
        "large int64 quotient",
    ],
}
ON_LAVAPIPE = {"lavapipe gives 0 for every power of zero": ["power of special values"]}
KNOWN = ON_EVERY_DRIVER | (ON_LAVAPIPE if "lvp_icd" in os.environ.get("VK_DRIVER_FILES", "") else {})


def cases(names):
    """Parameters for a test, of which the listed ones must fail an assertion."""
    causes = {name: cause for cause, listed in KNOWN.items() for name in listed}
    expected = {name: pytest.mark.xfail(reason=causes[name], raises=AssertionError, strict=True) for name in causes}
    return [pytest.param(name, marks=expected.get(name, ())) for name in names]
