"""What it costs to average ResNet-50's gradients, with nothing to overlap it.

python -m keras_dml run --workers 2 benchmarks/exchange.py
"""

import statistics
import time
from collections.abc import Callable

import keras
import torch

import keras_dml
from keras_dml.parallel import buckets, job


def milliseconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(12):
        job.gather("time", None)
        start = time.perf_counter()
        work()
        keras_dml.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[3:])


def main() -> None:
    grads = [x.value.detach() for x in keras.applications.ResNet50(weights=None).trainable_weights]
    exchange = buckets.Buckets(grads, "timing")
    turn = buckets._turn(grads[0].device)
    flats = exchange._flats
    hosts = [x.cpu() for x in exchange._flats]

    def whole() -> None:
        for number, flat in enumerate(flats):
            buckets._send(flat, not number, turn=turn)
        for flat in flats:
            buckets._receive(out=flat, turn=turn)

    parts = {
        "reading back": lambda: [buckets.memory.fetch(x) for x in flats],
        "gloo": lambda: [work.wait() for work in [torch.distributed.all_reduce(x, async_op=True) for x in hosts]],
        "uploading": lambda: [*map(buckets.buffers.copy_from, hosts, flats)],
        "the whole exchange": whole,
        "one small message": lambda: job.gather("agree", 1),
    }
    print(f"{sum(x.nbytes for x in grads) / 1e6:.0f} MB in {len(flats)} buckets, {job.size()} workers")
    for name, work in parts.items():
        print(f"{milliseconds(work):8.1f} ms  {name}")


if __name__ == "__main__":
    main()
