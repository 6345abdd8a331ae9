"""DXIL's operations on buffers. Outside a view, reads give zero and writes are dropped."""

from .arithmetic import divide
from .builder import BITS, FLOAT_SUFFIX, Builder, buffer_pointer
from .metadata import ShaderBuffer, integer
from .opcodes import BufferKind, DxilOp

# Each operation, and which of its operands must be known while it is written.
LITERAL_OPERANDS = {
    DxilOp.BUFFER_LOAD: (),
    DxilOp.RAW_BUFFER_LOAD: (),
    DxilOp.BUFFER_STORE: (7,),
    DxilOp.RAW_BUFFER_STORE: (7,),
    DxilOp.GET_DIMENSIONS: (),
    DxilOp.ATOMIC_BINARY: (1,),
    DxilOp.ATOMIC_COMPARE_EXCHANGE: (),
}
READS = {DxilOp.BUFFER_LOAD, DxilOp.RAW_BUFFER_LOAD}
WRITES = {DxilOp.BUFFER_STORE, DxilOp.RAW_BUFFER_STORE, DxilOp.ATOMIC_BINARY, DxilOp.ATOMIC_COMPARE_EXCHANGE}
_ATOMICS = ["add", "and", "or", "xor", "min", "max", "umin", "umax", "xchg"]


def write(b: Builder, op: DxilOp, result: str, operands: list[str], type_: str, buffer: ShaderBuffer) -> str:
    """Write the body of one operation on a buffer's components of `type_`."""
    handle, *a = operands
    access = Access(b, b.call("%view", "view", "%thread %t", handle), type_, buffer)
    if op in READS:
        return b.pack(result, [access.load(a[0], a[1], k) for k in range(4)])
    if op in (DxilOp.BUFFER_STORE, DxilOp.RAW_BUFFER_STORE):
        for k, value in enumerate(a[2:6]):
            if integer(a[6]) >> k & 1:
                access.store(a[0], a[1], k, value)
        return "void"
    if op == DxilOp.GET_DIMENSIONS:
        return b.pack(result, [access.length()])
    if op == DxilOp.ATOMIC_BINARY:
        operation, index, offset, _, value = a
        pointer = access.address(index, offset, 0, "sink")
        return b.emit(type_, f"atomicrmw {_ATOMICS[integer(operation)]} {pointer}, {value} monotonic")
    index, offset, _, expected, value = a
    pointer = access.address(index, offset, 0, "sink")
    pair = b.emit(f"{{{type_}, i1}}", f"cmpxchg {pointer}, {expected}, {value} monotonic monotonic")
    return b.emit(type_, f"extractvalue {pair}, 0")


class Access:
    """An access to a buffer. A typed one's format is known only at run time, so its components move as 32 bits."""

    def __init__(self, b: Builder, view: str, type_: str, buffer: ShaderBuffer) -> None:
        self.b = b
        self.view = view
        self.type = type_
        self.buffer = buffer
        self.floating = type_ in FLOAT_SUFFIX
        self.wide = "float" if self.floating else "i32"

    def load(self, index: str, offset: str, k: int) -> str:
        b = self.b
        if self.buffer.kind != BufferKind.TYPED:
            return b.emit(self.type, f"load {self.type}, {self.address(index, offset, k, 'zero')}")
        value = b.cast("bitcast", b.call("i32", "load_typed", self.view, index, f"i32 {k}"), self.wide)
        return b.cast("fptrunc" if self.floating else "trunc", value, self.type)

    def store(self, index: str, offset: str, k: int, value: str) -> None:
        b = self.b
        if self.buffer.kind != BufferKind.TYPED:
            b.emit("void", f"store {value}, {self.address(index, offset, k, 'sink')}")
            return
        value = b.cast("fpext" if self.floating else "sext" if self.buffer.signed else "zext", value, self.wide)
        b.call("void", "store_typed", "%thread %t", self.view, index, f"i32 {k}", b.cast("bitcast", value, "i32"))

    def length(self) -> str:
        """The view's length: in bytes for a raw buffer, otherwise in elements."""
        size, element = (self.b.emit("i32", f"extractvalue {self.view}, {field}") for field in (1, 2))
        return size if self.buffer.kind == BufferKind.RAW else divide(self.b, "udiv", size, element)

    def address(self, index: str, offset: str, k: int, otherwise: str) -> str:
        """The address of component k, or of the global `otherwise` if that lies outside the view."""
        b = self.b
        size = BITS[self.type] // 8
        pointer = buffer_pointer(self.b.ptx)
        stride = self.buffer.stride
        if b.ptx and stride in (4, 8, 16):  # LLVM joins the accesses to one element, if it knows that to be aligned.
            start = b.call(pointer, "element", self.view, index, f"i32 {stride}", f"{pointer} @{otherwise}")
            b.declarations["llvm.assume"] = "declare void @llvm.assume(i1)"
            b.emit("void", f'call void @llvm.assume(i1 true) ["align"({start}, i64 {stride})]')
            return b.emit(
                pointer, f"getelementptr i8, {start}, {b.op('and', b.op('add', offset, k * size), stride - 1)}"
            )
        at = b.cast("zext", index, "i64")
        if self.buffer.kind == BufferKind.STRUCTURED:
            at = b.op("add", b.op("mul", at, stride), b.cast("zext", offset, "i64"))
        elif self.buffer.kind == BufferKind.TYPED:  # only atomics come here, and their format is the shader's type
            at = b.op("mul", at, size)
        return b.call(pointer, "locate", self.view, b.op("add", at, k * size), f"i64 {size}", f"{pointer} @{otherwise}")
