"""Measures what recomputation costs a fused training step: on a card of 2 GB, against one with memory to spare.

    python benchmarks/recomputation.py --dry
    python benchmarks/nvidia/run.py python benchmarks/recomputation.py --only resnet50 unet

It needs the software adapter's Direct3D, whose memory can be limited. --dry skips the kernels, which leaves counts.
Without it, all the models compile at once, in two processes each, and are then timed one at a time.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import keras_dml
from keras_dml import software
from keras_dml.reporting import aligned

APPLICATIONS = {
    "resnet50": "ResNet50",
    "efficientnet": "EfficientNetB0",
    "densenet": "DenseNet121",
    "convnext": "ConvNeXtTiny",
}
STEPS = 30
SPARE_MB = 70000


def unet() -> Any:
    """Four levels from 32 filters, with batch norms, on images of 512 by 512."""
    import keras
    from keras import layers

    def block(x: Any, width: int) -> Any:
        for _ in range(2):
            x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(width, 3, padding="same")(x)))
        return x

    x = inputs = keras.Input((512, 512, 3))
    skips = []
    for width in (32, 64, 128, 256):
        skips.append(block(x, width))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 512)
    for width in (256, 128, 64, 32):
        x = block(layers.Concatenate()([layers.Conv2DTranspose(width, 2, 2)(x), skips.pop()]), width)
    return keras.Model(inputs, layers.Conv2D(3, 1, activation="softmax")(x))


def measure(name: str, is_dry: bool) -> dict[str, float]:
    keras_dml.use_device(0 if keras_dml.is_available() else "software")
    software.skip_kernels(is_dry)
    import keras

    model = unet() if name == "unet" else getattr(keras.applications, APPLICATIONS[name])(weights=None, classes=100)
    model.compile("adam", "sparse_categorical_crossentropy")
    batch = 4 if name == "unet" else 32
    x = np.random.default_rng(0).integers(0, 256, (STEPS * batch, *model.input_shape[1:]), "uint8")
    y = np.zeros((len(x), *model.output_shape[1:-1]), "int32")
    model.fit(x[: 3 * batch], y[: 3 * batch], batch_size=batch, verbose=0)
    with keras_dml.profile() as profile:  # It waits for the fused list.
        model.fit(x[:batch], y[:batch], batch_size=batch, verbose=0)
    print("ready", flush=True)
    sys.stdin.readline()
    model.fit(x[: 5 * batch], y[: 5 * batch], batch_size=batch, verbose=0)
    start = time.perf_counter()
    with keras_dml.track() as report:
        model.fit(x, y, batch_size=batch, verbose=0)
    (costs,) = report.costs.values()
    return {
        "ms": 1000 * (time.perf_counter() - start) / STEPS,
        "arena": costs.bytes,
        "dispatches": costs.dispatches,
        "touched": sum(each.bytes for each in profile.kernels) / profile.steps,
        "extra": sum(report.recomputed.values()),
    }


def start_child(name: str, megabytes: int, is_dry: bool) -> subprocess.Popen:
    command = [sys.executable, __file__, "--child", "--only", name, *["--dry"] * is_dry]
    settings = os.environ | {"SOFTDML_MEMORY_MB": str(megabytes), "KERAS_DML_QUIET": "1"}
    return subprocess.Popen(command, env=settings, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def result_of(child: subprocess.Popen) -> dict[str, float]:
    answer = child.communicate("\n")[0]
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return json.loads(answer)


def rows(names: list[str], megabytes: int, is_dry: bool) -> Iterator[list[str]]:
    """The table's rows for some models, which compile at once."""
    children = {x: [start_child(x, each, is_dry) for each in (SPARE_MB, megabytes)] for x in names}
    for child in itertools.chain(*children.values()):
        child.stdout.readline()
    for name, pair in children.items():
        roomy, small = map(result_of, pair)
        more = [f"{small[key] / roomy[key] - 1:+.0%}" for key in ("dispatches", "touched", "ms")]
        sizes = [f"{int(each['arena']) >> 20:,}" for each in (roomy, small)]
        yield [name, *sizes, *more[:2], f"{small['extra']:+.0%}", "-" if is_dry else more[2]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=[*APPLICATIONS, "unet"], default=[*APPLICATIONS, "unet"])
    parser.add_argument("--megabytes", type=int, default=2048, help="the small card's (default: %(default)s)")
    parser.add_argument("--dry", action="store_true")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return print(json.dumps(measure(options.only[0], options.dry)))
    table = [["Model", "MiB with room", "MiB", "Dispatches", "Bytes touched", "Work, estimated", "Time"]]
    for names in [[x] for x in options.only] if options.dry else [options.only]:
        table += rows(names, options.megabytes, options.dry)
    print("\n".join(aligned(table, 1)))


if __name__ == "__main__":
    main()
