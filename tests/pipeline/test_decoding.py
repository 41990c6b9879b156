"""Epochs of images that are decoded for each batch, or once."""

import itertools
import pickle

import numpy as np
import pytest

import datapipe as dp
from datapipe.core.columns import SampleTable
from datapipe.core.labels import create_label_column
from datapipe.devices import cuda
from datapipe.pipeline.compiled_plan import CompiledPlan
from datapipe.pipeline.options import resolve_options
from datapipe.sources.photos.column import EncodedColumn
from tests.helpers import assert_arrays_equal, to_numpy
from tests.pipeline.helpers import assert_same_batches, copy_state
from tests.sources.photos.helpers import (
    create_file_column,
    create_photo,
    decode_with_pillow,
    encode,
)

SIZES = [(40 + 7 * n, 95 - 5 * n) for n in range(11)]
CONTENTS = [encode(create_photo(*size, seed)) for seed, size in enumerate(SIZES)]
RECIPE = [dp.RandomResizedCrop(24), dp.RandomFlip(), dp.Normalize(0.5, 0.25)]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(CompiledPlan, "chunk_row_count", 2)


@pytest.fixture
def make_photos(tmp_path):
    column = create_file_column(tmp_path, CONTENTS)

    def make_photos(decode_mode="per_batch", on_error="raise", **options):
        images = column.replace_options(decode_mode=decode_mode, on_error=on_error)
        table = SampleTable({"image": images, "label": create_label_column(np.arange(len(SIZES)))})
        options = resolve_options({"transforms": RECIPE, "seed": 1, **options})
        return dp.DataSet._from_table(table, options)

    return make_photos


def make_reference(reduction=1, **options):
    images = [decode_with_pillow(content, reduction) for content in CONTENTS]
    return dp.DataSet(images, np.arange(len(SIZES)), **{"transforms": RECIPE, "seed": 1, **options})


def iterate_all_access_methods(data):
    yield from data.batches(3)
    yield from map(data.next_batch, [4, 4, 4, 1, 25])
    yield from data.subset([7, 2, 2, 9]).shard(1, 2).batches(1)
    yield from data.batches(batch_sampler=[[3, 0], [10]])
    yield from [data[[5, 1]], (data.images, data.labels)]


@pytest.mark.parametrize("decode_mode", ["per_batch", "once"])
@pytest.mark.parametrize("is_staged", [False, True])
def test_batches_equal_those_of_decoded_arrays(
    make_photos, decode_mode, is_staged, device, monkeypatch
):
    monkeypatch.setattr(cuda.CudaDevice, "has_free_memory", lambda self, size: not is_staged)
    options = {"transforms": [*RECIPE, dp.CutMix()], "eval_transforms": [dp.CenterCrop(30)]}
    actual = iterate_all_access_methods(make_photos(decode_mode, device=device, **options))
    assert_same_batches(actual, iterate_all_access_methods(make_reference(**options)))


@pytest.mark.parametrize("decode_mode", ["per_batch", "once"])
def test_jpeg_is_reduced_only_as_far_as_the_recipe_allows(make_photos, decode_mode):
    for transforms, reduction in [
        ([dp.Resize((20, 20))], 2),
        ([dp.Pad(1), dp.Resize((20, 20))], 1),
    ]:
        actual = make_photos(decode_mode, transforms=transforms).subset([0, 1, 2])
        assert_same_batches([actual[:]], [make_reference(reduction, transforms=transforms)[:3]])


def test_smallest_crop_keeps_the_output_resolution():
    height, width, area = dp.RandomResizedCrop(224).required_resolution
    assert (height, width, round((0.08 * area * 3 / 4) ** 0.5)) == (224, 224, 224)


def test_state_and_pickle_resume_in_either_mode(make_photos):
    data = make_photos(weights=np.arange(11.0))
    data.next_batch(4)
    copies = (
        copy_state(make_photos("once", weights=np.arange(11.0)), data),
        pickle.loads(pickle.dumps(data)),
    )
    expected = data.next_batch(9)
    assert_same_batches([copy.next_batch(9) for copy in copies], [expected] * 2)


def test_faulty_file_raises_with_its_path_and_the_position_stays(make_photos, tmp_path):
    data, expected = make_photos(), make_reference()
    assert_same_batches(
        [data.next_batch(2, shuffle=False)], [expected.next_batch(2, shuffle=False)]
    )
    (path := tmp_path / "6.jpg").rename(tmp_path / "moved")
    assert_same_batches(map(data.next_batch, [2, 2]), map(expected.next_batch, [2, 2]))
    state = data.state_dict()
    for _ in range(2):
        with pytest.raises(dp.DataError, match=str(path)):
            data.next_batch(2)
    assert data.state_dict() == state
    (tmp_path / "moved").rename(path)
    assert_same_batches([data.next_batch(2)], [expected.next_batch(2)])


@pytest.mark.parametrize("decode_mode", ["per_batch", "once"])
def test_skipped_file_is_replaced_by_a_sample_of_the_same_subset(
    make_photos, decode_mode, device, tmp_path
):
    (path := tmp_path / "6.jpg").write_bytes(CONTENTS[6][:-300])
    options = {"transforms": [dp.CenterCrop(30)], "device": device}
    data, images = (
        make_photos(decode_mode, "skip", **options).subset([6, 1, 8]),
        make_reference(**options).images,
    )
    epochs = [
        [batch for rank in range(3) for batch in data.shard(rank, 3).batches(1)] for _ in range(2)
    ]
    assert_same_batches(*epochs)
    assert (len(epochs[0]), list(data.skipped)) == (3, [str(path)])
    for x, y in [*epochs[0], data.next_batch(30)]:
        assert set(to_numpy(y).tolist()) <= {1, 8}
        assert_arrays_equal(x, to_numpy(images)[to_numpy(y)])
    with pytest.raises(dp.DataError, match=str(path)):
        data[0]


def test_evaluation_omits_a_skipped_file(make_photos, tmp_path):
    (tmp_path / "6.jpg").write_bytes(CONTENTS[6][:-300])
    data = make_photos(on_error="skip").for_evaluation()
    labels = np.concatenate([y for _, y in data.batches(4)]).tolist()
    assert (labels, len(data.skipped)) == ([0, 1, 2, 3, 4, 5, 7, 8, 9, 10], 1)


@pytest.mark.parametrize("decode_mode", ["per_batch", "once"])
def test_image_smaller_than_the_crop_raises_with_its_path(make_photos, decode_mode):
    with pytest.raises(dp.DataError, match=r"0\.jpg .* RandomCrop gets size \(40, 95\)"):
        list(make_photos(decode_mode, transforms=[dp.RandomCrop(42)]).batches(4))


def test_break_leaves_the_data_set_usable(make_photos):
    data, expected = make_photos(), make_reference()
    for _ in range(3):
        assert_same_batches(*(itertools.islice(d.batches(2), 2) for d in (data, expected)))


def test_sizes_statistics_and_preview_match_those_of_arrays(make_photos):
    data, expected = make_photos("once"), make_reference()
    assert_arrays_equal(data.image_sizes, SIZES)
    np.testing.assert_allclose(data.stats(), expected.stats())
    assert data.preview().tobytes() == expected.preview().tobytes()


def test_stopwatch_splits_the_data_time_and_names_an_option(make_photos):
    data = make_photos()
    list(data.batches(4))
    [lap] = data.stopwatch.laps
    assert min(lap.read_seconds, lap.decode_seconds, lap.transform_seconds) > 0
    lap.data_seconds = lap.seconds
    for phase, advice in (
        ("read", "save(path"),
        ("decode", "decode='once'"),
        ("transform", "'cuda'"),
    ):
        setattr(lap, f"{phase}_seconds", 10 * (lap.read_seconds + lap.decode_seconds + 10))
        assert advice in data.stopwatch.report().verdict
    assert "summed over threads: read" in data.stopwatch.report()


def test_next_chunk_is_copied_before_it_is_requested(make_photos, cupy, monkeypatch):
    copy_count, start_copy = itertools.count(), cuda.CudaDevice.start_copy
    submit_rows, futures = EncodedColumn.submit_rows, []

    def submit_and_wait(*arguments):
        futures.append(submit_rows(*arguments))
        futures[-1].wait()
        return futures[-1]

    monkeypatch.setattr(EncodedColumn, "submit_rows", submit_and_wait)
    monkeypatch.setattr(
        cuda.CudaDevice, "start_copy", lambda *a: (next(copy_count), start_copy(*a))[1]
    )
    data, expected = make_photos(device="cuda"), make_reference()
    assert_same_batches(map(data.next_batch, [2, 2]), map(expected.next_batch, [2, 2]))
    assert (next(copy_count), len(futures)) == (3, 4)
