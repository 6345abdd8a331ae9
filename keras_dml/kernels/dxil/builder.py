"""Builds a compute shader for shader model 6.0, or 6.2 if it has halves.

No operation is marked `fast`, so a driver may not rearrange it.
"""

import contextlib
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from keras_dml.d3d12 import Refused
from keras_dml.kernels.dxil import bitcode, container
from keras_dml.kernels.dxil.bitcode import FLOAT, HALF, I1, I8, I32, I64, VOID, Block, Type, Value, pointer, structure

_LAYOUT = "e-m:e-p:32:32-i1:32-i8:{0}-i16:{1}-i32:32-i64:64-f16:{1}-f32:32-f64:64-n8:16:32:64"
_HANDLE = structure("dx.types.Handle", pointer(I8))
_ROW = structure("dx.types.CBufRet.i32", *[I32] * 4)
_SUFFIX: dict[Type, str] = {FLOAT: "f32", HALF: "f16", I32: "i32"}
_BINARY = {"add": 0, "sub": 1, "mul": 2, "udiv": 3, "div": 4, "urem": 5, "shl": 7, "lshr": 8, "ashr": 9}
_BINARY |= {"and": 10, "or": 11, "xor": 12}
# For floats, and for signed integers. Only "ne" holds for NaN.
_PREDICATES = {"eq": (1, 32), "gt": (2, 38), "ge": (3, 39), "lt": (4, 40), "le": (5, 41), "ne": (14, 33)}
_PREDICATES["below"] = (0, 36)  # Without a sign.
_CASTS = {"zext": 1, "fptosi": 4, "sitofp": 6, "fptrunc": 7, "fpext": 8, "bitcast": 11}
_UNARY = {"abs": 6, "cos": 12, "sin": 13, "tanh": 20, "exp2": 21, "log2": 23, "sqrt": 24}
_UNARY |= {"round": 26, "floor": 27, "ceil": 28}
_EXTREMES = {"max": (35, 37), "min": (36, 38)}  # Of floats they pass over NaN.
# Direct3D's limits. No validator sees our shaders before the driver does.
_MAX_SHARED = 32 << 10
_MAX_VIEWS = 64
_MAX_CONSTANTS = 48  # Of the 64 words of root arguments. A driver may need some for itself.
_UAV = 1
_CONSTANT_BUFFER = 2
_GROUP_SPACE = 3
_TYPED = 10
_STRUCTURED = 12


class View(NamedTuple):
    """A buffer of 32-bit elements. A typed one narrows the integers that are stored in it."""

    element: Type
    is_typed: bool = False
    length: int = 1  # If more, its elements are vectors.


class Size(int):
    """A number that is given at each dispatch, as a root constant, so that kernels of other sizes share the shader.

    Equal numbers share a constant only if they have one `role`, or chance would tell such kernels apart.
    """

    role: Hashable

    def __new__(cls, number: int, *role: Hashable) -> "Size":
        made = super().__new__(cls, number)
        made.role = role
        return made


class Scalar:
    """A float, a half, a 32-bit integer or a condition. A Python number that meets one takes its type."""

    def __init__(self, shader: "Shader", value: Value) -> None:
        self.shader = shader
        self.value = value
        self.is_float = value.type in (FLOAT, HALF)

    def _like(self, other: "Scalar | float") -> Value:
        return other.value if isinstance(other, Scalar) else self.shader.number(other, self.value.type).value

    def op(self, name: str, other: "Scalar | float" = 0) -> "Scalar":
        shader = self.shader
        type_ = self.value.type
        if name in _UNARY:
            return shader.call("unary.f32", _UNARY[name], FLOAT, self.value)
        operands = self.value, self._like(other)
        if name in _EXTREMES:
            return shader.call(f"binary.{_SUFFIX[type_]}", _EXTREMES[name][not self.is_float], type_, *operands)
        if name in _PREDICATES:
            return shader.add(I1, bitcode.COMPARE, *operands, _PREDICATES[name][not self.is_float])
        return shader.add(type_, bitcode.BINARY, *operands, _BINARY[name])

    def times_plus(self, factor: "Scalar", term: "Scalar") -> "Scalar":
        """A multiply-add of floats or halves. A driver may round once or twice."""
        type_ = self.value.type
        return self.shader.call(f"tertiary.{_SUFFIX[type_]}", 46, type_, self.value, factor.value, term.value)

    def cast(self, name: str, type_: Type) -> "Scalar":
        return self.shader.add(type_, bitcode.CAST, self.value, type_, _CASTS[name])

    def where(self, condition: "Scalar", otherwise: "Scalar | float") -> "Scalar":
        return self.shader.add(self.value.type, bitcode.SELECT, self.value, self._like(otherwise), condition.value)

    def constant(self, number: float) -> "Scalar":
        return self.shader.number(number, self.value.type)

    def to_half_bits(self) -> "Scalar":
        return self.shader.call("legacyF32ToF16", 130, I32, self.value)

    def from_half_bits(self) -> "Scalar":
        return self.shader.call("legacyF16ToF32", 131, FLOAT, self.value)

    def __add__(self, other: "Scalar | float") -> "Scalar":
        return self.op("add", other)

    def __sub__(self, other: "Scalar | float") -> "Scalar":
        return self.op("sub", other)

    def __mul__(self, other: "Scalar | float") -> "Scalar":
        return self.op("mul", other)

    def __truediv__(self, other: "Scalar | float") -> "Scalar":
        return self.op("div", other)

    def __floordiv__(self, other: int) -> "Scalar":
        if isinstance(other, Size):
            is_shift = other.bit_count() == 1
            return (
                self.op("lshr", Size(other.bit_length() - 1, "log", other.role)) if is_shift else self.op("udiv", other)
            )
        return self.op("udiv", other) if other > 1 else self

    def __mod__(self, other: int) -> "Scalar":
        if isinstance(other, Size) and other.bit_count() == 1:
            return self & Size(other - 1, "mask", other.role)
        return self.op("urem", other)

    def __and__(self, other: "Scalar | int") -> "Scalar":
        return self.op("and", other)

    def __or__(self, other: "Scalar | int") -> "Scalar":
        return self.op("or", other)


class Vector(Scalar):
    """The words that one load gives, or that one store takes."""

    def __init__(self, parts: Sequence[Scalar]) -> None:
        super().__init__(parts[0].shader, parts[0].value)
        self.parts = parts


def _alignment(type_: Type) -> int:
    """As bitcode has it: one more than the logarithm of its bytes."""
    return 2 if type_ == HALF else 3


class Shader:
    """A shader that is being built. View k is register uk. Outside a view, a load gives zero."""

    def __init__(self, threads: int, views: Sequence[View]) -> None:
        self._module = (module := bitcode.Module())
        self._threads = threads
        self._views = views
        self._shared_bytes = 0
        self.turns: list[int] = []  # Those of each loop, in the order in which they start.
        self._slots: dict[tuple[Hashable, int], Scalar] = {}
        kind = module.constant(I8, _UAV)
        no = module.constant(I1, 0)
        self._handles = [
            self.call("createHandle", 57, _HANDLE, kind, k, k, no, effects="readonly").value for k in range(len(views))
        ]
        self._sizes = self.call(
            "createHandle", 57, _HANDLE, module.constant(I8, _CONSTANT_BUFFER), 0, 0, no, effects="readonly"
        ).value
        self._prologue = len(module.code)  # Where the next root constant is loaded, before all that could use it.
        self._root_constant(Size(0))  # The buffer must be used.

    @property
    def constants(self) -> tuple[int, ...]:
        """The root constants of the `Size`s so far, in whole rows of four."""
        return *(number for _, number in self._slots), *[0] * (-len(self._slots) % 4)

    def _root_constant(self, size: Size) -> Scalar:
        if found := self._slots.get(key := (size.role, int(size))):
            return found
        if len(self._slots) == _MAX_CONSTANTS:
            return self.number(int(size), I32)
        code = self._module.code
        start = len(code)
        row, column = divmod(len(self._slots), 4)
        if not column:
            self._row = self.call("cbufferLoadLegacy.i32", 59, _ROW, self._sizes, row, effects="readonly").value
        self._slots[key] = self.add(I32, bitcode.EXTRACT, self._row, column)
        loads = code[start:]
        del code[start:]
        code[self._prologue : self._prologue] = loads
        self._prologue += len(loads)
        return self._slots[key]

    def number(self, number: float, type_: Type) -> Scalar:
        if isinstance(number, Size):
            return self._root_constant(number)
        code = {FLOAT: "<f", HALF: "<e"}.get(type_)
        bits = int.from_bytes(struct.pack(code, number), "little") if code else int(number)
        return Scalar(self, self._module.constant(type_, bits))

    def add(self, type_: Type, code: int, *operands: bitcode.Field) -> Scalar:
        return Scalar(self, self._module.add(type_, code, *operands))

    def call(self, name: str, code: int, result: Type, *operands: Value | int, effects: str = "readnone") -> Scalar:
        return Scalar(self, self._module.call(f"dx.op.{name}", effects, result, *self._values(code, *operands)))

    def _values(self, *items: object) -> tuple:
        return tuple([self._module.constant(I32, x) if isinstance(x, int) else x for x in items])

    def group(self, axis: int) -> Scalar:
        return self.call("groupId.i32", 94, I32, axis)

    def thread(self) -> Scalar:
        """The thread's number within its group."""
        return self.call("threadIdInGroup.i32", 95, I32, 0)

    def load(self, view: int, index: Scalar) -> Scalar:
        type_ = self._views[view].element
        row = structure(f"dx.types.ResRet.{_SUFFIX[type_]}", *[type_] * 4, I32)
        operands = self._handles[view], index.value, 0
        loaded = self.call(f"bufferLoad.{_SUFFIX[type_]}", 68, row, *operands, effects="readonly")
        first, *rest = (self.add(type_, bitcode.EXTRACT, loaded.value, k) for k in range(self._views[view].length))
        return Vector([first, *rest]) if rest else first

    def store(self, view: int, index: Scalar, x: Scalar) -> None:
        type_, is_typed, length = self._views[view]
        constant = self._module.constant
        if is_typed:  # It must be given all four components.
            operands: tuple = constant(I32), *[x.value] * 4, constant(I8, 15)
        else:
            values = [each.value for each in (x.parts if isinstance(x, Vector) else [x])]
            operands = 0, *values, *[constant(type_)] * (4 - length), constant(I8, (1 << length) - 1)
        handle = self._handles[view]
        self.call(f"bufferStore.{_SUFFIX[type_]}", 69, VOID, handle, index.value, *operands, effects="writes")

    def shared(self, type_: Type, count: int) -> Value:
        """Memory of the group."""
        self._shared_bytes += (2 if type_ == HALF else 4) * count
        return self._module.variable(bitcode.array(count, type_), _GROUP_SPACE)

    def read(self, shared: Value, index: Scalar) -> Scalar:
        address = self._element(shared, index)
        return self.add(type_ := address.type[1], bitcode.LOAD, address, type_, _alignment(type_), 0)

    def write(self, shared: Value, index: Scalar, x: Scalar) -> None:
        self.add(VOID, bitcode.STORE, self._element(shared, index), x.value, _alignment(x.value.type), 0)

    def _element(self, shared: Value, index: Scalar) -> Value:
        whole = shared.type[1]
        steps = self._values(0, index.value)
        return self._module.add(pointer(whole[2], _GROUP_SPACE), bitcode.ELEMENT, 1, whole, shared, *steps)

    def barrier(self) -> None:
        self.call("barrier", 80, VOID, 9, effects="barrier")

    @contextlib.contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        inside = Block()
        after = Block()
        self.add(VOID, bitcode.BRANCH, inside, after, condition.value)
        self._module.start(inside)
        yield
        self.add(VOID, bitcode.BRANCH, after)
        self._module.start(after)

    def repeat(self, times: int | Scalar, body: Callable[..., list[Scalar]], initial: Sequence[Scalar]) -> list[Scalar]:
        """`body` takes the turn's number and the values so far, and gives the next. The result is the last."""
        module = self._module
        self.turns.append(times if isinstance(times, int) else Size(0))
        head = Block()
        inside = Block()
        after = Block()
        before = module.blocks[-1]
        self.add(VOID, bitcode.BRANCH, head)
        module.start(head)
        starts = [x.value for x in (self.number(0, I32), *initial)]
        turn, *carried = [self.add(x.type, bitcode.PHI, x.type, x, before) for x in starts]
        phis = module.code[-len(starts) :]
        self.add(VOID, bitcode.BRANCH, inside, after, turn.op("below", times).value)
        module.start(inside)
        results = body(turn, *carried)
        for (_, _, operands), x in zip(phis, [turn + 1, *results], strict=True):
            operands.extend([x.value, module.blocks[-1]])
        self.add(VOID, bitcode.BRANCH, head)
        module.start(after)
        return carried

    def digest(self) -> bytes:
        """What tells it from other shaders, whatever its constants are. It takes far less time than `finish`."""
        return self._module.digest(self._views)

    def finish(self) -> bytes:
        """The signed container."""
        module = self._module
        node = self._values
        views = self._views
        if self._shared_bytes > _MAX_SHARED or len(views) > _MAX_VIEWS:
            raise Refused(
                f"a kernel needs {self._shared_bytes} bytes of shared memory and {len(views)} views, "
                f"where Direct3D allows {_MAX_SHARED} and {_MAX_VIEWS}"
            )
        self.add(VOID, bitcode.RETURN)
        no = module.constant(I1, 0)

        def declaration(k: int, view: View) -> tuple:
            name, kind, detail = (
                ("typed", _TYPED, (0, 5)) if view.is_typed else ("buffer", _STRUCTURED, (1, 4 * view.length))
            )
            element = structure(f"{name}.{view.length}.{_SUFFIX[view.element]}", *[view.element] * view.length)
            symbol = module.constant(pointer(element))
            return node(k, symbol, "", 0, k, 1, kind, no, no, no, node(*detail))

        count = len(self.constants)
        block = module.constant(pointer(structure("sizes", *[I32] * count)))
        sizes = node(0, block, "", 0, 0, 1, 4 * count, None)
        resources = None, tuple(map(declaration, range(len(views)), views)), (sizes,), None
        many = len(views) > 8  # That takes resource binding tier 2, or feature level 11_1.
        halves = any(x.type == HALF for x, _, _ in module.code)  # Real ones, and no mere least precision.
        minor = 2 * halves
        flags = module.constant(I64, any(not x.is_typed for x in views) << 4 | halves << 5 | many << 15 | halves << 23)
        entry = module.main, "main", None, resources, node(0, flags, 4, node(self._threads, 1, 1))
        versions = {"dx.version": node(1, minor), "dx.valver": node(1, 4), "dx.shaderModel": node("cs", 6, minor)}
        layout = _LAYOUT.format(8, 16) if halves else _LAYOUT.format(32, 32)
        code = module.write("dxil-ms-dx", layout, {**versions, "dx.resources": resources, "dx.entryPoints": entry})
        bindings = struct.pack("<4I", 2, 0, 0, 0)
        bindings += b"".join(struct.pack("<4I", 6 if x.is_typed else 8, 0, k, k) for k, x in enumerate(views))
        header = struct.pack("<I20xII8xII", 36, 0xFFFFFFFF, 5, 1 + len(views), 16)
        program = struct.pack("<II4sIII", 0x50060 + minor, 6 + len(code) // 4, b"DXIL", 0x100 + minor, 16, len(code))
        return container.pack(
            {
                b"SFI0": struct.pack("<Q", many << 3 | halves << 18),
                b"ISG1": struct.pack("<II", 0, 8),
                b"OSG1": struct.pack("<II", 0, 8),
                b"PSV0": header + bindings + b"\4" + bytes(11),
                b"DXIL": program + code,
            }
        )
