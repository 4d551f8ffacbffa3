"""A PTX kernel as C++: its parameters, memory, registers and statements."""

import re
from collections.abc import Iterator

from tests.stand_in_gpu.ptx.instructions import Untranslatable, bits_of, identifier, statement

_VARIABLE = r"\.[busf](?P<bits>\d+)[^,;]*?\s(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?"
_SPECIAL_REGISTERS = {
    f"%{name}.{axis}": f"thread.{name}[{i}]"
    for name in ("nctaid", "ntid", "ctaid", "tid")
    for i, axis in enumerate("xyz")
} | {
    "%laneid": "thread.laneid",
    "%lanemask_lt": "~(~0u << thread.laneid)",
    "%lanemask_le": "~(~1u << thread.laneid)",
    "%lanemask_ge": "~0u << thread.laneid",
    "%lanemask_gt": "~1u << thread.laneid",
}
_SHARED_ALIGNMENT = 256


def translate(module: str, name: str) -> str:
    head = re.search(rf"\.entry\s+{re.escape(name)}\s*\((.*?)\)[^{{]*\{{", module, re.DOTALL)
    if head is None:
        raise Untranslatable(f"{name}, which is not in its module")
    body = _block_from(module, head.end())
    parameters = list(re.finditer(_VARIABLE + r"\s*(?:,|$)", head[1]))
    local = list(re.finditer(r"\.local\s[^;]*?" + _VARIABLE + ";", body))

    addresses = {p["name"]: f"thread.arguments[{i}]" for i, p in enumerate(parameters)}
    addresses |= {v["name"]: f"registers.{identifier(v['name'])}" for v in local}
    addresses |= dict(_shared(module, body))
    tables = dict(_tables(module, body))
    addresses |= {table: f"table{identifier(table)}" for table in tables}
    constants = addresses | _SPECIAL_REGISTERS
    registers = sorted(map(identifier, _registers(body) - set(constants)))

    return "\n".join(
        [
            '#include "operations.h"',
            *(f"static const {text}" for text in tables.values()),
            "struct alignas(16) Registers {",
            *(f"alignas(16) char {identifier(v['name'])}[{_size(v)}];" for v in local),
            *(f"uint64_t {register};" for register in registers),
            "};",
            "static void Run(Thread& thread) {",
            "Registers& registers = *static_cast<Registers*>(thread.registers);",
            *(f"const auto {identifier(k)} = uint64_t({v});" for k, v in constants.items()),
            *(f"#define {register} registers.{register}" for register in registers),
            "thread.state = State::kDone;",
            "if (thread.resume_at) goto *thread.resume_at;",
            *_statements(body),
            "}",
            f"static const uint32_t sizes[] = {{{''.join(f'{_size(p)},' for p in parameters)} 0}};",
            'extern "C" const Kernel kernel = {Run, sizeof(Registers), sizes};',
        ]
    )


def _block_from(module: str, start: int) -> str:
    """The text up to the brace that closes the one before `start`, without comments."""
    depth = 1
    for brace in re.compile(r"//.*|[{}]").finditer(module, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return re.sub(r"//.*|\.loc\s.*", "", module[start : brace.start()])
    raise Untranslatable("a kernel with no end")


def _size(variable: re.Match[str]) -> int:
    return int(variable["bits"]) // 8 * int(variable["count"] or 1)


def _shared(module: str, body: str) -> Iterator[tuple[str, str]]:
    offset = 0
    for variable in re.finditer(r"\.shared\s+\.align \d+ " + _VARIABLE + ";", module):
        if variable["count"] == "":
            yield variable["name"], "thread.shared + kSharedBytes / 2"
        elif variable["name"] in body:
            yield variable["name"], f"thread.shared + {offset}"
            offset += -(-_size(variable) // _SHARED_ALIGNMENT) * _SHARED_ALIGNMENT


def _tables(module: str, body: str) -> Iterator[tuple[str, str]]:
    """The module's initialised arrays, such as libdevice's."""
    for table in re.finditer(r"\.align \d+ " + _VARIABLE + r" = (?P<values>\{[^}]*\});", module):
        if (name := table["name"]) in body:
            array = f"table{identifier(name)}[{table['count']}]"
            yield name, f"uint{table['bits']}_t {array} = {table['values']};"


def _registers(body: str) -> set[str]:
    """Those of the compiler, which start with %, and those that inline assembly declares."""
    declared = " ".join(re.findall(r"\.reg\s*\.\w+\s+([^;%]+);", body))
    used = set(re.findall(r"%\w+(?:\.[xyz]\b)?", body))
    numbered = {name for name in used if re.fullmatch(r"%[a-z]+\d+|%SPL?", name)}
    if unknown := used - numbered - set(_SPECIAL_REGISTERS) - set(re.findall(r"(%\w+)<", body)):
        raise Untranslatable(f"the register {min(unknown)}")
    return numbered | set(re.findall(r"[\w$]+", declared))


def _statements(body: str) -> Iterator[str]:
    for text in body.split(";"):
        labels, text = re.fullmatch(r"((?:[{}\s]|[\w$]+:)*)(.*)", text, re.DOTALL).groups()
        yield from (f"{identifier(label)}:;" for label in re.findall(r"[\w$]+", labels))
        if not text or text.startswith("."):
            continue
        parts = re.fullmatch(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", text, re.DOTALL)
        guard, opcode, rest = parts.groups()
        operands = [operand.strip() for operand in re.findall(r"\{[^}]*\}|[^,\s][^,]*", rest)]
        condition = f"if ({bits_of(guard)}) " if guard else ""
        yield f"{condition}{{ {statement(opcode, operands)} }}"
