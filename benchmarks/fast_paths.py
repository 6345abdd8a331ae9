"""Counts what a fast path saves a training step, from a plain list and fused, with kernels skipped.

    python benchmarks/fast_paths.py resnet50:none resnet50:BatchNormalization.call+nn.relu

After the colon are parts of the names that `doctor --patches` lists. Those patches are undone. Matmuls are left to
DirectML.
"""

import sys

import keras_dml
from keras_dml import patching, software
from keras_dml.cli.bench import models


def costs(case: str) -> str:
    from keras_dml.compiler.passes import eliminate_dead_code
    from keras_dml.executors import fitting
    from keras_dml.executors.tiers import COMMAND_LIST, FUSED_LIST

    name, _, wanted = case.partition(":")
    model, x, y, batch = models.build(name, models.SIZES["full"])
    applied = [each for each in patching.declared("keras_dml.keras_patches") if each.new is not None]
    undone = [each for each in applied if any(part in each.target for part in wanted.split("+"))]
    for each in undone:
        each.undo()
    model.fit(x[: 3 * batch], y[: 3 * batch], batch_size=batch, verbose=0)
    for each in undone:
        each.apply()
    found = []
    for entry in model.train_function.cache.entries.values():
        for tier in (COMMAND_LIST, FUSED_LIST.choosing(lambda site: None)):
            made = tier.build(eliminate_dead_code(entry.graph))
            launches = made.schedule.launches
            dispatches, touched, peak = len(launches), sum(x.bytes for x in launches), fitting.peak(made.graph)
            found.append(
                f"{tier.name} {dispatches:,} dispatches, {touched >> 20:,} MiB touched, {peak >> 20:,} at most"
            )
    return f"{case} ({len(undone)} undone): {'; '.join(found) or 'not recorded'}"


if __name__ == "__main__":
    keras_dml.use_device("software")
    software.skip_kernels(True)
    for argument in sys.argv[1:] or sys.exit(__doc__):
        print(costs(argument), flush=True)
