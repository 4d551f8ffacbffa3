"""Each PTX instruction as C++ statements, in the terms of operations.h."""

import re
from collections.abc import Callable

_TYPES = {"pred": "bool", "f16": "_Float16", "bf16": "bfloat16", "f32": "float", "f64": "double"}
_TYPES |= {f"{kind}{n}": f"uint{n}_t" for kind in "bu" for n in (8, 16, 32, 64)}
_TYPES |= {f"s{n}": f"int{n}_t" for n in (8, 16, 32, 64)}

# Instructions whose result and operands all have the instruction's type.
_EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "div": "{0} / {1}",
    "rem": "{0} % {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "neg": "-{0}",
    "abs": "Abs({0})",
    "rcp": "1 / {0}",
    "sqrt": "__builtin_sqrt({0})",
    "rsqrt": "1 / __builtin_sqrt({0})",
    "ex2": "__builtin_exp2({0})",
    "lg2": "__builtin_log2({0})",
    "sin": "__builtin_sin({0})",
    "cos": "__builtin_cos({0})",
    "tanh": "__builtin_tanh({0})",
    "copysign": "__builtin_copysign({1}, {0})",
    "fma": "__builtin_fma({0}, {1}, {2})",
    "prmt": "Permute({0}, {1}, {2})",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_ROUNDINGS = {"rni": "nearbyint", "rmi": "floor", "rpi": "ceil", "rzi": "trunc"}
_COMBINATIONS = {"add": "old + {}", "and": "old & {}", "or": "old | {}", "xor": "old ^ {}"}
_COMBINATIONS |= {"min": "Min(old, {})", "max": "Max(old, {})", "exch": "{}"}
_COMBINATIONS |= {"cas": "old == {} ? {} : old", "inc": "old >= {} ? 0 : old + 1"}


class Untranslatable(Exception):
    pass


def identifier(name: str) -> str:
    return "_" + re.sub(r"[%$.]", "_", name)


def bits_of(operand: str) -> str:
    if re.match(r"0[fFdD][0-9A-Fa-f]{8}", operand):
        return f"0x{operand[2:]}ull"
    if re.match(r"-?\d", operand):
        return f"({operand.rstrip('U')}ull)"
    if operand == "WARP_SZ":
        return "32ull"
    return f"(!{identifier(operand[1:])})" if operand[0] == "!" else identifier(operand)


class Instruction:
    def __init__(self, opcode: str, operands: list[str]) -> None:
        self.opcode, self.operands = opcode, operands
        self.name, *self.modifiers = opcode.split(".")
        self.types = [modifier for modifier in self.modifiers if modifier in _TYPES]
        self.type = self.types[-1] if self.types else "b32"
        self.width = int(re.sub(r"\D", "", self.type) or 1)

    def has(self, *modifiers: str) -> bool:
        return any(modifier in self.modifiers for modifier in modifiers)

    def get(self, operand: str, kind: str = "") -> str:
        kind = kind or self.type
        return self._flushed(f"Get<{_TYPES[kind]}>({bits_of(operand)})", kind)

    def put(self, value: str, kind: str = "", register: str = "") -> str:
        kind, register = kind or self.type, register or self.operands[0]
        if "f" in kind and self.has("sat"):
            value = f"Min(Max<double>({value}, 0), 1.0)"
        assignment = f"{identifier(register)} = Put<{_TYPES[kind]}>({self._flushed(value, kind)});"
        return "" if register == "_" else assignment

    @property
    def sources(self) -> list[str]:
        return [self.get(operand) for operand in self.operands[1:]]

    def pointer(self, operand: str) -> str:
        address = " + ".join(map(bits_of, re.findall(r"[^][+\s]+", operand)))
        return f"auto* at = ({_TYPES[self.type]}*)({address});"

    def _flushed(self, value: str, kind: str) -> str:
        return f"FlushToZero({value})" if kind == "f32" and self.has("ftz") else value


_TRANSLATORS: dict[str, Callable[[Instruction], str]] = {
    "bra": lambda i: f"goto {identifier(i.operands[0])};",
    "ret": lambda i: "return;",
    "exit": lambda i: "return;",
    "trap": lambda i: "__builtin_trap();",
    "membar": lambda i: "",
    "fence": lambda i: "",
    "cvta": lambda i: i.put(i.sources[0]),
    "not": lambda i: i.put(("!" if i.type == "pred" else "~") + i.sources[0]),
    "selp": lambda i: i.put(f"{bits_of(i.operands[3])} ? {i.sources[0]} : {i.sources[1]}"),
    "popc": lambda i: i.put(f"__builtin_popcountll({i.sources[0]})", "u32"),
    "clz": lambda i: i.put(f"LeadingZeros({i.sources[0]})", "u32"),
}


def statement(opcode: str, operands: list[str]) -> str:
    if "16x2" in opcode:
        return _on_both_halves(opcode, operands)
    instruction = Instruction(opcode, operands)
    if instruction.has("cc", "red"):
        raise Untranslatable(opcode)
    if expression := _EXPRESSIONS.get(instruction.name):
        return instruction.put(expression.format(*instruction.sources))
    if translator := _TRANSLATORS.get(instruction.name):
        return translator(instruction)
    raise Untranslatable(opcode)


def _translates(*names: str) -> Callable[[Callable[[Instruction], str]], None]:
    return lambda translator: _TRANSLATORS.update(dict.fromkeys(names, translator))


def _elements(vector: str) -> list[str]:
    return [element.strip() for element in vector.strip("{} ").split(",")]


def _on_both_halves(opcode: str, operands: list[str]) -> str:
    single, (result, *sources) = opcode.replace("16x2", "16"), operands
    if opcode.startswith("setp"):
        raise Untranslatable(opcode)
    code = "uint64_t _half_low, _half_high;"
    for half, shift, converted in (("half_low", 0, -1), ("half_high", 16, 0)):
        if opcode.startswith("cvt"):
            code += statement(single, [half, sources[converted]])
        else:
            names = [f"half{n}" for n in range(len(sources))]
            copies = (f"_half{n} = {bits_of(x)} >> {shift}" for n, x in enumerate(sources))
            code += f"{{ uint64_t {', '.join(copies)}; {statement(single, [half, *names])} }}"
    return f"{code} {identifier(result)} = _half_high << 16 | uint16_t(_half_low);"


@_translates("mov")
def _move(i: Instruction) -> str:
    targets, sources = map(_elements, i.operands)
    width = i.width // max(len(targets), len(sources))
    if len(targets) > 1:
        parts = enumerate(targets)
        return "".join(i.put(f"{i.sources[0]} >> {n * width}", f"b{width}", x) for n, x in parts)
    if len(sources) > 1:
        parts = enumerate(sources)
        return i.put(
            "|".join(f"uint64_t({i.get(x, f'b{width}')}) << {n * width}" for n, x in parts)
        )
    return i.put(i.sources[0])


@_translates("ld", "ldu")
def _load(i: Instruction) -> str:
    loads = (i.put(f"at[{n}]", register=x) for n, x in enumerate(_elements(i.operands[0])))
    return i.pointer(i.operands[1]) + "".join(loads)


@_translates("st")
def _store(i: Instruction) -> str:
    stores = (f"at[{n}] = {i.get(x)};" for n, x in enumerate(_elements(i.operands[1])))
    return i.pointer(i.operands[0]) + "".join(stores)


@_translates("atom", "red")
def _atomic(i: Instruction) -> str:
    result, address, *values = i.operands if i.name == "atom" else ["_", *i.operands]
    ways = [_COMBINATIONS[modifier] for modifier in i.modifiers if modifier in _COMBINATIONS]
    if not ways:
        raise Untranslatable(i.opcode)
    update = f"const auto old = *at; *at = {ways[0].format(*map(i.get, values))};"
    return i.pointer(address) + update + i.put("old", register=result)


@_translates("cvt")
def _convert(i: Instruction) -> str:
    if len(i.types) != 2:
        raise Untranslatable(i.opcode)
    kind, value = i.types[0], i.sources[0]
    for rounding in _ROUNDINGS.keys() & i.modifiers:
        value = f"__builtin_{_ROUNDINGS[rounding]}({value})"
        if "f" not in kind:
            value = f"Saturate<{_TYPES[kind]}>({value})"
    return i.put(value, kind)


@_translates("mul", "mad")
def _multiply(i: Instruction) -> str:
    kind = f"{i.type[0]}{2 * i.width}" if i.has("wide") else i.type
    a, b = i.sources[:2]
    product = f"{a} * {b}"
    if i.has("wide", "hi"):
        integer = "__int128" if kind[0] == "s" else "unsigned __int128"
        product = f"(({integer}){product} >> {i.width if i.has('hi') else 0})"
    return i.put(" + ".join([product, *(i.get(x, kind) for x in i.operands[3:])]), kind)


@_translates("min", "max")
def _extreme(i: Instruction) -> str:
    a, b = i.sources
    value = f"{i.name.title()}({a}, {b})"
    return i.put(f"{a} != {a} ? {a} : {b} != {b} ? {b} : {value}" if i.has("NaN") else value)


@_translates("shl", "shr")
def _shift(i: Instruction) -> str:
    operator = "<<" if i.name == "shl" else ">>"
    return i.put(f"(__int128){i.sources[0]} {operator} Min(64u, {i.get(i.operands[2], 'u32')})")


@_translates("shf")
def _funnel_shift(i: Instruction) -> str:
    low, high, count = i.sources
    count = f"({count} & 31)" if i.has("wrap") else f"Min(32u, {count})"
    both = f"(uint64_t({high}) << 32 | {low})"
    return i.put(f"{both} << {count} >> 32" if i.has("l") else f"{both} >> {count}")


@_translates("bfe")
def _extract_bits(i: Instruction) -> str:
    start, count = (i.get(operand, "u8") for operand in i.operands[2:])
    integer = "__int128" if i.type[0] == "s" else "unsigned __int128"
    field = f"({integer})({i.sources[0]} >> {start}) << (128 - {count}) >> (128 - {count})"
    return i.put(f"{count} ? {field} : 0")


@_translates("bfi")
def _insert_bits(i: Instruction) -> str:
    start, count = (i.get(operand, "u8") for operand in i.operands[3:])
    field, base = i.sources[:2]
    mask = f"(((__int128)1 << {count}) - 1 << {start})"
    return i.put(f"{base} & ~{mask} | {field} << {start} & {mask}")


@_translates("setp", "set")
def _compare(i: Instruction) -> str:
    if len(i.operands) != 3 or "|" in i.operands[0]:
        raise Untranslatable(i.opcode)
    (a, b), how = i.sources, i.modifiers[0]
    unordered = f"({a} != {a} || {b} != {b})"
    if how in ("nan", "num"):
        test = unordered if how == "nan" else f"!{unordered}"
    else:
        test = f"{unordered} ? {int(how.endswith('u'))} : {a} {_COMPARISONS[how[:2]]} {b}"
    if i.name == "setp":
        return i.put(test, "pred")
    return i.put(f"({test}) ? {1 if 'f' in i.types[0] else -1} : 0", i.types[0])


@_translates("bar", "barrier")
def _barrier(i: Instruction) -> str:
    return f"EXCHANGE(0, {i.get(i.operands[0])})" if i.has("warp") else "PAUSE(State::kAtBarrier)"


@_translates("vote")
def _vote(i: Instruction) -> str:
    results = {"ballot": "", "any": " != 0", "all": " == thread.members"}
    if (how := i.modifiers[1]) not in results:
        raise Untranslatable(i.opcode)
    exchange = f"EXCHANGE({bits_of(i.operands[1])}, {bits_of(i.operands[2])})"
    return exchange + i.put(f"Ballot(thread){results[how]}")


@_translates("shfl")
def _shuffle(i: Instruction) -> str:
    result, _, in_range = (part.strip() for part in i.operands[0].partition("|"))
    value, operand, bounds, members = i.sources
    mode = f"Shuffle::{i.modifiers[1]}"
    return (
        f"EXCHANGE({value}, {members})"
        f"const int lane = SourceLane({mode}, thread.laneid, {operand}, {bounds});"
        + i.put("lane < 0 ? thread.given : thread.taken[lane]", register=result)
        + i.put("lane >= 0", "pred", in_range or "_")
    )
