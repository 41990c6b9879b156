"""Executing the IR of a CUDA kernel on the host, one thread after another.

Only the GPU's intrinsics are replaced. Each access to device memory is checked for its alignment
and bounds, and each launch runs in both thread orders, whose results must be equal.
"""

import ctypes
import re

import greenlet
import numpy as np

from datapipe.devices.cpu import jit
from tests.cuda_emulator.operation_counts import OperationCounts, add_counters

_MEMORY_ACCESS = re.compile(
    r'^.*\b(?:load|store) .*ptr addrspace\(1\) (%"[^"]+"), align (\d+)$', re.M
)
_SHARED_ARRAY = re.compile(r'^@"(shared[^"]*)" = internal .*?\[(\d+) x (\w+)\]', re.M)
_TID, _CTAID, _YIELD_CALLBACK, _NCTAID, _FAULT_ADDRESS, _RANGE_COUNT, _RANGES = range(7)
_WARP_SIZE, _AT_SHUFFLE, _AT_BARRIER = 32, 1, 2

_REGISTER_IR = """
define internal i32 @"host.read.ptx.sreg.{name}.x"() {{
  %value = load volatile i32, ptr getelementptr (i64, ptr @state, i64 {word})
  ret i32 %value
}}
"""

_RUNTIME_IR = """
@state = global [4096 x i64] zeroinitializer

@shuffle_values = global [1024 x i32] zeroinitializer

define internal void @wait(i32 %reason) {{
  %switch = load ptr, ptr getelementptr (i64, ptr @state, i64 {wait})
  call void %switch(i32 %reason)
  ret void
}}

define internal void @host.barrier0() {{
  call void @wait(i32 2)
  ret void
}}

define internal i32 @host.shfl.sync.bfly.i32(i32 %mask, i32 %value, i32 %distance, i32 %last) {{
  %tid = load volatile i32, ptr @state
  %own_address = getelementptr i32, ptr @shuffle_values, i32 %tid
  store volatile i32 %value, ptr %own_address
  call void @wait(i32 1)
  %partner = xor i32 %tid, %distance
  %partner_address = getelementptr i32, ptr @shuffle_values, i32 %partner
  %result = load volatile i32, ptr %partner_address
  call void @wait(i32 1)
  ret i32 %result
}}

define internal void @check(ptr %pointer, i64 %size) noinline {{
entry:
  %start = ptrtoint ptr %pointer to i64
  %stop = add i64 %start, %size
  %count = load i64, ptr getelementptr (i64, ptr @state, i64 {count})
  %misalignment = urem i64 %start, %size
  %aligned = icmp eq i64 %misalignment, 0
  br i1 %aligned, label %next, label %fault
next:
  %i = phi i64 [0, %entry], [%incremented, %compare]
  %in_range = icmp ult i64 %i, %count
  br i1 %in_range, label %compare, label %fault
compare:
  %range = getelementptr [2 x i64], ptr getelementptr (i64, ptr @state, i64 {ranges}), i64 %i
  %range.end = getelementptr i64, ptr %range, i64 1
  %low = load i64, ptr %range
  %high = load i64, ptr %range.end
  %above = icmp uge i64 %start, %low
  %below = icmp ule i64 %stop, %high
  %inside = and i1 %above, %below
  %incremented = add i64 %i, 1
  br i1 %inside, label %valid, label %next
fault:
  store i64 %start, ptr getelementptr (i64, ptr @state, i64 {faults})
  ret void
valid:
  ret void
}}

define void @run_block({parameters}, i64 %tid.begin, i64 %tid.end, i64 %tid.step) {{
entry:
  br label %thread
thread:
  %tid = phi i64 [%tid.begin, %entry], [%incremented, %thread]
  store volatile i64 %tid, ptr @state
  call void @"{name}"({parameters})
  %incremented = add i64 %tid, %tid.step
  %in_range = icmp ne i64 %incremented, %tid.end
  br i1 %in_range, label %thread, label %done
done:
  ret void
}}
"""


_TYPE_SIZES = {"i1": 1, "i8": 1, "i16": 2, "i32": 4, "i64": 8, "float": 4, "double": 8}


@ctypes.PYFUNCTYPE(None, ctypes.c_int32)
def _yield_thread(reason):
    greenlet.getcurrent().parent.switch(reason)


def _translate_for_host(ir, name):
    ir, access_count = _MEMORY_ACCESS.subn(r"  call void @check(ptr \1, i64 \2)\n\g<0>", ir)
    assert access_count == len(re.findall(r"^.*\b(?:load|store) .*addrspace\(1\) %", ir, re.M))
    ir = re.sub(r'^declare .*"llvm\.nvvm\..*$', "", ir, flags=re.M).replace("llvm.nvvm.", "host.")
    ir = re.sub(r"ptx_kernel | ?addrspace\(\d\)", "", ir)
    ir = ir.replace("= internal global", "= global")
    parameters = re.search(rf'define void @"{name}"\((.*)\)', ir)[1]
    for register, word in ("tid", _TID), ("ctaid", _CTAID), ("nctaid", _NCTAID):
        ir += _REGISTER_IR.format(name=register, word=word)
    return ir + _RUNTIME_IR.format(
        wait=_YIELD_CALLBACK,
        name=name,
        parameters=parameters,
        count=_RANGE_COUNT,
        ranges=_RANGES,
        faults=_FAULT_ADDRESS,
    )


class HostKernel:
    def __init__(self, ir, name, counts_operations):
        ir = add_counters(ir) if counts_operations else ir
        generator = jit.NativeCodeGenerator(jit.get_host_processor())
        self._code = generator.load_code(generator.compile_ir(_translate_for_host(ir, name)))
        address = self._code.get_address("state")
        self._state = (ctypes.c_int64 * 4096).from_address(address)
        self._is_cooperative = "barrier" in ir or "shfl" in ir
        self._state[_YIELD_CALLBACK] = ctypes.cast(_yield_thread, ctypes.c_void_p).value
        self._shared_arrays = [
            (self._code.get_address(name), int(count) * _TYPE_SIZES[element_type])
            for name, count, element_type in _SHARED_ARRAY.findall(ir)
        ]
        assert sum(size for _, size in self._shared_arrays) <= 48 << 10, "too much shared memory"

    def run(self, block_count, block_size, arguments, allocations):
        ranges = [address for m in allocations for address in (m.ptr, m.ptr + m.size)]
        self._state[_NCTAID : _RANGES + len(ranges)] = [block_count, 0, len(allocations), *ranges]
        initial_contents = [m.bytes.copy() for m in allocations]
        self._run_grid(range(block_count)[::-1], range(block_size)[::-1], arguments)
        reverse_results = [m.bytes.copy() for m in allocations]
        for allocation, content in zip(allocations, initial_contents, strict=True):
            allocation.bytes[:] = content
        self._run_grid(range(block_count), range(block_size), arguments)
        assert not self._state[_FAULT_ADDRESS], "a misaligned or out-of-bounds access"
        for allocation, content in zip(allocations, reverse_results, strict=True):
            allocation.check_guards()
            assert np.array_equal(allocation.bytes, content), (
                "the result depends on the thread order"
            )

    def pop_operation_counts(self):
        """Return the counts since the last call, for one of the two thread orders."""
        totals = (ctypes.c_int64 * 3).from_address(self._code.get_address("operation_counts"))
        counts, totals[:] = OperationCounts(*(total / 2 for total in totals)), [0, 0, 0]
        return counts

    def _run_grid(self, blocks, threads, arguments):
        argument_types = [np.ctypeslib.as_ctypes_type(argument.dtype) for argument in arguments]
        run_block = self._code.get_function(
            "run_block", *argument_types, *[ctypes.c_int64] * 3, hold_gil=True
        )
        values = [argument.item() for argument in arguments]
        for block in blocks:
            self._state[_CTAID] = block
            for address, size in self._shared_arrays:
                ctypes.memset(address, 0xFF, size)
            if self._is_cooperative:
                self._run_cooperatively(threads, lambda tid: run_block(*values, tid, tid + 1, 1))
            else:
                run_block(*values, threads.start, threads.stop, threads.step)

    def _run_cooperatively(self, threads, run_thread):
        """Run each warp as far ahead of the next as possible, which is up to a barrier."""
        greenlets = {tid: greenlet.greenlet(run_thread) for tid in threads}

        def resume_thread(tid):
            self._state[_TID] = tid
            return greenlets[tid].switch(tid)

        def advance_warp(warp):
            while (reasons := set(map(resume_thread, warp))) == {_AT_SHUFFLE}:
                pass
            assert len(reasons) == 1, "the threads of a warp diverge at a shuffle or barrier"
            return reasons.pop()

        warps = [
            threads[start : start + _WARP_SIZE] for start in range(0, len(threads), _WARP_SIZE)
        ]
        while (reasons := set(map(advance_warp, warps))) == {_AT_BARRIER}:
            pass
        assert reasons == {None}, "some warps do not reach a barrier"
