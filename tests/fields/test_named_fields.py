"""Batches of named fields, against NumPy indexing."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import datapipe as dp
from datapipe.devices import cuda
from datapipe.pipeline.batch_plan import KernelStep
from tests import reference
from tests.fields.helpers import (
    SAMPLE_COUNT,
    assert_batches_equal,
    compute_expected_batch,
    make_dataset,
    make_values,
    pad_rows,
)
from tests.helpers import assert_arrays_equal, import_optional_module, make_random_array, to_numpy
from tests.pipeline.helpers import copy_state

VALUES = make_values()
ORDER = np.concatenate([reference.compute_order(SAMPLE_COUNT, 5, epoch) for epoch in range(5)])


def check_every_access_method(data):
    start = 0
    for size in 4, 4, 4, 7, 30, 2:
        expected = compute_expected_batch(VALUES, ORDER[start : start + size])
        assert_batches_equal(data.next_batch(size), expected)
        start += size
    for index, batch in enumerate(data.batches(5, shuffle=False)):
        indices = np.arange(SAMPLE_COUNT)[5 * index : 5 * index + 5]
        assert_batches_equal(batch, compute_expected_batch(VALUES, indices))
    assert_batches_equal(data[[3, 0, 3]], compute_expected_batch(VALUES, [3, 0, 3]))
    assert (data[7]["name"], data[7]["tokens"].shape, data[:0]["name"]) == ("näme 0 7", (11,), [])


def test_dict_batches_match_numpy(device):
    check_every_access_method(make_dataset(device=device))


def test_staged_dict_batches_match_numpy(cupy, monkeypatch):
    monkeypatch.setattr(cuda.CudaDevice, "has_free_memory", lambda self, size: False)
    data = make_dataset(device="cuda")
    check_every_access_method(data)
    assert data._tracker.compiled.program.plan.is_staged


def test_all_fields_are_computed_in_one_launch(device):
    data = make_dataset(transforms=[dp.RandomFlip()], device=device)
    plan = data.with_fields(other=dp.Image(VALUES["image"]))._plan
    assert sum(isinstance(step, KernelStep) for step in plan.steps) == 1


def test_fields_option_selects_orders_and_returns_tuples(device):
    data = make_dataset(fields=("name", "index", "tokens_length"), device=device)
    names, indices, lengths = data.next_batch(9)
    expected = compute_expected_batch(VALUES, ORDER[:9])
    assert names == expected["name"]
    assert_arrays_equal(indices, ORDER[:9])
    assert_arrays_equal(lengths, expected["tokens_length"])
    assert data.with_options(fields=["name"]).next_batch(9) == (names,)
    assert list(data.with_options(fields=None)[0]) == list(expected)
    assert data.num_classes == 4
    assert_arrays_equal(data.labels, VALUES["label"])


def test_index_counts_rows_of_the_subset_before_sharding(device):
    rows, options = np.array([7, 2, 7, 20, 11, 0]), {"fields": ("weight", "index", "name")}
    subset = make_dataset(device=device, **options).subset(rows)
    seen = []
    for rank in range(2):
        for weights, indices, names in subset.shard(rank, 2).batches(2):
            seen += to_numpy(indices).tolist()
            assert_arrays_equal(weights, VALUES["weight"][rows[to_numpy(indices)]])
            assert names == [VALUES["name"][row] for row in rows[to_numpy(indices)]]
    assert sorted(seen) == list(range(6))
    assert to_numpy(subset.shard(1, 2)[:][1]).tolist() == [1, 3, 5]


def test_weighted_subset_keeps_text_aligned(device):
    data = make_dataset(weights=np.arange(SAMPLE_COUNT) % 3, device=device).subset(slice(5, None))
    batch = data.next_batch(40)
    indices = [int(name.split()[-1]) for name in batch["name"]]
    assert all(index >= 5 and index % 3 for index in indices)
    assert_batches_equal(batch, compute_expected_batch(VALUES, indices))


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u2", "u8", "f2", "f8", "c8", ">i4"])
def test_array_keeps_dtype_and_values(dtype, device):
    values = (make_random_array((9, 2, 3), "u1") // 2).astype(dtype)
    [batch] = dp.DataSet(dp.Array(values), device=device, fields=["image"])[::-1]
    assert_arrays_equal(batch, values[::-1].astype(values.dtype.newbyteorder("=")))


@given(
    lengths=st.lists(st.integers(0, 70), min_size=1, max_size=6).filter(any),
    dtype=st.sampled_from(["?", "u1", "i4", "i8", "f2", "f4"]),
    item_shape=st.sampled_from([(), (3,)]),
    max_length=st.sampled_from([1, 16, 37, 128]),
)
def test_ragged_rows_are_padded_and_truncated(lengths, dtype, item_shape, max_length, device):
    rows = [make_random_array((n, *item_shape), dtype, seed) for seed, n in enumerate(lengths)]
    pad_value = np.nan if dtype[0] == "f" else 1 if dtype in ("?", "u1") else -100
    batch = dp.DataSet({"x": dp.Array(rows, pad_value, max_length)}, device=device)[:]
    assert_arrays_equal(batch["x"], pad_rows(rows, max_length, pad_value))
    assert_arrays_equal(batch["x_length"], np.minimum(lengths, max_length))


def test_nested_lists_with_an_empty_row_stay_integers():
    batch = dp.DataSet({"x": [[], [1, 2], [3]]})[:]
    assert_arrays_equal(batch["x"], np.array([[0, 0], [1, 2], [3, 0]]))


def test_rows_of_equal_length_have_lengths_on_request():
    data = dp.DataSet({"x": [[1, 2], [3, 4]]})
    assert list(data[:]) == ["x"]
    assert data.with_options(fields=["x_length"])[:][0].tolist() == [2, 2]


def test_more_fields_than_one_launch_takes(device):
    values = {f"column {n}": np.arange(5, dtype=np.int16) + n for n in range(300)}
    assert_batches_equal(dp.DataSet(values, device=device)[:], values)


def test_schema_describes_stored_fields():
    schema = make_dataset(class_names=list("abcd"), one_hot=True).schema
    assert {name: (field.kind, field.shape) for name, field in schema.items()} == {
        "image": ("image", (6, 5, 3)),
        "label": ("class label", ()),
        "weight": ("array", ()),
        "codes": ("array", (3,)),
        "tokens": ("array", (None,)),
        "name": ("text", ()),
    }
    assert (schema["tokens"].dtype, schema["label"].class_names) == (np.int32, tuple("abcd"))


def test_class_options_apply_to_the_main_label_only():
    size = dp.ClassLabel(["S", "L", "S"], names=["S", "M", "L"])
    data = dp.DataSet({"size": size, "label": [0, 1, 1]}, one_hot=True, num_classes=4)
    assert data[1]["size"].tolist() == [0, 0, 1]
    assert data[1]["label"].tolist() == [0, 1, 0, 0]


def test_wrapped_labels_give_tuples():
    x, y = dp.DataSet(VALUES["image"], dp.Array(VALUES["codes"]))[:2]
    assert (x.dtype, y.dtype) == (np.float32, np.uint8)


def test_pickled_copy_and_restored_state_continue_the_epoch():
    data = make_dataset().with_fields(extra=np.arange(SAMPLE_COUNT)).subset(slice(2, None))
    data.next_batch(5)
    copies = pickle.loads(pickle.dumps(data)), copy_state(data.with_options(seed=1), data)
    expected = data.next_batch(5)
    for copy in copies:
        assert_batches_equal(copy.next_batch(5), expected)


@pytest.mark.parametrize("name", ["weight", "tokens", "name"])
def test_state_of_a_table_rejects_other_values(name):
    values = {key: VALUES[key] for key in ("weight", "tokens", "name")}
    state = dp.DataSet(values).state_dict()
    with pytest.raises(dp.DataError, match="different data set"):
        dp.DataSet(values | {name: make_values(seed=1)[name]}).load_state_dict(state)


def test_apply_receives_the_dict():
    data = make_dataset(transforms=[dp.Apply(lambda batch: batch["name"][0])])
    assert data.next_batch(3) == VALUES["name"][ORDER[0]]


def test_fake_batch_has_every_field():
    batch = make_dataset().next_batch(2, fake_data=True)
    assert (batch["image"].min(), batch["tokens"].max(), batch["name"]) == (1, 0, ["", ""])


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_frameworks_receive_every_field(framework):
    import_optional_module(framework)
    expected = compute_expected_batch(VALUES, ORDER[:4])
    batch = next(iter(make_dataset(framework=framework).batches(4)))
    assert batch.pop("name") == expected.pop("name")
    for name, values in expected.items():
        assert type(batch[name]).__module__.startswith(framework)
        np.testing.assert_array_equal(np.asarray(batch[name]), values)


def test_jax_narrows_ragged_integers_only_if_they_fit():
    import_optional_module("jax")
    batch = dp.DataSet({"x": dp.Array([[1], [2, 3]], -1)}, framework="jax")[:]
    assert batch["x"].tolist() == [[1, -1], [2, 3]]
    with pytest.raises(dp.DataError, match=f"field 'x': values from 1 to {2**40} do not fit"):
        dp.DataSet({"x": [[1], [2, 2**40]]}, framework="jax")


def test_preview_shows_the_image_and_label_of_a_dict():
    pair = dp.DataSet(VALUES["image"], VALUES["label"], seed=5).preview(4).tobytes()
    assert make_dataset(fields=["name"]).preview(4).tobytes() == pair
    assert make_dataset(transforms=[dp.Apply(dict.copy)]).preview(4).tobytes() == pair


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ({}, {}, "at least one field"),
        ({"a": [1, 2], "b": [1, 2, 3]}, {}, "field 'b' has 3 samples, but 'a' has 2"),
        ({"a": [1, None]}, {}, "field 'a': row 1 is None"),
        ({"a": [[1], None]}, {}, "field 'a': row 1 is None"),
        ({"a": [[1], [2, None]]}, {}, "field 'a': .* got None in row 1"),
        ({"a": [[1], 2]}, {}, "field 'a': row 1 is 2"),
        ({"a": ["x", None]}, {}, "field 'a': .* value 1 is None"),
        ({"a": np.array(["x", np.nan], object)}, {}, "field 'a': .* value 1 is nan"),
        ({"a": [{}, {}]}, {}, "field 'a': .* got {} in row 0"),
        ({"a": "text"}, {}, "field 'a': .* first axis is the sample"),
        ({"a": [np.ones((1, 2)), np.ones((2, 3))]}, {}, r"field 'a': .* row 1, \(2, 3\)"),
        ({"a": dp.Array([np.ones(1, "u1")], -1, 2)}, {}, "pad_value must fit .* uint8, got -1"),
        ({"a": [[1], []], "a_length": [1, 0]}, {}, "'a_length' must be renamed"),
        ({"a": dp.ClassLabel([0, 2], ["x", "y"])}, {}, "field 'a': label 2 of sample 1"),
        ({"a": dp.ClassLabel(["z"], ["x", "y"])}, {}, "field 'a': label 'z'"),
        ({"age": [1]}, {"fields": ["agee"]}, "'agee', but it is unknown. The fields are 'age'"),
        ({"a": [1]}, {"fields": ["path"]}, "not files"),
        ({"a": [1]}, {"fields": ["a_length"]}, "field 'a_length': only arrays with an axis"),
        ({"a": [1]}, {"fields": ["a", "a"]}, "distinct"),
        ({"a": [1]}, {"dtype": "float16"}, "dtype='float16' applies to images"),
        ({"a": [1]}, {"transforms": [dp.Normalize(0, 1)]}, "there is no image field"),
    ],
)
def test_invalid_field_raises(values, options, message):
    with pytest.raises(ValueError, match=message):
        dp.DataSet(values, **options)


def test_fields_option_rejects_one_string():
    with pytest.raises(TypeError, match="tuple of one or more names, got 'image'"):
        make_dataset(fields="image")


@pytest.mark.parametrize("name", ["weight", "label"])
@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_null_in_a_nullable_column_is_rejected(library, name):
    module = pytest.importorskip(library)

    def create_column(values):
        if library == "pandas":
            return module.Series(values, dtype="Int64")
        return module.Series(values) if library == "polars" else module.chunked_array([values])

    assert dp.DataSet({name: create_column([1, 2, 3])})[:][name].tolist() == [1, 2, 3]
    with pytest.raises(dp.DataError, match=f"field '{name}'.*null in row 1"):
        dp.DataSet({name: create_column([1, None, 3])})


def test_null_within_an_arrow_list_is_rejected_and_nan_is_a_value():
    pa = pytest.importorskip("pyarrow")
    assert np.isnan(dp.DataSet({"weight": pa.array([1, np.nan])})[:]["weight"][1])
    with pytest.raises(dp.DataError, match=r"field 'tokens'.*null within a list"):
        dp.DataSet({"tokens": pa.array([[1], [2, None]])})


@pytest.mark.parametrize("values", [[2**63 + 1, 1], [[2**63 + 1, 2], [3, 4]]])
def test_python_integers_beyond_int64_are_exact(values):
    assert dp.DataSet({"hash": values})[:]["hash"].tolist() == values
    with pytest.raises(dp.DataError, match=r"field 'hash'.*int64 or uint64, got both -1"):
        dp.DataSet({"hash": [2**63, -1]})


def test_pad_value_that_overflows_a_float_dtype_is_rejected():
    rows = [np.ones(1, np.float16), np.ones(2, np.float16)]
    with pytest.raises(dp.DataError, match=r"field 'logits'.*pad_value must fit float16"):
        dp.DataSet({"logits": dp.Array(rows, pad_value=-1e9)})


def test_staged_indices_equal_the_cpus(cupy, monkeypatch):
    monkeypatch.setattr(cuda.CudaDevice, "has_free_memory", lambda self, size: False)
    assert_arrays_equal(make_dataset(fields=["index"], device="cuda").next_batch(30)[0], ORDER[:30])
