"""What a driver's optimizer may make of a few instructions together. The strict adapter takes those results."""

import re

_DEFINITION = re.compile(r"^ *(%[\w.]+) = (.*)$", re.M)
_SELECT = re.compile(r"select (?:fast )?i1 (%\S+), (float|half) (\S+), \w+ ([^\s,]+)")
_ORDER = re.compile(r"fcmp (?:fast )?[ou]([gl])[te] \w+ (\S+), ([^\s,]+)")
_IS_TRUE = re.compile(r"icmp ne i32 (%\S+), 0\b")
_FLAG = re.compile(r"[sz]ext i1 (%\S+) to i32")
# The instructions of each way to float16 and back, from the last to the first: by casts, in DXIL, and in DXBC.
_ROUND_TRIPS = [
    [re.compile(each.format(r"([^\s,)]+)")) for each in trip]
    for trip in (
        ("fpext half {} to float", "fptrunc float {} to half"),
        (r".*legacyF16ToF32\(i32 131, i32 {}", r".*legacyF32ToF16\(i32 130, float {}"),
        ("fpext half {}", "bitcast i16 {}", "trunc i32 {}", "zext i16 {}", "bitcast half {}", ".*@to_half.*, float {}"),
    )
]
DECLARATIONS = {
    f"llvm.{name}.{suffix}": f"declare {type_} @llvm.{name}.{suffix}({type_}, {type_})"
    for name in ("maxnum", "minnum")
    for type_, suffix in (("float", "f32"), ("half", "f16"))
}


def rewrite(text: str) -> str:
    """A shader's assembly, in which each such instruction is a choice between its own result and the optimizer's."""
    definitions = dict(_DEFINITION.findall(text))

    def choice(match: re.Match[str]) -> str:
        name, instruction = match.groups()
        if not (found := _as_extreme(instruction, definitions) or _without_round_trip(instruction, definitions)):
            return match[0]
        (type_, other) = found
        stem = f"%choice.{name[1:]}"
        return (
            f"  {stem}.own = {instruction}\n  {stem}.other = {other}\n"
            f"  {stem}.strict = call i1 @is_strict(%thread %t)\n"
            f"  {name} = select i1 {stem}.strict, {type_} {stem}.other, {type_} {stem}.own"
        )

    return _DEFINITION.sub(choice, text)


def _as_extreme(instruction: str, definitions: dict[str, str]) -> tuple[str, str] | None:
    """Rewrite a select on a comparison of its own operands as a maximum or a minimum, which passes over NaN."""
    if not (select := _SELECT.match(instruction)):
        return None
    condition, type_, yes, no = select.groups()
    while (test := _IS_TRUE.match(definitions[condition])) and (flag := _FLAG.match(definitions[test[1]])):
        condition = flag[1]
    if not (order := _ORDER.match(definitions[condition])) or {yes, no} != {order[2], order[3]}:
        return None
    name = "maxnum" if (order[1] == "g") == (yes == order[2]) else "minnum"
    return type_, f"call {type_} @llvm.{name}.{'f32' if type_ == 'float' else 'f16'}({type_} {yes}, {type_} {no})"


def _without_round_trip(instruction: str, definitions: dict[str, str]) -> tuple[str, str] | None:
    """Drop a conversion to float16 and back, unless one of the two is marked precise."""
    for trip in _ROUND_TRIPS:
        step = instruction
        source = ""
        for pattern in trip:
            if "!dx.precise" in step or not (match := pattern.match(step)):
                break
            step = definitions.get(source := match[1], "")
        else:
            return "float", f"bitcast float {source} to float"
    return None
