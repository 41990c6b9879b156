"""The compilation steps that all devices share, and the in-memory cache of their results."""

import functools
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import llvmlite.binding as llvm

from datapipe.devices import kernel_cache
from datapipe.devices.device import CompiledKernel
from datapipe.kernels.kernel import Kernel

_MAX_CACHED_OBJECTS = 1024  # Two for each kernel. An evicted one lives while it is referenced.
_compiler_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not inherit LLVM's state during a compilation.
    os.register_at_fork(
        before=_compiler_lock.acquire,
        after_in_parent=_compiler_lock.release,
        after_in_child=_compiler_lock.release,
    )


class LoweredKernel(NamedTuple):
    ir: str
    launch_size: int = 0  # Workspace bytes on the CPU, and threads for each task on CUDA.


class CodeGenerator(Hashable, Protocol):
    """Compiles IR for one target, and loads the result. Loaded code is cached per instance."""

    def describe_target(self) -> str:
        """Return everything besides the IR that determines the code."""

    def compile_ir(self, ir: str) -> bytes: ...

    def load_code(self, code: bytes) -> Any: ...


class Backend(CodeGenerator, Protocol):
    def lower_kernel(self, kernel: Kernel) -> LoweredKernel: ...

    def create_launcher(self, kernel: Kernel, code: Any, launch_size: int) -> CompiledKernel:
        """Return the compiled kernel, given the result of `load_code`."""


def compile_kernel(kernel: Kernel, backend: Backend) -> CompiledKernel:
    """Return the compiled kernel from memory, from the kernel cache, or by compiling it."""
    with _compiler_lock:
        cell: list[CompiledKernel] = _get_cache_cell(kernel, backend)
        if cell:
            return cell[0]
        description = kernel_cache.describe_kernel(kernel)
        code, launch_size = get_code(description, lambda: backend.lower_kernel(kernel), backend)
        launcher = backend.create_launcher(kernel, code, launch_size)
        if description:  # Equal user-defined kernels may differ in the globals that they read.
            cell.append(launcher)
        return launcher


def get_code(
    description: str | None, lower: Callable[[], LoweredKernel], generator: CodeGenerator
) -> tuple[Any, int]:
    """Return the loaded code and its launch size.

    Args:
        description: Determines the IR together with the package source, so that a cache hit does
            not call `lower`. With None, the IR itself identifies the code.
        lower: Emits the IR.
        generator: Compiles and loads the code.
    """
    with _compiler_lock:
        lower, source_hash = functools.cache(lower), kernel_cache.hash_package_source()
        definition = description if description and source_hash else lower()
        key = kernel_cache.compute_key(generator.describe_target(), source_hash, definition)
        cell: list[tuple[Any, int]] = _get_cache_cell(key, generator)
        if not cell:
            entry = kernel_cache.read_entry(key)
            if entry is None:
                entry = kernel_cache.Entry(generator.compile_ir(lower().ir), lower().launch_size)
                # Emitting may have imported a module that was modified after it was hashed.
                if source_hash == kernel_cache.hash_package_source():
                    kernel_cache.write_entry(key, entry)
            cell.append((generator.load_code(entry.code), entry.launch_size))
        return cell[0]


@functools.lru_cache(_MAX_CACHED_OBJECTS)
def _get_cache_cell(*key: Hashable) -> list[Any]:
    """Return the list that holds the object for `key`, which is empty until one is stored."""
    return []


def parse_module(ir: str, machine: Any, optimize: bool = True) -> Any:
    """Return a verified LLVM module for the code generator of `machine`."""
    module = llvm.parse_assembly(ir)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    if not optimize:
        return module
    # Schedules vectorize and unroll explicitly. These passes give code as fast as the standard
    # pipeline's, in little over half its time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module
