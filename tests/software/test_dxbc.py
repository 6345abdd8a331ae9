"""Small shader model 5 programs, run through LLVM's JIT. DirectML's own run under Wine, with `.ci/wine`."""

import ctypes
import math
import struct

import pytest

from tests.software.bytecode import IF_NONZERO, NULL, OPCODES, SATURATE, assemble, into, literal, op, r, words
from tests.software.windows import dxbc
from tests.software.windows.dxbc.numbers import OPERATIONS
from tests.software.windows.dxbc.tokens import Kind


@pytest.fixture
def run(toolchain):
    """Runs one thread, and gives the four words of register 0."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()

    def run(*program, strict=False):
        buffer = into(0, kind=Kind.BUFFER)
        code = assemble(op("dcl_uav_raw", buffer), *program, op("store_raw", buffer, literal(0), r(0)))
        module = llvm.parse_assembly(dxbc.translate(code))
        module.verify()
        output = (ctypes.c_uint32 * 4)()
        arguments = struct.pack("256xPI", ctypes.addressof(output), 16).ljust(1024, b"\0") + struct.pack("Q", strict)
        with llvm.create_mcjit_compiler(module, llvm.Target.from_default_triple().create_target_machine()) as engine:
            engine.finalize_object()
            entry = ctypes.c_void_p.from_address(engine.get_global_value_address("kernel")).value
            function = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int] * 5, ctypes.c_void_p)(entry)
            function(arguments, 0, 0, 0, 0, 1, None)
        return list(output)

    return run


def test_a_register_can_be_its_own_source(run):
    assert run(op("mov", into(0), literal(1, 2, 3, 4)), op("mov", into(0, "xyz"), r(0, "yxxx"))) == [2, 1, 1, 4]


def test_modifiers_follow_the_instructions_type(run):
    assert run(
        op("mov", into(1), literal(3, -2.0, 0, 0)),
        op("iadd", into(0, "x"), r(1, "x", modifier=1), literal(1)),
        op("mov", into(0, "y"), r(1, "y", modifier=1)),
        op("mul", into(0, "z"), r(1, "y", modifier=3), literal(2.0)),
        op("mov", into(0, "w"), r(1, "y", modifier=2), flags=SATURATE),
    ) == words(-2, 2.0, -4.0, 1.0)


def test_two_destinations_shifts_and_truth(run):
    assert run(
        op("udiv", into(0, "x"), into(0, "y"), literal(7), literal(2)),
        op("imul", NULL, into(1, "x"), literal(-2), literal(3)),
        op("ishl", into(0, "z"), r(1, "x"), literal(33)),
        op("ilt", into(0, "w"), r(1, "x"), literal(0)),
    ) == words(3, 1, -12, -1)


def test_a_double_takes_two_components(run):
    assert run(
        op("itod", into(1), literal(3, 5, 0, 0)),
        op("dmul", into(1, "zw"), r(1, "xyxy"), r(1)),
        op("dtof", into(0, "yw"), r(1)),
        op("dlt", into(0, "x"), r(1, "xyxy"), r(1, "zwzw")),
    ) == words(-1, 3.0, 0, 15.0)


def test_a_switch_within_a_loop(run):
    def count(component):
        return op("iadd", into(0, component), r(0, component), literal(1))

    assert run(
        op("loop"),
        op("uge", into(1, "x"), r(0, "x"), literal(5)),
        op("breakc", r(1, "x"), flags=IF_NONZERO),
        count("x"),
        op("switch", r(0, "x")),
        *(op("case", literal(1)), op("case", literal(2)), count("y"), op("break")),
        *(op("case", literal(3)), op("continue")),
        op("endswitch"),
        *(op("if", r(1, "x")), count("z"), op("else"), count("w"), op("endif")),
        op("endloop"),
    ) == [5, 2, 4, 0]


def test_group_memory_has_bounds_and_atomics(run):
    shared = into(0, kind=Kind.GROUP_MEMORY)
    assert run(
        op("dcl_tgsm_raw", shared, [12]),
        op("store_raw", shared, literal(0), literal(1, 2, 3, 4)),
        op("imm_atomic_iadd", into(1, "x"), shared, literal(4), literal(10)),
        op("atomic_cmp_store", shared, literal(0), literal(1), r(1, "x")),
        op("ld_raw", into(0), literal(0), shared),
    ) == [2, 12, 3, 0]


@pytest.mark.parametrize(("strict", "expected"), [(False, (1, -0.5, 0.5)), (True, (1 - 2**-24, 0, 0))])
def test_quotients_and_sines_are_a_drivers_if_strict(run, strict, expected):
    angles = literal(0, 0, -1000 * math.pi - math.pi / 6, 1000 * math.pi + math.pi / 6)
    program = op("div", into(0, "x"), literal(41.0), literal(41.0)), op("sincos", into(0, "zw"), NULL, angles)
    x, _, *sines = struct.unpack("4f", struct.pack("4I", *run(*program, strict=strict)))
    assert x == expected[0] and sines == pytest.approx(expected[1:], abs=1e-3)


@pytest.mark.parametrize("strict", [False, True])
def test_a_select_becomes_a_maximum_and_a_round_trip_is_dropped_if_strict(run, strict):
    assert run(
        op("mov", into(1), literal(math.nan, 1.0001, 0, 0)),
        op("lt", into(2, "x"), r(1, "x"), literal(0.0)),
        op("movc", into(0, "x"), r(2, "x"), literal(0.0), r(1, "x")),
        op("movc", into(0, "y"), r(2, "x"), literal(2.0), r(1, "x")),
        op("f32tof16", into(2, "z"), r(1, "y")),
        op("f32tof16", into(2, "w"), r(1, "y"), flags=15 << 19),  # It is precise.
        op("f16tof32", into(0, "zw"), r(2)),
        strict=strict,
    ) == words(0.0 if strict else math.nan, math.nan, 1.0001 if strict else 1.0, 1.0)


def test_too_much_shared_memory_is_refused(run):
    run(op("dcl_tgsm_raw", into(0, kind=Kind.GROUP_MEMORY), [32768]))
    with pytest.raises(ValueError, match="32772 bytes of shared memory"):
        run(op("dcl_tgsm_raw", into(0, kind=Kind.GROUP_MEMORY), [32772]))


def test_every_operation_has_an_opcode():
    assert set(OPERATIONS) <= set(OPCODES)


def test_an_unknown_instruction_is_named():
    with pytest.raises(NotImplementedError, match="DXBC instruction 69"):
        dxbc.translate(struct.pack("<3I", 0, 3, 69 | 1 << 24))
