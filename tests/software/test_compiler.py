"""DXIL operations whose edge cases ordinary tensors seldom reach, run through LLVM's JIT."""

import contextlib
import ctypes
import struct

import pytest

from keras_dml.kernels.dxil import builder
from keras_dml.kernels.dxil.bitcode import FLOAT
from keras_dml.software.compiler import arithmetic, buffers, rewrites, threads
from keras_dml.software.compiler.builder import Builder
from keras_dml.software.compiler.container import read_bitcode
from keras_dml.software.compiler.opcodes import DxilOp
from keras_dml.software.compiler.translate import translate

PAIR, CARRY = "{i32,i32}", "{i32,i1}"
NAN, INFINITY = "float 0x7FF8000000000000", "float 0x7FF0000000000000"


@pytest.fixture
def evaluate(toolchain):
    """Runs the instructions that `write(builder)` emits, and gives the bits of its value as a signed number."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()

    def evaluate(write):
        b = Builder(False, {})
        value = write(b)
        value = b.cast("bitcast" if value.startswith("float") else "zext", value, "i32")
        source = "\n".join([*b.declarations.values(), "define i32 @f() {", *b.lines, f"ret {value}", "}"])
        machine = llvm.Target.from_default_triple().create_target_machine()
        with llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine) as engine:
            engine.finalize_object()
            return ctypes.CFUNCTYPE(ctypes.c_int32)(engine.get_function_address("f"))()

    return evaluate


def typed(operands):
    return [x if isinstance(x, str) else f"{'float' if isinstance(x, float) else 'i32'} {x}" for x in operands]


def bits(number):
    return struct.unpack("i", struct.pack("f", number))[0] if isinstance(number, float) else number


@pytest.mark.parametrize(
    ("op", "result", "operands", "expected"),
    [
        (DxilOp.SATURATE, "float", [1.5], 1.0),
        (DxilOp.SATURATE, "float", [NAN], 0.0),
        (DxilOp.IS_NAN, "i1", [NAN], 1),
        (DxilOp.IS_INF, "i1", [INFINITY], 1),
        (DxilOp.IS_FINITE, "i1", [NAN], 0),
        (DxilOp.FRACTION, "float", [-1.25], 0.75),
        (DxilOp.RSQRT, "float", [4.0], 0.5),
        (DxilOp.ROUND_NEAREST_EVEN, "float", [2.5], 2.0),
        (DxilOp.FMAX, "float", [NAN, 2.0], 2.0),
        (DxilOp.DOT3, "float", [1.0, 2.0, 3.0, 4.0, 5.0, 6.0], 32.0),
        (DxilOp.COUNT_BITS, "i32", ["i64 -1"], 64),
        (DxilOp.FIRST_BIT_LOW, "i32", [8], 3),
        (DxilOp.FIRST_BIT_HIGH, "i32", [8], 28),
        (DxilOp.FIRST_BIT_HIGH, "i32", [0], -1),
        (DxilOp.FIRST_BIT_SIGNED_HIGH, "i32", [-9], 28),
        (DxilOp.EXTRACT_BITS, "i32", [4, 4, 0x1F0], 15),
        (DxilOp.EXTRACT_SIGNED_BITS, "i32", [4, 4, 0x1E0], -2),
        (DxilOp.INSERT_BITS, "i32", [4, 8, 0x1A, 0xFFFF], 0xFAFF),
        (DxilOp.DOUBLE_TO_SINT32, "i32", ["double 1.0e20"], 2**31 - 1),
        (DxilOp.DOUBLE_TO_UINT32, "i32", ["double -1.0"], 0),
        (DxilOp.IMUL, PAIR, [-2, 3], (-1, -6)),
        (DxilOp.UMUL, PAIR, [-2, 3], (2, -6)),
        (DxilOp.UDIV, PAIR, [7, 2], (3, 1)),
        (DxilOp.UDIV, PAIR, [7, 0], (-1, -1)),
        (DxilOp.UADD_CARRY, CARRY, [-1, 2], (1, 1)),
        (DxilOp.USUB_BORROW, CARRY, [1, 2], (-1, 1)),
        (DxilOp.SPLIT_DOUBLE, PAIR, ["double 1.0"], (0, 0x3FF00000)),
    ],
)
def test_arithmetic(evaluate, op, result, operands, expected):
    def whole(b):
        return arithmetic.WRITERS[op](b, op, result, typed(operands))

    def field(index):
        return lambda b: b.emit(result.strip("{}").split(",")[index], f"extractvalue {whole(b)}, {index}")

    if isinstance(expected, tuple):
        assert (evaluate(field(0)), evaluate(field(1))) == expected
    else:
        assert evaluate(whole) == bits(expected)


@pytest.mark.parametrize(("left", "right", "expected"), [(-7, 2, -3), (7, 0, -1), (-(2**31), -1, -(2**31))])
def test_signed_division_never_traps(evaluate, left, right, expected):
    assert evaluate(lambda b: arithmetic.divide(b, "sdiv", *typed([left, right]))) == expected


def test_every_opcode_has_one_translation():
    assert sorted([*arithmetic.WRITERS, *buffers.LITERAL_OPERANDS, *threads.LITERAL_OPERANDS]) == sorted(DxilOp)


def test_an_unknown_operation_is_named():
    shader = """define void @main() {
  %0 = call i32 @dx.op.waveGetLaneIndex(i32 111)
  ret void
}
!dx.entryPoints = !{!0}
!0 = !{ptr @main, !"main", null, !1, !2}
!1 = !{null, null, null, null}
!2 = !{i32 4, !3}
!3 = !{i32 64, i32 1, i32 1}
"""
    with pytest.raises(NotImplementedError, match=r"111 \(waveGetLaneIndex\)"):
        translate(shader, ptx=False)


def test_a_container_without_dxil_is_refused():
    with pytest.raises(ValueError, match="no DXIL part"):
        read_bitcode(b"DXBC" + bytes(24) + struct.pack("<II", 1, 36) + b"RTS0" + bytes(4))


@pytest.mark.parametrize(
    ("there", "back"),
    [
        ("fptrunc float %0 to half", "fpext half %1 to float"),
        ("call i32 @dx.op.legacyF32ToF16(i32 130, float %0)", "call float @dx.op.legacyF16ToF32(i32 131, i32 %1)"),
    ],
)
def test_a_round_trip_through_float16_is_dropped_unless_it_is_precise(there, back):
    assert "bitcast float %0 to float" in rewrites.rewrite(f"%1 = {there}\n%2 = {back}")
    for text in (f"%1 = {there}, !dx.precise !7\n%2 = {back}", f"%1 = {there}\n%2 = {back}, !dx.precise !7"):
        assert rewrites.rewrite(text) == text


@pytest.mark.parametrize(
    ("order", "yes", "no", "expected"),
    [
        ("ogt", "%0", "%1", "maxnum"),
        ("ule", "%0", "%1", "minnum"),
        ("olt", "%1", "%0", "maxnum"),
        ("ogt", "%0", "%9", ""),
    ],
)
def test_a_select_on_a_comparison_of_its_operands_becomes_an_extreme(order, yes, no, expected):
    text = f"%2 = fcmp fast {order} float %0, %1\n%3 = select i1 %2, float {yes}, float {no}"
    assert f"llvm.{expected}" in rewrites.rewrite(text) if expected else rewrites.rewrite(text) == text


@pytest.mark.parametrize(
    ("floats", "views", "fault"), [(8192, 64, None), (8193, 1, "32772 bytes"), (1, 65, "65 views")]
)
def test_a_shader_over_the_limits_is_refused(toolchain, monkeypatch, floats, views, fault):
    from keras_dml.software.compiler.backend import Backend

    monkeypatch.setattr(builder, "_MAX_SHARED", 1 << 20)
    monkeypatch.setattr(builder, "_MAX_VIEWS", 100)
    shader = builder.Shader(1, [builder.View(FLOAT)] * views)
    shader.shared(FLOAT, floats)
    with pytest.raises(ValueError, match=fault) if fault else contextlib.nullcontext():
        Backend("x86-64", []).translate(shader.finish())
