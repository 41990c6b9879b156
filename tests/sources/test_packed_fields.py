"""Version 2 of the packed format."""

import contextlib
import json

import numpy as np
import pyarrow as pa
import pytest

import datapipe as dp
from datapipe.core.columns import Column, IndirectColumn, LazyColumn, SampleTable
from datapipe.core.fields import create_columns, create_text_column
from datapipe.core.schema import FieldKind
from datapipe.sources.packed_files import write_packed_split
from datapipe.sources.store import column_codec
from datapipe.sources.store.column_codec import EncodedValues
from datapipe.sources.store.pack import read_packed_split
from tests.helpers import ROOT, assert_arrays_equal
from tests.reference import BFLOAT16
from tests.sources.files import write

FIXTURE = ROOT / "tests/fixtures/packed-v2.arrow"


def create_table():
    """Return the samples that the fixture holds."""
    columns = create_columns(
        {
            "image": np.arange(36, dtype="u1").reshape(3, 2, 2, 3),
            "label": ["dog", "cat", "émeu"],
            "split": dp.ClassLabel([1, 0, 1], ["near", "far"]),
            "tokens": dp.Array([[1, 2], [], [3]], pad_value=-1, max_length=4),
            "points": dp.Array([np.ones((n, 2), "f4") for n in (1, 3, 2)], pad_value=-np.inf),
            "half": np.arange(3).astype(BFLOAT16),
            "flag": np.array([True, False, True]),
            "flags": np.eye(3, dtype=bool),
            "signal": np.arange(6, dtype="c8").reshape(3, 2) * 1j,
            "text": ["a", "", "ü"],
        }
    )
    pixels, sizes = np.arange(27, dtype="u1").reshape(9, 3), [(1, 2), (2, 2), (3, 1)]
    optional = {
        "photo": IndirectColumn.from_sizes(pixels, sizes, FieldKind.IMAGE, has_known_layout=True),
        "path": create_text_column(["a.png", "b.png", "caf\udce9.png"]),
    }
    return SampleTable(
        columns, None, {n: LazyColumn.from_column(c) for n, c in optional.items()}, True
    )


def assert_tables_equal(actual, expected):
    assert (actual.schema, actual.has_dict_batches) == (expected.schema, expected.has_dict_batches)
    assert list(actual.load_columns()) == list(expected.load_columns())
    for name, column in expected.load_columns().items():
        assert actual.get_column(name).field == column.field
        for row, expected_row in zip(actual.read_samples(name), column.read_rows(), strict=True):
            assert_arrays_equal(np.asarray(row), np.asarray(expected_row))


def test_version_2_fixture_loads():
    assert_tables_equal(read_packed_split(FIXTURE), create_table())
    data = dp.load(FIXTURE)
    assert data.next_batch(3, shuffle=False)["tokens"][0].tolist() == [1, 2, -1, -1]
    assert (data.class_names, data.paths[0]) == (("cat", "dog", "émeu"), "a.png")
    assert data.schema["split"].class_names == ("near", "far")


@pytest.mark.parametrize("rows", [None, [2, 0, 2]])
def test_every_kind_of_field_round_trips_and_is_mapped(rows, tmp_path, monkeypatch):
    monkeypatch.setattr(column_codec, "_BLOCK_BYTES", 16)
    table = create_table().select_samples(np.array(rows)) if rows else create_table()
    write_packed_split(path := tmp_path / "a.arrow", table)
    assert_tables_equal(loaded := read_packed_split(path), table.apply_selection())
    for name in "image", "tokens", "points", "half", "flags", "signal", "photo":
        assert loaded.get_column(name).segments[0].map_reference.path == str(path)


def test_concatenated_data_sets_round_trip(tmp_path):
    parts = [dp.DataSet({"tokens": rows, "id": [1, 2]}) for rows in ([[1], [2, 3]], [[4, 5], [6]])]
    dp.concat(parts).save(tmp_path / "a.arrow")
    batch = dp.load(tmp_path / "a.arrow").next_batch(4, shuffle=False)
    assert batch["tokens"].tolist() == [[1, 0], [2, 3], [4, 5], [6, 0]]
    assert batch["id"].tolist() == [1, 2, 1, 2]


def test_pyarrow_reads_the_file_alone():
    table = pa.ipc.open_file(FIXTURE).read_all()
    assert table["tokens"].to_pylist() == [[1, 2], [], [3]]
    assert table["text"].to_pylist() == ["a", "", "ü"]
    assert table["photo:sizes"].to_pylist() == [[1, 2], [2, 2], [3, 1]]
    json.loads(table.schema.metadata[b"datapipe"], parse_constant=pytest.fail)


class Encoded(Column):
    def __init__(self, encoded):
        super().__init__(np.zeros(encoded.content.row_count))
        self.encoded, self.field = encoded, encoded.field

    def get_encoded_values(self):
        return self.encoded


def test_encoded_column_round_trips_through_its_codec(tmp_path, monkeypatch):
    field = create_table().get_column("photo").field
    content = IndirectColumn.from_sizes(np.frombuffer(b"abcde", "u1"), [2, 3])
    tiles = IndirectColumn.from_sizes(np.array([0, 0, 1]), [1, 2])
    column = Encoded(EncodedValues(field, "test", {"tile": 8}, content, {"tile_offsets": tiles}))
    write_packed_split(path := tmp_path / "a.arrow", SampleTable({"image": column}))
    assert pa.ipc.open_file(path).read_all()["image"].to_pylist() == [b"ab", b"cde"]
    with pytest.raises(dp.DataError, match="codec 'test'"):
        read_packed_split(path)
    monkeypatch.setitem(column_codec.CODECS, "test", lambda _, values: Encoded(values))
    encoded = read_packed_split(path).columns["image"].encoded
    assert encoded[:3] == (field, "test", {"tile": 8})
    assert encoded.content.read_rows()[1].tobytes() == b"cde"
    assert encoded.auxiliary["tile_offsets"].read_rows()[1].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("old", "new"),
    [([0, 2, 2, 3], [0, 2, 2, 9]), ([0, 2, 2, 3], [0, -1, 2, 3]), ([1, 2, 2, 2], [2, 2, 1, 2])],
)
def test_corrupt_offsets_and_sizes_are_rejected(old, new, tmp_path):
    old, new, content = np.array(old).tobytes(), np.array(new).tobytes(), FIXTURE.read_bytes()
    assert old in content
    with pytest.raises(dp.DataError, match="cannot be read"):
        dp.load(write(tmp_path / "a.arrow", content.replace(old, new)))


def test_corrupt_file_gives_data_error_or_rows_within_bounds(tmp_path):
    generator, content, read_count = np.random.default_rng(0), FIXTURE.read_bytes(), 0
    for attempt in range(300):
        corrupt = bytearray(content)
        corrupt[generator.integers(len(content))] = generator.choice([0, 49, 127, 255])
        with contextlib.suppress(dp.DataError):
            table = read_packed_split(write(tmp_path / f"{attempt}.arrow", bytes(corrupt)))
            assert {len(column.read_rows()) for column in table.load_columns().values()} == {3}
            read_count += 1
    assert 0 < read_count < 300
