"""Counting the operations that a kernel executes, before LLVM optimizes it."""

import re
from typing import NamedTuple

_BASIC_BLOCK = re.compile(r"^(\S+:\n)((?:  .*\n)+)", re.M)
_LOAD = re.compile(r"= load .*addrspace\(1\) %")
_STORE = re.compile(r"^  store .*addrspace\(1\) %", re.M)
_ARITHMETIC = re.compile(
    r"= (?:f?(?:add|sub|mul|neg)|[fsu](?:div|rem)|and|or|xor|shl|[al]shr|[if]cmp \w+|select"
    r"|[su]itofp|fpto[su]i|fpext|fptrunc) +(?:<(\d+) x)?"
)
_RUNTIME_IR = """
@operation_counts = global <3 x i64> zeroinitializer

define internal void @count_operations(<3 x i64> %counts) noinline {
  %previous = load <3 x i64>, ptr @operation_counts
  %total = add <3 x i64> %previous, %counts
  store <3 x i64> %total, ptr @operation_counts
  ret void
}
"""


class OperationCounts(NamedTuple):
    """An access to global memory counts once for each vector, and arithmetic once for each lane."""

    loads: float
    stores: float
    arithmetic: float


def add_counters(ir):
    """Return IR in which each basic block adds its operations to the global `operation_counts`."""

    def instrument_block(match):
        label, body = match.groups()
        arithmetic = sum(int(lanes or 1) for lanes in _ARITHMETIC.findall(body))
        counts = len(_LOAD.findall(body)), len(_STORE.findall(body)), arithmetic
        vector = ", ".join(f"i64 {count}" for count in counts)
        return f"{label}  call void @count_operations(<3 x i64> <{vector}>)\n{body}"

    return _BASIC_BLOCK.sub(instrument_block, ir) + _RUNTIME_IR
