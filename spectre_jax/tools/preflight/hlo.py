"""Reads the text of a compiled program."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) \(.*\{\n((?:.+\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?%([\w.-]+) = (\(.*?\)|\S+) ([a-z][\w-]*)\((.*)$", re.MULTILINE)
_CONTROL_FLOW = ("call", "while", "conditional")
_FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "after-all", "add-dependency")


class Instruction(NamedTuple):
    name: str
    result: str  # its type, as in bf16[8,4096]{1,0}
    op: str
    rest: str  # operands and attributes

    @property
    def sizes(self) -> set[int]:
        """The elements in each array of its result."""
        return {math.prod(map(int, re.findall(r"\d+", sides))) for sides in re.findall(r"\w\[([\d,]*)\]", self.result)}

    @property
    def mentions(self) -> set[str]:
        return set(re.findall(r"%([\w.-]+)", self.rest))


def computations(text: str) -> dict[str, list[Instruction]]:
    """Returns the computations that can run, by name. XLA leaves some behind that nothing calls."""
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}
    result: dict[str, list[Instruction]] = {}
    reached = [name for is_entry, name, _ in found if is_entry]
    while reached:
        if (name := reached.pop()) not in result:
            result[name] = [Instruction(*parts) for parts in _INSTRUCTION.findall(bodies[name])]
            reached += [called for each in result[name] for called in each.mentions if called in bodies]
    return result


def device_operations(text: str) -> list[Instruction]:
    """Returns what a GPU launches: kernels, library calls, copies and collectives. A loop's body counts once."""
    bodies, entry = computations(text), next(name for is_entry, name, _ in _COMPUTATION.findall(text) if is_entry)

    def launched(name: str) -> Iterator[Instruction]:
        for each in bodies[name]:
            if each.op in _CONTROL_FLOW:
                for called in sorted(each.mentions & bodies.keys()):
                    yield from launched(called)
            elif each.op not in _FREE and not each.op.endswith("-done"):
                yield each

    return list(launched(entry))


def instructions(text: str) -> list[Instruction]:
    """Returns the instructions that can run, including those inside fusions."""
    return [each for body in computations(text).values() for each in body]
