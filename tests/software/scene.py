"""The objects that each script of test_commands.py starts with. Importing it needs the adapter loaded."""

from tests.software.bytecode import container, into, literal, op, r
from tests.software.direct3d import READBACK, Descriptors, Device, List, Queue
from tests.software.windows.dxbc.tokens import Kind

device = Device()
queue, commands, heap, signature = Queue(device), List(device), Descriptors(device), device.signature()
commands.bind(heap, signature)
a, b, c, result = device.buffer(), device.buffer(), device.buffer(), device.buffer(heap=READBACK)
u0, u1 = into(0, kind=Kind.BUFFER), into(1, kind=Kind.BUFFER)


def shader(*program, threads=1):
    declarations = op("dcl_uav_raw", u0), op("dcl_uav_raw", u1), op("dcl_thread_group", [threads, 1, 1])
    return device.pipeline(container(*declarations, *program))


def storing(kind, threads=1, *before):
    """Each thread stores its identifier of this kind, in the same place."""
    return shader(*before, op("store_raw", u0, literal(0), [2 | 4 | kind << 12]), threads=threads)


def finish():
    queue.wait(queue.submit(commands.close()))


# Sets u1 to u0 + 1.
increment = shader(
    op("ld_raw", into(0), literal(0), r(0, kind=Kind.BUFFER)),
    op("iadd", into(0), r(0), literal(1)),
    op("store_raw", u1, literal(0), r(0)),
)
