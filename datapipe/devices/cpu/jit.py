"""Compiling IR to object code, and loading object code into this process."""

import ctypes
import functools
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import llvmlite.binding as llvm

from datapipe.devices.compiler import parse_module
from datapipe.kernels.language.values import Target

Function: TypeAlias = Callable[..., None]


@dataclass(frozen=True)
class Processor:
    """A CPU, as LLVM names it."""

    triple: str
    name: str
    features: str

    @property
    def target(self) -> Target:
        is_arm = self.triple.startswith(("aarch64", "arm64"))
        features = self.features.split(",")
        permutes = tuple(n for n, flag in ((8, "+avx2"), (16, "+avx512f")) if flag in features)
        return Target(converts_half=is_arm or "+f16c" in features, permutes=permutes)

    @property
    def pixel_lanes(self) -> int:
        return max(self.target.permutes, default=4)

    @property
    def vector_bytes(self) -> int:
        # With AVX-512 too: 8 lanes measured faster than 16 for uint8 to float32.
        return 32 if "+avx2" in self.features.split(",") else 16

    def create_target_machine(self, optimize: bool = True) -> Any:
        return llvm.Target.from_triple(self.triple).create_target_machine(
            cpu=self.name, features=self.features, opt=2 if optimize else 0, jit=True
        )


@functools.cache
def get_host_processor() -> Processor:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


class NativeCode:
    """Loaded object code. Its functions return nothing, and are valid during its lifetime."""

    def __init__(self, object_code: bytes, processor: Processor) -> None:
        # An engine needs an initial module. Removing it avoids running the code generator.
        module = llvm.parse_assembly("")
        self._engine = llvm.create_mcjit_compiler(module, processor.create_target_machine())
        self._engine.remove_module(module)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()

    def get_address(self, name: str) -> int:
        return int(self._engine.get_global_value_address(name))

    def get_function(self, name: str, *argument_types: Any, hold_gil: bool = False) -> Function:
        prototype = ctypes.PYFUNCTYPE if hold_gil else ctypes.CFUNCTYPE
        function = prototype(None, *argument_types)(self.get_address(name))
        function.code = self  # type: ignore[attr-defined]
        return function


@dataclass(frozen=True, eq=False)
class NativeCodeGenerator:
    processor: Processor
    optimize: bool = True

    def describe_target(self) -> str:
        return repr((self.processor, self.optimize, mmap.PAGESIZE))  # Kernels embed the page size.

    def compile_ir(self, ir: str) -> bytes:
        machine = self.processor.create_target_machine(self.optimize)
        return bytes(machine.emit_object(parse_module(ir, machine, self.optimize)))

    def load_code(self, code: bytes) -> NativeCode:
        return NativeCode(code, self.processor)
