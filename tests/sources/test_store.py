import os
import pickle
import shutil
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import datapipe as dp
from datapipe.core.cache_files import write_atomically
from datapipe.sources.images import decoding
from datapipe.sources.store import spool
from tests.helpers import ROOT, assert_arrays_equal, make_random_array, run_python
from tests.reference import BFLOAT16
from tests.sources.files import IMAGES, LABELS, assert_holds, png, write, write_images

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture
def directory(tmp_path):
    return write_images(tmp_path / "set", ["a/1.png", "a/2.png", "b/1.png"])


def list_entries(cache):
    return [path for path in cache.iterdir() if path.is_file() and path.suffix != ".lock"]


def test_second_load_uses_cache_and_source_is_unmodified(directory, cache, monkeypatch):
    before = sorted(directory.rglob("*"))
    dp.load(directory)
    monkeypatch.setattr(decoding, "decode_images", None)
    data = dp.load(directory)
    assert_holds(data, IMAGES[:3], [0, 0, 1])
    assert [data._table.columns["image"].map_reference.path] == list(map(str, list_entries(cache)))
    assert sorted(directory.rglob("*")) == before


def test_source_change_replaces_cache_entry(directory, cache):
    first = dp.load(directory)
    path, status = directory / "a/2.png", (directory / "a/2.png").stat()
    write(path, png(IMAGES[5]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_holds(dp.load(directory), IMAGES[[0, 5, 2]], [0, 0, 1])
    path.rename(directory / "b/2.png")
    assert_holds(dp.load(directory), IMAGES[[0, 2, 5]], [0, 1, 1])
    (directory / "b/1.png").unlink()
    assert len(dp.load(directory)) == 2
    assert len(dp.load(write_images(directory, ["c/1.png"]))) == 3
    assert len(list_entries(cache)) == 1
    assert_holds(first, IMAGES[:3], [0, 0, 1])


def test_corrupt_entry_is_rebuilt(directory, cache):
    dp.load(directory)
    [entry] = list_entries(cache)
    write(entry, entry.read_bytes()[:-20])
    assert_holds(dp.load(directory), IMAGES[:3], [0, 0, 1])


def test_load_succeeds_with_unwritable_cache(directory, tmp_path, monkeypatch):
    monkeypatch.setenv("DATAPIPE_CACHE", str(write(tmp_path / "file", "") / "cache"))
    assert_holds(dp.load(directory), IMAGES[:3], [0, 0, 1])


def test_eight_processes_decode_once(directory, cache):
    script = """
import sys, datapipe
from datapipe.sources.images import decoding
decode_images = decoding.decode_images
decoding.decode_images = lambda *arguments: print("decoded") or decode_images(*arguments)
print(datapipe.load(sys.argv[1]).raw_images.sum())
"""
    command = [sys.executable, "-c", script, directory]
    processes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) for _ in range(8)
    ]
    words = " ".join(process.communicate()[0] for process in processes).split()
    assert sorted(words) == [str(IMAGES[:3].sum())] * 8 + ["decoded"]


@posix_only
def test_killed_writer_leaves_no_partial_entry_or_packed_file(directory, cache, tmp_path):
    dp.DataSet(IMAGES, LABELS).save(saved := tmp_path / "saved.arrow")
    prelude = "import os, sys, datapipe as dp; os.fsync = lambda _: os.kill(os.getpid(), 9); "
    for action in "dp.load(sys.argv[1])", "dp.DataSet([[1]]).save(sys.argv[2])":
        command = [sys.executable, "-c", prelude + action, directory, saved]
        assert subprocess.run(command, cwd=ROOT).returncode == -signal.SIGKILL
    assert_holds(dp.load(directory), IMAGES[:3], [0, 0, 1])
    assert_holds(dp.load(saved))
    assert len(list_entries(cache)) == 1


@posix_only
def test_full_disk_fails_a_save_but_not_a_load(directory, cache, tmp_path):
    dp.DataSet(IMAGES, LABELS).save(saved := tmp_path / "saved.arrow")
    script = """
    import resource, sys, datapipe as dp
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
    print(dp.load(sys.argv[1]).raw_images.sum())
    try:
        dp.DataSet([[1]]).save(sys.argv[2])
    except OSError as error:
        print(error)
    """
    pixel_sum, message = run_python(script, directory, saved).splitlines()
    assert (int(pixel_sum), "cannot write" in message) == (IMAGES[:3].sum(), True)
    assert (list_entries(cache), sorted(os.listdir(tmp_path))) == ([], ["saved.arrow", "set"])
    assert_holds(dp.load(saved))


@pytest.mark.parametrize("dtype", ["u1", "u2", "?", "f2", "f8", BFLOAT16])
@pytest.mark.parametrize(
    "labels", [None, LABELS, ["é", "<b>"] * 6, make_random_array((12, 2), "f4")]
)
def test_save_round_trips_samples_and_classes(dtype, labels, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_BUFFER_BYTES", 50)
    dataset = dp.DataSet(make_random_array((12, 4, 3), dtype), labels)
    for data in dataset, dataset.subset([9, 0, 3]):
        data.save(tmp_path / "saved")
        loaded = dp.load(tmp_path / "saved")
        assert_arrays_equal(loaded.raw_images, data.raw_images)
        assert np.array_equal(loaded.labels, data.labels)
        assert (loaded.class_names, loaded.num_classes) == (data.class_names, data.num_classes)


def test_packed_file_saved_over_itself_is_valid_arrow(tmp_path):
    dp.DataSet(IMAGES, LABELS).save(path := tmp_path / "saved.arrow")
    dp.load(path).save(path)
    table = pa.ipc.open_file(path).read_all()
    assert_arrays_equal(table["image"].chunk(0).to_numpy_ndarray(), IMAGES)
    assert_arrays_equal(table["label"].to_numpy(), LABELS)


def test_save_does_not_replace_other_file(tmp_path):
    with pytest.raises(FileExistsError, match="not a packed data set"):
        dp.DataSet(IMAGES).save(write(tmp_path / "notes.txt", "text"))


def test_version_1_loads_and_later_version_is_rejected(tmp_path):
    path = ROOT / "tests/fixtures/packed-v1.arrow"
    data = dp.load(path)
    assert_holds(data, np.arange(36, dtype=np.uint8).reshape(3, 2, 2, 3), [1, 0, 1])
    assert data.class_names == ("cat", "dog", "émeu")
    content = path.read_bytes().replace(b'"version": 1', b'"version": 3')
    with pytest.raises(dp.DataError, match="version 3"):
        dp.load(write(tmp_path / "new.arrow", content))


def test_entries_for_different_sizes_coexist_until_the_source_changes(
    directory, cache, monkeypatch
):
    with monkeypatch.context() as patch:
        for _ in "decoded", "cached":
            assert [dp.load(directory, size=n).raw_images.shape[1] for n in (3, 4)] == [3, 4]
            patch.setattr(decoding, "decode_images", None)
    dp.load(write_images(directory, ["c/1.png"]), size=3)
    assert len(list_entries(cache)) == 1


def test_cache_covers_images_that_a_table_names_by_path(tmp_path):
    cell_type = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    table = pa.table({"image": pa.array([{"path": "files/a.png"}], cell_type)})
    parquet.write_table(table, path := tmp_path / "set.parquet")
    for image in IMAGES[:2]:
        write(tmp_path / "files/a.png", png(image))
        assert_arrays_equal(dp.load(path).raw_images[0], image)


def test_abandoned_temporary_files_are_removed_and_live_ones_kept(directory, cache, tmp_path):
    abandoned = [
        write(cache / f".{'0' * 32}.arrow.12345678.tmp", "part"),
        write(tmp_path / ".saved.arrow.12345678.tmp", "part"),
    ]
    with write_atomically(live := cache / f"{'1' * 32}.arrow") as file:
        file.write(b"complete")
        file.flush()
        dp.load(directory).save(tmp_path / "saved.arrow")
    assert not any(path.exists() for path in abandoned)
    assert live.read_bytes() == b"complete"


@posix_only
def test_spool_continues_in_memory_when_its_disk_fills():
    script = """
    import resource, numpy as np
    from datapipe.sources.store import spool
    spool._BUFFER_BYTES = 1000
    resource.setrlimit(resource.RLIMIT_FSIZE, (2500, 2500))
    values = np.arange(2000).reshape(-1, 10)
    with spool.SpooledArrayWriter("test") as samples:
        for block in np.split(values, 20):
            samples.append(block)
        print(np.array_equal(samples.finish(), values))
    """
    assert run_python(script) == "True"


@pytest.mark.parametrize("replacement_count", [12, 2, 20])
def test_overwritten_packed_file_raises(replacement_count, tmp_path):
    dp.DataSet(make_random_array((12, 4096))).save(path := tmp_path / "a.arrow")
    os.utime(path, (0, 0))
    dp.DataSet(make_random_array((replacement_count, 4096), seed=1)).save(tmp_path / "b.arrow")
    data = dp.load(path)
    unpickled = pickle.loads(pickle.dumps(data))
    shutil.copyfile(tmp_path / "b.arrow", path)
    for read in (
        lambda: data.next_batch(2),
        lambda: unpickled[0],
        lambda: data.raw_images,
        lambda: data.save(tmp_path / "c.arrow"),
        data.stats,
    ):
        with pytest.raises(dp.DataError, match=r"a\.arrow was modified"):
            read()


def test_renaming_over_a_packed_file_keeps_its_data_set(tmp_path):
    dp.DataSet(IMAGES, LABELS).save(path := tmp_path / "a.arrow")
    data = dp.load(path)
    dp.DataSet(IMAGES[:1]).save(path)
    assert_holds(data)


@pytest.mark.skipif(sys.platform != "linux", reason="needs the SIGBUS handler")
@pytest.mark.parametrize("replace_handler", ["", "faulthandler.disable(), faulthandler.enable()"])
def test_truncation_while_worker_threads_read_raises(replace_handler, tmp_path):
    script = f"""
    import faulthandler, os, sys, numpy as np, datapipe as dp
    for attempt in range(10):
        dp.DataSet(np.ones((3000, 8192), "u1")).save(sys.argv[1])
        batches = iter(dp.load(sys.argv[1]).batches(1000))
        {replace_handler}
        next(batches)
        os.truncate(sys.argv[1], 0)  # The next batch is being computed.
        try:
            list(batches)
        except dp.DataError:
            print("raised")
    """
    assert run_python(script, tmp_path / "a.arrow").split() == ["raised"] * 10


@pytest.mark.skipif(sys.platform != "linux", reason="needs the SIGBUS handler")
def test_bus_error_outside_datapipe_terminates_process(tmp_path):
    dp.DataSet(IMAGES).save(tmp_path / "a.arrow")
    script = (
        "import datapipe, numpy, os; datapipe.load('a.arrow');"
        "array = numpy.memmap('other', 'u1', 'w+', shape=9000);"
        "os.truncate('other', 0); array.sum()"
    )
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert process.returncode == -signal.SIGBUS


@posix_only
def test_unusual_bytes_in_names_load_and_are_escaped_in_errors(tmp_path):
    class_name = os.fsdecode(b"caf\xe9")
    write_images(tmp_path, [f"{class_name}/1.png", "tea/1.png"])
    for _ in "decoded", "cached":
        assert dp.load(tmp_path).class_names == (class_name, "tea")
    write(tmp_path / class_name / "\x1b[2J\n.png", "")
    with pytest.raises(dp.DataError, match=r"caf\\udce9/\\x1b\[2J\\n\.png: it is empty"):
        dp.load(tmp_path)
