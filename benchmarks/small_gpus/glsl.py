"""Writes a shader of ours as GLSL, instruction by instruction. It serves those with halves, which vkd3d refuses."""

from collections.abc import Iterator, Sequence
from typing import Any

from keras_dml.kernels.dxil import bitcode, builder
from keras_dml.kernels.dxil.bitcode import FLOAT, HALF, I1, I32, VOID, Value
from keras_dml.kernels.dxil.builder import Shader

_TYPES = {FLOAT: "float", HALF: "float16_t", I32: "uint", I1: "bool"}
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "udiv": "/", "div": "/", "urem": "%", "shl": "<<", "lshr": ">>"}
_SIGNS |= {"and": "&", "or": "|", "xor": "^", "ashr": ">>"}
_SIGNS |= {"eq": "==", "gt": ">", "ge": ">=", "lt": "<", "le": "<=", "ne": "!=", "below": "<"}
_BINARY = {code: name for name, code in builder._BINARY.items()}
_PREDICATES = {code: name for name, codes in builder._PREDICATES.items() for code in codes}
_CASTS = {code: name for name, code in builder._CASTS.items()}
# By DXIL's opcode, with its operands from 0. A handle is its register's number.
_CALLS = {code: f"{name.replace('round', 'roundEven')}({{0}})" for name, code in builder._UNARY.items()} | {
    35: "max({0}, {1})",
    36: "min({0}, {1})",
    37: "uint(max(int({0}), int({1})))",
    38: "uint(min(int({0}), int({1})))",
    46: "fma({0}, {1}, {2})",
    59: "sizes[{1}]",
    80: "barrier()",
    94: "gl_WorkGroupID[{0}]",
    95: "gl_LocalInvocationID.x",
    130: "packHalf2x16(vec2({0}, 0))",
    131: "unpackHalf2x16({0}).x",
}
_CREATE_HANDLE = 57
_LOAD = 68
_STORE = 69


def source(shader: Shader) -> str:
    module = shader._module
    lines = ["#version 450", "#extension GL_EXT_shader_explicit_arithmetic_types : require"]
    lines.append(f"layout(local_size_x = {shader._threads}) in;")
    lines.append(f"layout(push_constant) uniform Sizes {{ uvec4 sizes[{len(shader.constants) // 4}]; }};")
    for k, view in enumerate(shader._views):
        plain = f"buffer View{k} {{ {_element(view)} view{k}[]; }}"
        lines.append(f"layout(binding = {k}) {f'uniform writeonly uimageBuffer view{k}' if view.is_typed else plain};")
    lines += [f"shared {_TYPES[x.type[1][2]]} {x.name}[{x.type[1][1]}];" for x in module._variables]
    return "\n".join([*lines, "void main() {", *_Body(shader).lines(), "}"])


class _Body:
    """The statements of a shader. Its only branches are those of `Shader.when` and `Shader.repeat`."""

    def __init__(self, shader: Shader) -> None:
        self._code = shader._module.code
        self._views = shader._views
        self._bits = {x: bits or 0 for (_, bits), x in shader._module._constants.items()}
        self._names = {x: _constant(x, bits) for x, bits in self._bits.items()}
        self._names |= {x: x.name for x in shader._module._variables}

    def lines(self) -> Iterator[str]:
        phis: list[tuple[Value, Value]] = []
        nested: list[list[tuple[Value, Value]]] = []  # For each open block, what its end carries to the next turn.
        for at, (result, code, operands) in enumerate(self._code):
            given = [self._names.get(x, x) if isinstance(x, Value) else x for x in operands]
            self._names[result] = name = f"x{at}"
            if code == bitcode.PHI:
                phis.append((result, operands[3]))
                yield f"{_TYPES[result.type]} {name} = {given[1]};"
                if self._code[at + 1][1] != bitcode.PHI:
                    yield "while (true) {"
            elif code == bitcode.BRANCH and given[1:]:
                yield f"if (!{given[2]}) break;" if phis else f"if ({given[2]}) {{"
                nested.append(phis)
                phis = []
            elif code == bitcode.BRANCH:
                if at + 1 == len(self._code) or self._code[at + 1][1] != bitcode.PHI:
                    yield from (f"{self._names[x]} = {self._names[following]};" for x, following in nested.pop())
                    yield "}"
            elif code == bitcode.ELEMENT:
                self._names[result] = f"{given[2]}[{given[4]}]"
            elif (text := self._expression(result, code, operands, given)) is not None:
                yield f"{text};" if result.type == VOID else f"{_type(result)} {name} = {text};"

    def _expression(self, result: Value, code: int, operands: Sequence[Any], given: Sequence[Any]) -> str | None:
        if code in (bitcode.BINARY, bitcode.COMPARE):
            name = (_BINARY if code == bitcode.BINARY else _PREDICATES)[given[2]]
            sign = _SIGNS[name] * (2 if operands[0].type == I1 and code == bitcode.BINARY else 1)
            is_signed = operands[0].type == I32 and name in ("ashr", "gt", "ge", "lt", "le")
            a, b = (f"int({x})" if is_signed else x for x in given[:2])
            return f"{_type(result)}({a} {sign} {b})"
        if code == bitcode.CAST:
            name = _CASTS[given[2]]
            if name == "bitcast":
                return f"{'uintBitsToFloat' if result.type == FLOAT else 'floatBitsToUint'}({given[0]})"
            return f"{_type(result)}({f'int({given[0]})' if 'si' in name else given[0]})"
        if code == bitcode.SELECT:
            return f"{given[2]} ? {given[0]} : {given[1]}"
        if code == bitcode.EXTRACT:
            return f"{given[0]}[{given[1]}]"
        if code in (bitcode.LOAD, bitcode.STORE):
            return given[0] if code == bitcode.LOAD else f"{given[0]} = {given[1]}"
        opcode, arguments = self._bits[operands[4]], given[5:]
        if opcode == _CREATE_HANDLE:
            self._names[result] = str(self._bits[operands[7]])
            return None
        if opcode in (_LOAD, _STORE):
            view = self._views[int(arguments[0])]
            if view.is_typed:
                return "imageStore(view{0}, int({1}), uvec4({3}))".format(*arguments)
            place = "view{}[{}]".format(*arguments)
            if opcode == _LOAD:
                return f"{_type(result)}({place}{', 0' * (4 - view.length)})"
            return f"{place} = {_element(view)}({', '.join(arguments[3 : 3 + view.length])})"
        return _CALLS[opcode].format(*arguments)


def _element(view: builder.View) -> str:
    return f"{'u' * (view.element == I32)}vec{view.length}" if view.length > 1 else _TYPES[view.element]


def _type(x: Value) -> str:
    """What a load gives is a vector of four."""
    return _TYPES.get(x.type) or ("vec4" if x.type[2] == FLOAT else "uvec4")


def _constant(x: Value, bits: int) -> str:
    forms = {FLOAT: "uintBitsToFloat({}u)", HALF: "uint16BitsToFloat16({}us)", I1: "bool({})"}
    return forms.get(x.type, "{}u").format(bits & 0xFFFFFFFF)
