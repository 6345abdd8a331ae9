"""Checks the engine's timestamp queries against the host's clock. It needs neither torch nor Keras.

PYTHONPATH=. python benchmarks/nvidia/run.py python benchmarks/nvidia/timestamps.py
"""

import sys
import time

from tests.software.direct3d import Device, Queue


def main() -> None:
    queue = Queue(Device())
    start = time.perf_counter()
    _, short, long = queue.time_copies([1 << 20, 1 << 20, 1 << 30])
    whole = time.perf_counter() - start
    print(f"Copies of 1 MiB and 1 GiB took {1e3 * short:.3f} and {1e3 * long:.3f} ms, out of {1e3 * whole:.0f} ms.")
    if not 0 < 10 * short < long < whole:
        sys.exit("These times cannot be right.")


if __name__ == "__main__":
    main()
