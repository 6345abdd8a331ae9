"""Blocks that are alive together never overlap, and the arena is little more than they are."""

import itertools
import random

import pytest

from keras_dml.executors.command_list import packing
from keras_dml.executors.command_list.packing import Lifetime

MAX_BYTES = (1 << 32) - 256

MIB = 1 << 20


def checked(items, parts=()):
    """The bytes of the new parts."""
    places, new_parts = packing.pack(items, parts)
    sizes = [*parts, *new_parts]
    for item, (part, offset) in zip(items, places, strict=True):
        assert offset % 256 == 0 and offset + item.size <= sizes[part] <= MAX_BYTES
    for (a, (here, at)), (b, (there, to)) in itertools.combinations(zip(items, places, strict=True), 2):
        assert here != there or a.last < b.first or b.last < a.first or at + a.size <= to or to + b.size <= at
    return sum(new_parts)


@pytest.mark.parametrize("singly", [0, 20, 2048])
@pytest.mark.parametrize("seed", range(8))
def test_random_lives(seed, singly, monkeypatch):
    monkeypatch.setattr(packing, "_SINGLY", singly)
    rng = random.Random(seed)
    sizes = [rng.randint(1, 1 << rng.randint(1, 25)) for _ in range(12)]
    items = [Lifetime(rng.choice(sizes), first := rng.randrange(60), first + rng.randrange(20)) for _ in range(120)]
    assert checked(items) >= packing.peak(items)
    checked(items, [rng.randint(1, 40 * MIB) for _ in range(5)])


def training(scale):
    """Activations that shrink with depth and are kept for the backward pass, each with short-lived neighbours."""
    sizes = [int(scale * 98 * MIB) >> (layer // 12) >> (2 * (layer % 3 > 0)) for layer in range(48)]
    kept = [Lifetime(size, 2 * at, 200 - 2 * at) for at, size in enumerate(sizes)]
    return kept + [Lifetime(x.size, at, at + 2) for x in kept for at in (x.first, x.last)]


def test_a_training_step_wastes_little():
    assert checked(training(1)) <= 1.05 * packing.peak(training(1))


def test_a_smaller_plan_fits_in_the_parts_of_a_larger():
    assert checked(training(0.7), packing.pack(training(1)).new_parts) == 0


def test_parts_have_the_sizes_that_an_eager_step_has_used():
    items = training(1.01)
    assert set(packing.pack(items).new_parts) <= {x.size for x in items}


def test_an_arena_passes_four_gibibytes_in_parts():
    assert checked([*training(24), Lifetime(MAX_BYTES, 0, 0)]) > 16 << 30


def test_the_work_grows_in_step_with_a_long_sequence(monkeypatch):
    placed, original = [], packing._largest_first
    monkeypatch.setattr(packing, "_largest_first", lambda items, parts: placed.extend(items) or original(items, parts))
    items = [Lifetime(8192 * (1 + at % 4), at, at + 3 if at % 2 else 100_000 - at) for at in range(50_000)]
    assert sum(packing.pack(items).new_parts) <= 1.2 * packing.peak(items)
    assert len(placed) < 2200
