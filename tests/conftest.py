"""The shared fixtures, the command-line options and the seed of property tests."""

import importlib
import tempfile
import uuid

import hypothesis
import pytest

from datapipe.devices.cpu import jit
from tests import cuda_emulator

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run CUDA tests on a real GPU, or fail")
    parser.addoption(
        "--no-pool", action="store_true", help="disable CuPy's pool, which hides overruns"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs on a real GPU with --gpu, else on the emulator")
    # Test modules compile kernels when they are imported, before the `cache` fixture applies.
    directory, patch = tempfile.TemporaryDirectory(prefix="datapipe-tests-"), pytest.MonkeyPatch()
    patch.setenv("DATAPIPE_CACHE", directory.name)
    config.add_cleanup(directory.cleanup)
    config.add_cleanup(patch.undo)
    if config.getoption("--no-pool"):
        importlib.import_module("cupy").cuda.set_allocator(None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        device = item.callspec.params.get("device") if hasattr(item, "callspec") else None
        if device == "cuda" or "cupy" in getattr(item, "fixturenames", ()):
            item.add_marker("cuda")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Return a cache directory that no other test uses. It does not exist yet."""
    directory = tmp_path_factory.getbasetemp() / f"cache-{uuid.uuid4().hex}"
    monkeypatch.setenv("DATAPIPE_CACHE", str(directory))
    return directory


@pytest.fixture
def emulator(monkeypatch):
    """Replace CuPy with the emulator."""
    cuda_emulator.install_emulator(monkeypatch)
    return cuda_emulator


@pytest.fixture
def cupy(request):
    if request.config.getoption("--gpu"):
        return importlib.import_module("cupy")
    return request.getfixturevalue("emulator")


@pytest.fixture
def baseline_processor(monkeypatch):
    """Compile for the oldest processor of this architecture: on x86-64, one without AVX."""
    triple = jit.get_host_processor().triple
    processor = jit.Processor(triple, "x86-64" if triple.startswith("x86") else "generic", "")
    monkeypatch.setattr(jit, "get_host_processor", lambda: processor)
    return processor


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cupy")
    return request.param
