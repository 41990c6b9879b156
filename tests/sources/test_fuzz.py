"""Corrupt files load or raise DataError. DATAPIPE_FUZZ_ROUNDS sets the number of rounds."""

import os
import sys

import pytest

from tests.helpers import run_python

SCRIPT = """
import gzip, io, pickle, random, resource, signal, sys, warnings
from pathlib import Path
import numpy as np
import datapipe as dp
from datapipe.sources.store import cache
from tests.helpers import encode_idx, make_random_array
from tests.sources.files import IMAGES, LABELS, write, write_images
from tests.sources.test_csv import CSV_VARIANTS

format_name, directory, round_count = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
source = directory
if format_name == "idx":
    write(directory / "train-labels-idx1-ubyte", encode_idx(LABELS.astype("u1")))
    path = directory / "train-images-idx3-ubyte"
    seeds = [f(encode_idx(IMAGES)) for f in (bytes, gzip.compress)]
elif format_name == "cifar":
    batch = {"data": np.zeros((1, 3072), "u1"), "labels": [np.int64(1)]}
    path = directory / "test_batch"
    seeds = [pickle.dumps(batch, protocol) for protocol in (2, 4, 5)]
elif format_name == "csv":
    source = path = directory / "set.csv"
    seeds = [text.encode() for text in CSV_VARIANTS.values()]
elif format_name == "label table":
    write_images(directory, ["a.png", "b.png"])
    path = directory / "labels.csv"
    seeds = [b"file,label,split\\na.png,1,train\\nb.png,2,train\\n"]
elif format_name == "npz":
    np.savez(path := directory / "set.npz", x=IMAGES, y=LABELS)
    np.save(single := io.BytesIO(), IMAGES)
    seeds = [path.read_bytes(), single.getvalue()]
elif format_name == "cache":
    dp.load(write_images(directory, ["a/1.png", "b/1.png"]))
    seeds = [(path := cache.list_entries()[0].path).read_bytes()]
else:
    source = path = directory / "set.arrow"
    dp.DataSet(IMAGES, LABELS, class_names=list("abc")).save(path)
    seeds = [path.read_bytes()]

resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
warnings.simplefilter("ignore")
rng, error_count = random.Random(0), 0
for _ in range(round_count):
    content = bytearray(rng.choice(seeds))
    for _ in range(rng.randint(1, 3)):
        offset = rng.choice([1, -1]) * int(rng.random() ** 3 * len(content))
        replacement = rng.choice([b"", b"\\xff", b"\\0", b",", b"\\n", b'"', rng.randbytes(1)])
        content[offset : offset + (rng.random() < 0.8) or None] = replacement
    path.unlink(missing_ok=True)
    write(path, bytes(content))
    signal.alarm(20)
    try:
        len(dp.load(source).raw_images)
    except dp.DataError:
        error_count += 1
print(error_count)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs limits on memory and time")
@pytest.mark.parametrize(
    "format_name", ["idx", "cifar", "csv", "label table", "npz", "cache", "pack"]
)
def test_corrupt_file_loads_or_raises_data_error(format_name, tmp_path):
    round_count = os.environ.get("DATAPIPE_FUZZ_ROUNDS", "100")
    error_count = int(run_python(SCRIPT, format_name, tmp_path, round_count))
    assert (error_count == 0) if format_name == "cache" else (error_count > 0)
