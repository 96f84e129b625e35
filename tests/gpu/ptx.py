"""The kernel's text, and an interpreter of just the PTX instructions that it uses."""

import ast
import operator
import pathlib
import re
import subprocess

ROOT = pathlib.Path(__file__).resolve().parents[2]

_ARITHMETIC = {
    "mov": lambda a: a,
    "cvt": lambda a: a,
    "add": operator.add,
    "mul.lo": operator.mul,
    "mul.wide": operator.mul,
    "mad.lo": lambda a, b, c: a * b + c,
    "and": operator.and_,
    "or": operator.or_,
    "shr": operator.rshift,
    "setp.ge": operator.ge,
    "setp.ne": operator.ne,
}


def preprocess(source, *flags):
    command = ["cc", "-E", "-P", f"-I{ROOT}", *flags, "-"]
    return subprocess.run(
        command, input=source, text=True, stdout=subprocess.PIPE, check=True
    ).stdout


def kernel_macro(name):
    text = preprocess(f'#include "client/lib/gpu/cuda_kernel.h"\n({name})')
    return ast.literal_eval(text.strip())


class Fault(Exception):
    pass


class Kernel:
    """Threads run one after another, which is enough for a kernel without barriers."""

    def __init__(self, text):
        self.parameters = re.findall(r"\.param \.u64 (\w+)", text)
        self.bits, self.labels, self.program = {}, {}, []
        for line in text[text.index("{") + 1 : text.rindex("}")].strip().splitlines():
            line = line.strip()
            if line.endswith(":"):
                self.labels[line[:-1]] = len(self.program)
            elif declared := re.fullmatch(r"\.reg \.(?:pred|u(\d+)) (.*);", line):
                self.bits |= dict.fromkeys(declared[2].split(", "), int(declared[1] or 1))
            else:
                self.program.append(self._decode(line))

    def _decode(self, line):
        guard, opcode, operands = re.fullmatch(r"(?:@(\S+) )?([\w.]+) ?(.*);", line).groups()
        name, types = re.fullmatch(r"(.*?)((?:\.[ub]\d+)*)", opcode).groups()
        widths = [int(bits) for bits in re.findall(r"\d+", types)]
        operands = re.findall(r"\{.*?\}|[^, ]+", operands)
        if name in _ARITHMETIC:
            result = 1 if "setp" in name else widths[0] * (2 if name == "mul.wide" else 1)
            sources = {self.bits.get(operand, widths[-1]) for operand in operands[1:]}
            if self.bits[operands[0]] != result or sources != {widths[-1]}:
                raise Fault(f"the registers do not fit: {line}")
        elif name not in ("bra", "ret", "ld.param") and not re.fullmatch(
            r"(ld|st)\.global(\.v4)?", name
        ):
            raise Fault(f"not interpreted: {line}")
        return guard, name, widths, operands

    def launch(self, blocks, threads, arguments, memory):
        """`memory` has load(address, size) and store(address, data)."""
        arguments = {f"[{name}]": value for name, value in zip(self.parameters, arguments)}
        for block in range(blocks):
            for thread in range(threads):
                place = {
                    "%ctaid.x": block,
                    "%nctaid.x": blocks,
                    "%tid.x": thread,
                    "%ntid.x": threads,
                }
                self._run(place | arguments, memory)

    def _run(self, values, memory):
        at = 0
        while at < len(self.program):
            guard, name, widths, operands = self.program[at]
            at += 1
            if guard and not values[guard]:
                continue
            if name in _ARITHMETIC:
                sources = [int(each) if each.isdigit() else values[each] for each in operands[1:]]
                values[operands[0]] = _ARITHMETIC[name](*sources) % (1 << self.bits[operands[0]])
            elif name == "bra":
                at = self.labels[operands[0]]
            elif name == "ret":
                return
            elif name == "ld.param":
                values[operands[0]] = values[operands[1]]
            else:
                self._access(name.startswith("st"), widths[0] // 8, operands, values, memory)

    @staticmethod
    def _access(stores, unit, operands, values, memory):
        place, registers = operands if stores else reversed(operands)
        base, _, offset = place.strip("[]").partition("+")
        address = values[base] + int(offset or 0)
        registers = registers.strip("{}").split(", ")
        if address % (unit * len(registers)):
            raise Fault(f"{address:#x} is misaligned")
        if stores:
            words = (values[each].to_bytes(8, "little")[:unit] for each in registers)
            memory.store(address, b"".join(words))
            return
        data = memory.load(address, unit * len(registers))
        for i, register in enumerate(registers):
            values[register] = int.from_bytes(data[i * unit : (i + 1) * unit], "little")
