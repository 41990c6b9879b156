"""The kernel cache: hits, invalidation, corruption, permissions, eviction and the command."""

import enum
import errno
import functools
import json
import os
import shutil
import stat
import subprocess
import sys
import time
import tomllib
from dataclasses import dataclass, replace

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import pytest

import datapipe as dp
from datapipe import cli
from datapipe.core.schema import FieldKind
from datapipe.devices import compiler, cuda, find_device, kernel_cache
from datapipe.devices.cpu import CPU, jit, schedule
from datapipe.kernels import convert
from datapipe.kernels.gather import Convert, GatherKernel
from datapipe.kernels.language.control import PointerTo
from datapipe.kernels.order import OrderArguments
from tests.devices.kernel_variants import KERNELS, create_map_reduce_kernels
from tests.helpers import ROOT, run_python, to_numpy
from tests.reference import BFLOAT16

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")

F4 = np.dtype("f4")
OFFSET = 1.0

# Prints a hash of the results, and how many times IR was emitted and compiled.
RECIPE_SCRIPT = """
import hashlib, sys
import numpy as np
import datapipe as dp
from datapipe.devices import cuda, kernel_cache
from datapipe.devices.cpu import jit, thread_pool
from datapipe.kernels.language.control import Module

device, calls = sys.argv[1], []
if device == "cuda":
    import pytest
    from tests.cuda_emulator import install_emulator
    install_emulator(pytest.MonkeyPatch())

def count_calls(owner, name):
    function = getattr(owner, name)
    setattr(owner, name, lambda *arguments: calls.append(name) or function(*arguments))

count_calls(Module, "__init__")
count_calls(cuda.CudaBackend if device == "cuda" else jit.NativeCodeGenerator, "compile_ir")
kernel_cache._TIMESTAMP_RESOLUTION_NS = 0
thread_pool.get_thread_limit = lambda: 2
transforms = [
    dp.RandomCrop(16, padding=2), dp.RandomFlip(), dp.RandomAffine(10), dp.ColorJitter(0.2, 0.2),
    dp.Map(lambda x: x * x), dp.Normalize(0.5, 0.25),
]
count = 3000 if device == "cpu" else 2
images = np.random.default_rng(0).integers(0, 256, (count, 16, 16, 3), np.uint8)
x = dp.DataSet(images, transforms=transforms, seed=0, device=device).next_batch(count)
results = [x, dp.fuse(lambda a: (a * 2).max(axis=0))(x), dp.take(x, [1])]
content = b"".join((r.get() if device == "cuda" else r).tobytes() for r in results)
print(hashlib.sha256(content).hexdigest(), calls.count("__init__"), calls.count("compile_ir"))
"""

# Prints 3 * 2 in the unmodified package. Its argument is Python code that runs before compiling.
SCALE_SCRIPT = """
import pathlib, sys
import numpy as np
from datapipe.devices import kernel_cache
from datapipe.devices.cpu import CPU
kernel_cache._TIMESTAMP_RESOLUTION_NS = 0
del sys.modules["datapipe.kernels.gather"]  # Each test decides when it is imported.

def edit_source():
    path = pathlib.Path("datapipe/kernels/gather.py")
    path.write_text(path.read_text().replace("* self.scale", "* (10 * self.scale)"))

def run_kernel():
    from datapipe.kernels.gather import Convert, GatherKernel
    from datapipe.kernels.order import OrderArguments
    row = np.float32([3])
    kernel = GatherKernel((Convert(row.dtype, row.dtype, 1, 2.0),))
    arguments = *OrderArguments(), row.ctypes.data, 4, row.ctypes.data
    CPU.compile(kernel).run(1, *arguments, keep_alive=None)
    print(row.item())

exec(sys.argv[1])
"""


@dataclass(frozen=True)
class UserEncoding:
    body: object
    input_dtype = output_dtype = F4
    element_count, source_bytes = 1, 4

    def emit_elements(self, row, start, lanes):
        return self.body((row + start).load(lanes))


def add_offset(value):
    return value + OFFSET


def create_user_kernel(body):
    return GatherKernel((UserEncoding(body),))


def create_scale_kernel(scale):
    return GatherKernel((Convert(F4, F4, 1, scale),))


def run_kernel(kernel, device=CPU):
    """Return the kernel's result for the input 3."""
    source, output = device.copy_to_device(np.float32([[3]])), device.empty((1,), F4)
    arguments = *OrderArguments(), source.address, source.stride, device.get_address(output)
    device.compile(kernel).run(1, *arguments, keep_alive=None)
    return to_numpy(output).item()


def run_uncached(kernel, device=CPU):
    """Run the kernel with an empty in-memory cache, as a new process would."""
    compiler._get_cache_cell.cache_clear()
    return run_kernel(kernel, device)


def list_entry_paths(cache):
    return sorted(cache.glob("kernels/*"))


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def compilations(monkeypatch):
    """Return the list of IR that is compiled for the CPU, starting with an empty memory cache."""
    compiled, compile_ir = [], jit.NativeCodeGenerator.compile_ir
    monkeypatch.setattr(
        jit.NativeCodeGenerator,
        "compile_ir",
        lambda g, ir: compiled.append(ir) or compile_ir(g, ir),
    )
    # The results must not depend on how recently the checkout was edited.
    monkeypatch.setattr(kernel_cache, "IMPORT_TIME_NS", time.time_ns() + 10**12)
    compiler._get_cache_cell.cache_clear()
    return compiled


@pytest.fixture
def entry_path(cache, compilations):
    """Return the path of the entry for `create_scale_kernel(2.0)`."""
    assert run_kernel(create_scale_kernel(2.0)) == 6
    compilations.clear()
    [path] = list_entry_paths(cache)
    return path


@pytest.fixture
def run_in_package_copy(tmp_path):
    """Return a function that runs `SCALE_SCRIPT` on a copy of the package, which it may edit."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "datapipe", tmp_path / "datapipe", ignore=ignore)

    def run_script(code):
        command = [sys.executable, "-B", "-c", SCALE_SCRIPT, code]
        return subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120).split()

    return run_script


@pytest.mark.parametrize("device_name", ["cpu", "cuda"])
def test_second_process_emits_and_compiles_nothing(device_name, cache):
    expected_hash, _, compile_count = run_python(RECIPE_SCRIPT, device_name).split()
    assert int(compile_count) == len(list_entry_paths(cache)) >= 3
    assert run_python(RECIPE_SCRIPT, device_name).split() == [expected_hash, "0", "0"]


def test_job_queue_code_is_cached(cache):
    script = "from datapipe.devices.cpu.job_queue import JobQueue; JobQueue()"
    run_python(script)
    [path] = list_entry_paths(cache)
    assert b"PyThread_release_lock" in path.read_bytes()


def test_cache_hit_imports_no_slow_module():
    script = """
        import sys, datapipe
        datapipe.DataSet([[1]]).next_batch(1)
        print({"importlib.metadata", "platformdirs", "json", "uuid"} & set(sys.modules))
    """
    assert [run_python(script) for _ in range(2)] == ["set()"] * 2


def test_builtin_kernels_have_distinct_descriptions():
    kernels = [*KERNELS.values(), *create_map_reduce_kernels(np.empty)]
    descriptions = {kernel_cache.describe_kernel(kernel) for kernel in kernels}
    assert None not in descriptions
    assert len(descriptions) == len(set(kernels))


def test_descriptions_distinguish_equal_values_of_different_types():
    values = [
        *(1, 1.0, True, "1", b"1", np.int64(1), np.int32(1), np.float64(1), (1,), ((1,),)),
        *(0.0, -0.0, float("nan"), -float("nan"), None, "None", (), ("a", "b"), ("a','b",)),
        *(F4, np.dtype(">f4"), BFLOAT16, np.dtype("V2"), PointerTo(F4), (F4,), PointerTo),
        *(FieldKind.IMAGE, FieldKind.ARRAY, "image", OrderArguments(), tuple(OrderArguments())),
        convert.convert,
    ]
    descriptions = set(map(kernel_cache.describe_kernel, values)) - {None}
    assert len(descriptions) == len(values)


def test_values_with_user_code_have_no_description(monkeypatch):
    wrapper = functools.wraps(convert.convert)(lambda *arguments: None)
    values = [
        *(add_offset, lambda: None, functools.partial(convert.convert), wrapper, np.sqrt),
        type("Convert", (Convert,), {"__module__": Convert.__module__})(F4, F4, 1),
        type("Arguments", (OrderArguments,), {})(),
        type("Integer", (int,), {})(1),
        type("Float", (np.float64,), {})(1),
        enum.Enum("Mode", "A").A,
        *(UserEncoding(None), Convert(F4, F4, 1).emit_elements, [1], CPU, np.zeros(1)),
    ]
    for value in values:
        assert kernel_cache.describe_kernel(GatherKernel(((value,),))) is None, value
    monkeypatch.setattr(convert, "convert", wrapper)
    assert kernel_cache.describe_kernel(wrapper) is None


def test_runtime_parameters_do_not_change_the_key(compilations):
    images = np.ones((1, 4, 4), np.float32)
    for std in 2, 4:
        compiler._get_cache_cell.cache_clear()
        x = dp.DataSet(images, transforms=[dp.Normalize(0, std)]).next_batch(1)
        assert (x == 1 / std).all()
    assert len(compilations) == 1


def test_equal_builtin_kernel_is_returned_from_memory(monkeypatch):
    expected = CPU.compile(create_scale_kernel(2.0))
    monkeypatch.setattr(compiler, "kernel_cache", None)
    assert CPU.compile(create_scale_kernel(2.0)) is expected


def test_user_kernel_is_compiled_and_loaded_once(compilations, monkeypatch):
    assert [run_uncached(create_user_kernel(lambda x: x * x)) for _ in range(2)] == [9, 9]
    monkeypatch.setattr(jit, "NativeCode", None)
    assert run_kernel(create_user_kernel(lambda x: x * x)) == 9
    assert len(compilations) == 1


@pytest.mark.parametrize("run", [run_kernel, run_uncached])
class TestInvalidation:
    def test_changed_static_argument_gives_new_kernel(self, run, device):
        results = [run(create_scale_kernel(s), find_device(device)) for s in (2.0, 4.0, 2.0)]
        assert results == [6, 12, 6]

    def test_edited_body_gives_new_kernel(self, run, device):
        for operator, expected in ("+", 5), ("*", 6):
            namespace = {"__name__": "user_module"}
            exec(f"def body(value): return value {operator} 2", namespace)
            assert run(create_user_kernel(namespace["body"]), find_device(device)) == expected

    def test_changed_global_gives_new_kernel(self, run, device, monkeypatch):
        kernel = create_user_kernel(lambda value: add_offset(value))
        assert run(kernel, find_device(device)) == 4
        monkeypatch.setitem(globals(), "OFFSET", 2.0)
        assert run(kernel, find_device(device)) == 5

    def test_changed_closure_value_gives_new_kernel(self, run, device):
        factor, kernel = 2, create_user_kernel(lambda value: value * factor)
        assert run(kernel, find_device(device)) == 6
        factor = 3
        assert run(kernel, find_device(device)) == 9


@pytest.mark.parametrize("kernel", [create_scale_kernel(2.0), create_user_kernel(lambda x: x + x)])
def test_changed_version_or_processor_gives_new_entry(kernel, cache, compilations, monkeypatch):
    host = jit.get_host_processor()
    fewer_features = ",".join(host.features.split(",")[:-1]) if host.features else "+neon"
    generic_name = "x86-64" if host.triple.startswith("x86") else "generic"
    changes = [
        (kernel_cache, "DATAPIPE_VERSION", "99"),
        (llvmlite, "__version__", "99"),
        (llvm, "llvm_version_info", (99, 0, 0)),
        (np, "__version__", "99"),
        (jit, "get_host_processor", lambda: replace(host, features=fewer_features)),
    ]
    if host.name != generic_name:
        changes.append((jit, "get_host_processor", lambda: replace(host, name=generic_name)))
    for change in changes:
        assert run_uncached(kernel) == 6
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            assert run_uncached(kernel) == 6
    assert len(compilations) == len(list_entry_paths(cache)) == 1 + len(changes)


def test_version_constant_matches_project_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["version"] == kernel_cache.DATAPIPE_VERSION


def test_edited_package_source_gives_new_kernel(run_in_package_copy):
    assert run_in_package_copy("run_kernel(); edit_source()") == ["6.0"]
    assert run_in_package_copy("run_kernel()") == ["60.0"]


def test_outdated_process_does_not_store_code_for_edited_source(run_in_package_copy):
    code = "import datapipe.kernels.gather; edit_source(); run_kernel()"
    assert run_in_package_copy(code) == ["6.0"]
    assert run_in_package_copy("run_kernel()") == ["60.0"]


def test_module_edited_between_hashing_and_import_gives_new_kernel(run_in_package_copy):
    assert run_in_package_copy("run_kernel()") == ["6.0"]
    code = "assert kernel_cache.hash_package_source(); edit_source(); run_kernel()"
    assert run_in_package_copy(code) == ["60.0"]


def test_package_without_source_is_cached_by_ir(compilations, monkeypatch, tmp_path):
    monkeypatch.setattr(kernel_cache, "_PACKAGE_DIRECTORY", str(tmp_path))
    lowered, lower_kernel = [], schedule.lower_kernel
    monkeypatch.setattr(schedule, "lower_kernel", lambda *a: lowered.append(a) or lower_kernel(*a))
    assert [run_uncached(create_scale_kernel(2.0)) for _ in range(2)] == [6, 6]
    assert (len(lowered), len(compilations)) == (2, 1)


def test_corrupt_entry_is_replaced_and_never_loaded(entry_path, compilations, monkeypatch):
    content, loaded, native_code = entry_path.read_bytes(), set(), jit.NativeCode
    monkeypatch.setattr(jit, "NativeCode", lambda c, p: loaded.add(c) or native_code(c, p))
    corrupt_contents = [content[:size] for size in (0, 31, 32, 40, -1)] + [content + b"\0"]
    for index in 0, 32, 40, len(content) // 2, len(content) - 1:
        corrupt_contents.append(flipped := bytearray(content))
        flipped[index] ^= 1
    for corrupt_content in corrupt_contents:
        entry_path.write_bytes(corrupt_content)
        assert run_uncached(create_scale_kernel(2.0)) == 6
        assert entry_path.read_bytes() == content
    assert (len(compilations), len(loaded)) == (len(corrupt_contents), 1)


def test_swapped_entries_are_compiled_again(cache, compilations):
    kernels = create_scale_kernel(2.0), create_scale_kernel(4.0)
    assert list(map(run_uncached, kernels)) == [6, 12]
    paths = list_entry_paths(cache)
    for path, content in zip(paths[::-1], [path.read_bytes() for path in paths], strict=True):
        path.write_bytes(content)
    assert list(map(run_uncached, kernels * 2)) == [6, 12] * 2
    assert len(compilations) == 4


def test_created_files_are_private_with_any_umask(tmp_path, monkeypatch, request):
    request.addfinalizer(functools.partial(os.umask, os.umask(0)))
    monkeypatch.setenv("DATAPIPE_CACHE", str(directory := tmp_path / "parent" / "cache"))
    run_kernel(create_scale_kernel(2.0))
    [path] = list_entry_paths(directory)
    assert list(map(get_mode, [path, *path.parents[:3]])) == [0o600, 0o700, 0o755, 0o755]


@pytest.mark.parametrize("mode", [0o775, 0o757, 0o1777])
@pytest.mark.parametrize("name", [".", "kernels"])
def test_shared_directory_is_neither_read_nor_written(name, mode, entry_path, cache, compilations):
    (cache / name).chmod(mode)
    assert [run_uncached(create_scale_kernel(scale)) for scale in (2.0, 4.0)] == [6, 12]
    assert (len(compilations), list_entry_paths(cache)) == (2, [entry_path])


def test_directory_of_another_user_is_not_used(entry_path, cache, compilations, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: cache.stat().st_uid + 1)
    assert [run_uncached(create_scale_kernel(scale)) for scale in (2.0, 4.0)] == [6, 12]
    assert (len(compilations), list_entry_paths(cache)) == (2, [entry_path])
    assert "must be owned by" in kernel_cache.find_directory_problem(entry_path.parent)


def test_entry_of_another_user_is_not_read(entry_path, monkeypatch):
    monkeypatch.setattr(kernel_cache, "find_directory_problem", lambda directory: None)
    assert kernel_cache.read_entry(entry_path.stem)
    monkeypatch.setattr(os, "geteuid", lambda: entry_path.stat().st_uid + 1)
    assert kernel_cache.read_entry(entry_path.stem) is None


@pytest.mark.parametrize("file_type", ["writable", "symbolic link", "fifo"])
def test_untrusted_entry_is_replaced(file_type, entry_path, compilations, tmp_path):
    if file_type == "writable":
        entry_path.chmod(0o620)
    else:
        target = shutil.move(entry_path, tmp_path)
        os.mkfifo(entry_path) if file_type == "fifo" else entry_path.symlink_to(target)
    assert [run_uncached(create_scale_kernel(2.0)) for _ in range(2)] == [6, 6]
    assert (len(compilations), entry_path.lstat().st_mode) == (1, stat.S_IFREG | 0o600)


def test_read_only_cache_is_read(entry_path, cache, compilations, monkeypatch):
    def raise_read_only(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "utime", raise_read_only)
    monkeypatch.setattr(kernel_cache, "write_atomically", raise_read_only)
    assert [run_uncached(create_scale_kernel(scale)) for scale in (2.0, 4.0)] == [6, 12]
    assert (len(compilations), list_entry_paths(cache)) == (1, [entry_path])


def test_invalid_cache_path_does_not_fail_compilation(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for path in tmp_path / "file", tmp_path / "file" / "cache", "~no-such-user/cache":
        monkeypatch.setenv("DATAPIPE_CACHE", str(path))
        assert run_uncached(create_scale_kernel(2.0)) == 6


def test_full_disk_does_not_fail_compilation(cache):
    script = """
        import resource, sys, datapipe
        sys.dont_write_bytecode = True
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        print(datapipe.DataSet([[1.5]]).next_batch(1).item())
    """
    assert run_python(script) == "1.5"
    assert os.listdir(cache / "kernels") == []


def test_least_recently_used_entries_are_evicted(cache, monkeypatch):
    keys, entry = [digit * 64 for digit in "0123"], kernel_cache.Entry(bytes(1000), 7)
    monkeypatch.setattr(kernel_cache, "MAX_CACHE_BYTES", 3500)
    for seconds, key in enumerate(keys[:3]):
        kernel_cache.write_entry(key, entry)
        os.utime(cache / "kernels" / f"{key}.kernel", (seconds, seconds))
    (cache / "kernels" / f".{keys[0]}.kernel.12345678.tmp").write_text("of a killed process")
    (cache / "kernels" / "notes.txt").write_text("not an entry")
    assert kernel_cache.read_entry(keys[0]) == entry
    kernel_cache.write_entry(keys[3], entry)
    assert [path.stem for path in list_entry_paths(cache)] == [keys[0], *keys[2:], "notes"]


def test_concurrent_processes_read_only_complete_entries(cache):
    script = """if True:
        from datapipe.devices import kernel_cache
        kernel_cache.MAX_CACHE_BYTES = 350_000
        print(flush=True), input()
        hit_count = 0
        for index in range(60):
            key, entry = f"{index % 4:064}", kernel_cache.Entry(bytes([index % 4]) * 100_000, 1)
            kernel_cache.write_entry(key, entry)
            assert (result := kernel_cache.read_entry(key)) in (None, entry)
            hit_count += result is not None
        import datapipe
        print(hit_count > 0, datapipe.DataSet([[1.5]]).next_batch(1).item())
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) for _ in "abcd"
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [process.communicate(timeout=120)[0] for process in processes] == ["True 1.5\n"] * 4
    assert all(kernel_cache.read_entry(path.stem) for path in list_entry_paths(cache))


def test_emulator_ptx_has_separate_key(cache, request):
    real_target = cuda.CudaBackend(None).describe_target()
    request.getfixturevalue("emulator")
    assert cuda.CudaBackend(None).describe_target() != real_target
    assert run_kernel(create_scale_kernel(2.0), find_device("cuda")) == 6
    [path] = list_entry_paths(cache)
    assert b".target sm_75" in path.read_bytes()


def test_command_lists_and_clears_kernels(entry_path, cache, capsys):
    def run_command(*arguments):
        assert cli.main(["cache", *arguments]) == 0
        return capsys.readouterr().out

    (other_path := cache / "kernels" / "notes.txt").touch()
    kernels = {"count": 1, "size": entry_path.stat().st_size, "unused_reason": None}
    expected = {"folder": str(cache), "entries": [], "kernels": kernels}
    assert json.loads(run_command("--json")) == expected
    assert f"{cache / 'kernels'}: 1 kernels" in run_command()
    assert "not used" not in run_command()
    cache.chmod(0o775)
    assert f"not used: {cache} is writable by other users (mode 775)" in run_command()
    assert "removed 1 kernels" in run_command("clear")
    assert json.loads(run_command("clear", "--json"))["kernels"]["count"] == 0
    assert list_entry_paths(cache) == [other_path]
