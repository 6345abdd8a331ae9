"""Direct3D commands on the adapter: when and in what order they run, and what the strict adapter reports."""

import textwrap

import pytest

SCENE = """
from tests.software.direct3d import *
from tests.software.scene import *
"""
STEP = "commands.dispatch(increment, heap.table(a, b));"
NEXT = "commands.dispatch(increment, heap.table(b, c));"
SUBMITTED = STEP + "queue.submit(commands.close());"
ALIASES = "memory = device.heap(2 * TILE); a, b = device.placed(memory, 0, 16), device.placed(memory, 0, 16);"
TILES = """memory = device.heap(2 * TILE); a, b = device.reserved(TILE), device.reserved(TILE)
queue.map_tile(a, memory, 1); queue.map_tile(b, memory, {});"""
COPY_THEN_READ = "commands.copy(a, device.buffer()); {} commands.dispatch(increment, heap.table(b, c)); finish()"

# Each script has a gap. Empty, it gives this report; filled, none.
FAULTS = {
    "read after write": (STEP + "{}" + NEXT + "finish()", "commands.barrier();", "reads what a dispatch writes"),
    "write after read": (NEXT + "{}" + STEP + "finish()", "commands.barrier(b);", "writes what a dispatch reads"),
    "barrier for another buffer": (
        STEP + "commands.barrier(a); {}" + NEXT + "finish()",
        "commands.barrier(b);",
        "no barrier",
    ),
    "write after fill": (
        "commands.fill(heap.view(b), 0); {}" + STEP + "finish()",
        "commands.barrier();",
        "a dispatch writes what a fill writes",
    ),
    "twice in place": (
        "t = heap.table(a, a); commands.dispatch(increment, t); commands.dispatch(increment, t, 0{}); finish()",
        "+ 1",
        "with no barrier between them (commands 0 and 1",
    ),
    "views that overlap": (
        "a = device.buffer(64); commands.dispatch(increment, min(heap.view(c), heap.view(a, 4, 8)));"
        "commands.dispatch(increment, min(heap.view(a, 8{}), heap.view(b))); finish()",
        "+ 4",
        "no barrier",
    ),
    "two lists in one call": (
        STEP
        + "first, commands = commands.close(), List(device); commands.bind(heap, signature);"
        + NEXT
        + "lists = [first, commands.close()]; {} queue.submit(*lists)",
        "queue.submit(lists.pop(0));",
        "no barrier",
    ),
    "aliased buffers": (ALIASES + COPY_THEN_READ, "commands.alias();", "a dispatch reads what a copy writes"),
    "UAV barrier after a copy": (
        ALIASES + COPY_THEN_READ.format("commands.barrier(); {}"),
        "commands.alias();",
        "a dispatch reads what a copy writes",
    ),
    "copy without a transition": (
        STEP + "commands.barrier(); {} commands.copy(result, b); finish()",
        "commands.transition(b, UNORDERED_ACCESS, COPY_SOURCE);",
        "a copy needs a buffer in the state COPY_SOURCE, and its state is UNORDERED_ACCESS",
    ),
    "dispatch without a transition": (
        "commands.copy(c, a); {}" + STEP + "finish()",
        "commands.transition(a, COPY_SOURCE, UNORDERED_ACCESS);",
        "a dispatch needs a buffer in the state UNORDERED_ACCESS",
    ),
    "transition from the wrong state": (
        STEP + "commands.transition(b, {} COPY_DEST, COPY_SOURCE); finish()",
        "UNORDERED_ACCESS or",
        "a transition starts from the state COPY_DEST",
    ),
    "copy to an upload heap": ("commands.copy({} device.buffer(heap=UPLOAD), a); finish()", "b or", "is GENERIC_READ"),
    "submitted while running": (SUBMITTED + "{} queue.submit(commands)", "queue.wait();", "again while it still runs"),
    "submitted before Close": (STEP + "{} queue.submit(commands)", "commands.close();", "submitted before Close"),
    "recorded after Close": ("commands.close(); {} commands.copy(a, b)", "commands.reset();", "recorded after Close"),
    "closed twice": ("commands.close(); {} commands.close()", "commands.reset();", "closed twice"),
    "reset before Close": ("{}commands.reset()", "commands.close();", "reset before Close"),
    "another queue's list": ("queue.submit(List(device, {} DIRECT).close())", "COMPUTE or", "to a queue of type 2"),
    "allocator reset early": (SUBMITTED + "{} commands.allocator.call(8)", "queue.wait();", "was reset while"),
    "list of a reset allocator": (
        "commands.close().allocator.call(8); {} queue.submit(commands)",
        "commands.reset(); commands.close();",
        "after its allocator was reset",
    ),
    **{
        f"{interface} released in use": (
            SUBMITTED + f"{{}} {name}.release(); software.counters()",
            "queue.wait();",
            f"an ID3D12{interface} was released while submitted work uses it",
        )
        for name, interface in [
            ("a", "Resource"),
            ("increment", "PipelineState"),
            ("signature", "RootSignature"),
            ("heap", "DescriptorHeap"),
            ("commands.allocator", "CommandAllocator"),
            ("queue", "CommandQueue"),
        ]
    },
    "released before submission": (
        STEP + "{} b.release(); queue.wait(queue.submit(commands.close()))",
        "b.call(1);",
        "an ID3D12Resource was released before",
    ),
    "descriptor overwritten": (
        "t = heap.table(a, b); commands.dispatch(increment, t); queue.submit(commands.close()); {} heap.view(c, at=t)",
        "queue.wait();",
        "a descriptor was overwritten",
    ),
    "table of another heap": (
        "heap = Descriptors(device); {}" + STEP + "finish()",
        "commands.bind(heap, signature);",
        "register u0, which is not bound",
    ),
    "no pipeline": ("commands.dispatch({} None, heap.table(a, b))", "increment or", "a dispatch has no pipeline"),
    **{
        f"groups along {axis}": (
            f"commands.dispatch(increment, heap.table(a, b), 0, [1 + (65535 {{}}) * (k == '{axis}') for k in 'xyz'])",
            "- 1",
            "the limit is 65535 an axis",
        )
        for axis in "xyz"
    },
    "typed view too long": (
        "heap.view(device.buffer(2**29 + 4), 0, 2**27 + 1 {}, UINT); heap.view(device.buffer(2**30), 0, 2**28, RAW)",
        "- 1",
        "a typed view has 134217729 elements",
    ),
    "raw view misaligned": ("heap.view(device.buffer(64), 1 {})", "* 4", "starts at byte 4"),
    "view of a read-back buffer": ("heap.view({} result)", "a or", "lacks ALLOW_UNORDERED_ACCESS"),
    "view past the end": ("heap.view(a, 0, 5 {})", "- 1", "a view of 20 bytes at 0 leaves a buffer of 16"),
    "query past the end": ("commands.timestamp(device.queries(2), 2 {})", "- 1", "a query of 8 bytes at 16"),
    "queries misaligned": ("commands.resolve(device.queries(1), 1, result, 4 {})", "* 2", "resolved to byte 4"),
}
CHECK = "\nprint(*software.take_reports(), sep='\\n', end=''); assert not software.take_reports()"


@pytest.fixture
def play(with_dxbc):
    return lambda code, strict=1: with_dxbc(SCENE + textwrap.dedent(code), SOFTDML_STRICT=strict)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_reported_and_its_remedy_is_not(play, name):
    script, remedy, report = FAULTS[name]
    reports, errors = play(script.format("") + CHECK)
    assert report in reports and f"softdml: invalid: {reports.splitlines()[0]}" in errors
    assert play(script.format(remedy) + CHECK) == ("", "")


def test_tiles_are_followed_to_their_heap(play, toolchain):
    def reports(code):
        return play(code + CHECK)[0]

    assert "no barrier" in reports(TILES.format(1) + COPY_THEN_READ.format(""))
    assert reports(TILES.format(0) + COPY_THEN_READ.format("")) == ""
    assert "an ID3D12Heap was released while" in reports(TILES.format(0) + SUBMITTED + "memory.release(); queue.wait()")


@pytest.mark.parametrize(("value", "strict"), [("1", True), (" 1\t", True), ("0", False), (" ", False)])
def test_only_the_strict_adapter_reports(play, value, strict):
    assert ("no barrier" in play(STEP + NEXT + "finish()" + CHECK, value)[0]) == strict


def test_a_fault_that_repeats_is_reported_twenty_times_until_taken(play):
    play("""
        for _ in range(2):
            for _ in range(50):
                commands.close()
            assert len(software.take_reports()) == 20
    """)


@pytest.mark.parametrize(("strict", "expected"), [(0, "0 2 4 7 11"), (1, "4294967295 1 0 0 0")])
def test_new_memory_and_the_order_of_dispatches_groups_and_threads(play, strict, expected):
    code = """
        print(queue.download(a)[0])
        for buffer in (a, b):
            commands.fill(heap.view(buffer), 0)
        commands.barrier()
        commands.dispatch(increment, heap.table(a, b))
        commands.dispatch(increment, heap.table(b, c))
        outputs = [device.buffer() for _ in range(3)]
        commands.dispatch(storing(Kind.GROUP_ID), heap.table(outputs[0]), groups=(5, 2, 3))
        commands.dispatch(storing(Kind.THREAD_ID_IN_GROUP, 8), heap.table(outputs[1]))
        commands.dispatch(storing(Kind.THREAD_ID_IN_GROUP, 12, op("sync", flags=1 << 11)), heap.table(outputs[2]))
        finish()
        print(*(queue.download(buffer)[0] for buffer in (c, *outputs)))
    """
    assert play(code, strict)[0].split() == expected.split()


def test_doubles_keep_their_denormals(play):
    code = """
        commands.fill(heap.view(a), 3)
        commands.barrier()
        doubling = op("ld_raw", into(0), literal(0), r(0, kind=Kind.BUFFER)), op("dadd", into(0), r(0), r(0))
        commands.dispatch(shader(*doubling, op("store_raw", u1, literal(0), r(0))), heap.table(a, b))
        finish()
        assert queue.download(b) == [6] * 4
    """
    assert play(code) == ("", "")


@pytest.mark.parametrize(
    "waiting",
    [
        "queue.wait(1)",
        "queue.fence.call(9, 1, event())",
        "while queue.poll() < 1: pass",
        "software.counters()",
        "for _ in range(32): queue.submit(List(device).close())",
    ],
)
def test_work_runs_when_it_is_waited_for(play, waiting):
    play(f"""
        import ctypes, os, sys

        def event():
            return ctypes.windll.kernel32.CreateEventW(None, 0, 0, None) if sys.platform == "win32" else os.eventfd(0)

        commands.fill(heap.view(a), 7)
        commands.transition(a, UNORDERED_ACCESS, COPY_SOURCE)
        commands.copy(result, a)
        queue.submit(commands.close())
        assert queue.poll() == 0 and read(result) == [0] * 4
        {waiting}
        assert read(result) == [7] * 4 and queue.poll() >= 1
    """)


@pytest.mark.parametrize("strict", [0, 1])
def test_queues_wait_for_each_other_and_not_the_host(play, strict):
    code = f"""
        other, bystander, gate = Queue(device), Queue(device), device.fence()
        commands.fill(heap.view(a), 7)
        other.wait_on_device(gate, 1)
        queue.wait_on_device(other.fence, other.submit(commands.close()))
        copying = List(device)
        copying.copy(result, a)
        queue.submit(copying.close())
        assert software.counters().readbacks == 0
        bystander.submit(List(device).close())
        queue.submit(List(device).close())
        gate.call(10, 1)
        queue.wait(1)
        assert read(result) == [7] * 4
        assert (queue.poll(), bystander.poll()) == {(1, 0) if strict else (2, 1)}
    """
    assert play(code, strict) == ("", "")


@pytest.mark.parametrize("strict", [0, 1])
def test_a_list_counts_each_time_that_it_runs_and_reads_its_descriptors_then(play, strict):
    code = """
        table = heap.table(a, a)
        commands.copy(a, device.buffer(heap=UPLOAD))
        commands.transition(a, COPY_DEST, UNORDERED_ACCESS)
        commands.dispatch(increment, table)
        commands.close()
        assert software.counters().dispatches == software.counters().uploads == 0
        for target in (b, c):
            heap.view(target, at=table + heap.size)
            queue.wait(queue.submit(commands))
        software.skip_kernels(True)
        heap.view(a, at=table + heap.size)
        queue.submit(commands)
        software.skip_kernels(False)
        commands.reset()
        counted = software.counters()
        assert (counted.dispatches, counted.uploads, counted.uploaded_bytes) == (3, 3, 48), counted
        assert [queue.download(buffer)[0] for buffer in (a, b, c)] == [0, 1, 1]
    """
    assert play(code, strict) == ("", "")


@pytest.mark.parametrize("strict", [0, 1])
def test_timestamps_are_taken_in_order_as_commands_run(play, strict):
    code = """
        import time

        start = time.perf_counter()
        seconds = queue.time_copies([1 << 24, 1 << 24])
        assert min(seconds) > 0 and sum(seconds) < time.perf_counter() - start, seconds
    """
    assert play(code, strict) == ("", "")


def test_a_group_over_the_limit_is_refused(play):
    code = """
        import pytest

        storing(Kind.GROUP_ID, 1024)
        with pytest.raises(AssertionError):
            storing(Kind.GROUP_ID, 1025)
    """
    assert "groups of 1025 threads" in play(code)[1]
