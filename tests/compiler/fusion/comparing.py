"""Runs a function eagerly and from a fused list."""

import torch

from keras_dml import engines
from keras_dml.compiler.record.recording import record
from keras_dml.d3d12.dxcore import Facts
from keras_dml.engines import targets
from keras_dml.executors import background
from keras_dml.executors.tiers import FUSED_LIST
from keras_dml.executors.validation import trial
from keras_dml.ops.normalization import moments


def always(number):
    """A choice of this candidate for every matmul, or of the last if there are fewer."""
    return lambda site: site.candidates[min(number, len(site.candidates) - 1)]


def use_target(monkeypatch, **sizes):
    """Compile as for an adapter with these sizes, at which small tensors take the paths of large ones."""
    target = (engine := engines.current()).target
    monkeypatch.setattr(engine, "target", lambda device: target(device)._replace(**sizes))


def as_on(monkeypatch, vendor, **sizes):
    """Compile as for an integrated GPU of this maker's."""
    target = targets.of(Facts({"amd": "1002:15DD", "intel": "8086:9A49"}[vendor], is_integrated=True))
    use_target(monkeypatch, **target._asdict() | sizes)


def for_small_gpus(x):
    """Work on (2, 16, 40, 40) with a tiled matmul, a variance, and a sum that stores its terms."""
    y = torch.conv2d(x, x[0, :, :16, :9].reshape(16, 16, 3, 3), padding=1)
    return [y, *moments(x, 1), z := x.relu() + 1, z.sum((0, 2, 3))]


def fused(function, inputs, choose=None, is_tried=False):
    """Its recording. The graph is `executable.graph`."""
    attempt = record(lambda given: list(function(*given)), [x.clone() for x in inputs], [])
    recording = attempt.finish((FUSED_LIST.choosing(choose) if choose else FUSED_LIST).build)
    assert not isinstance(recording, str), recording
    if is_tried:  # It must convict nothing that is right.
        background.finish(trial.run(recording.executable.graph))
    return recording


def names(recording):
    return [each.name for each in recording.executable.graph.instructions]


def assert_within_rounding(actual, expected, tolerance=None, note=""):
    """With the same NaNs and infinities. The scale is an element's size plus its tensor's median size."""
    for at, (mine, theirs) in enumerate(zip(actual, expected, strict=True)):
        mine, theirs = mine.detach().cpu(), theirs.detach().cpu()
        relative = (tolerance or (2e-3 if mine.dtype is torch.float16 else 3e-6)) * mine.is_floating_point()
        scale = theirs.double().nan_to_num(0, 0, 0).abs().median().clamp(1e-3, 100).item()
        explain = f"{note} result {at}: ".__add__
        torch.testing.assert_close(mine, theirs, rtol=relative, atol=relative * scale, equal_nan=True, msg=explain)


def check(function, *inputs, tolerance=None, note="", choose=None, is_tried=False):
    """Fused is within rounding of eager, and repeats exactly. Gives the recording."""
    recording = fused(function, [x.flip(0) for x in inputs], choose, is_tried)
    own = [[x.clone() for x in inputs] for _ in range(3)]
    first, second, expected = recording(own[0]), recording(own[1]), function(*own[2])
    assert_within_rounding([*first, *own[0]], [*expected, *own[2]], tolerance, note)
    torch.testing.assert_close([x.cpu() for x in first], [x.cpu() for x in second], rtol=0, atol=0, equal_nan=True)
    return recording
