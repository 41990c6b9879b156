import random

import numpy as np
import pytest
from PIL import Image

import datapipe as dp
from tests.helpers import assert_arrays_equal, make_random_array
from tests.sources.files import IMAGES, write_images

torch, torchvision = pytest.importorskip("torch"), pytest.importorskip("torchvision")


class Samples(torch.utils.data.Dataset):
    def __init__(self, create_sample, length=6):
        self.create_sample, self.length = create_sample, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.create_sample(index)


def test_image_folder_matches_its_directory(tmp_path):
    images = make_random_array((3, 9, 7, 3))
    write_images(tmp_path, ["a/1.png", "b/1.png", "b/2.png"], images)
    subset = torch.utils.data.Subset(torchvision.datasets.ImageFolder(tmp_path), [2, 0])
    data, expected = dp.load(subset, size=4), dp.load(tmp_path, size=4).subset([2, 0])
    assert_arrays_equal(data.raw_images, expected.raw_images)
    assert (data.labels.tolist(), data.class_names) == ([1, 0], ("a", "b"))
    assert data.paths == expected.paths


def test_channels_first_tensors_keep_their_scale():
    pixels = torch.rand(6, 3, 5, 4)
    data = dp.load(torch.utils.data.TensorDataset(pixels, torch.arange(6)), layout="NCHW")
    assert_arrays_equal(np.asarray(data.next_batch(6, shuffle=False)[0]), pixels.numpy())
    assert dp.load(torch.utils.data.TensorDataset(pixels), size=2).raw_images.shape == (6, 2, 2, 3)


def test_dict_samples_keep_dtypes_and_ragged_rows():
    data = dp.load(
        Samples(
            lambda i: {
                "tokens": list(range(i)),
                "id": np.uint8(i),
                "label": "ba"[i % 2],
                "text": str(i),
            }
        )
    )
    batch = data.next_batch(3, shuffle=False)
    assert (batch["tokens"].dtype, batch["tokens_length"].tolist()) == (np.int64, [0, 1, 2])
    assert_arrays_equal(np.asarray(batch["id"]), np.arange(3, dtype="u1"))
    assert (batch["label"].tolist(), batch["text"]) == ([1, 0, 1], ["0", "1", "2"])


def test_images_of_different_sizes_are_ragged(tmp_path):
    images = [make_random_array((4 + n, 5, 3)) for n in range(6)]
    dataset = Samples(lambda i: (Image.fromarray(images[i]), i))
    options = {"transforms": [dp.CenterCrop(4)], "dtype": "uint8"}
    dp.load(dataset, **options).save(path := tmp_path / "a.arrow")
    data = dp.load(path, **options)
    assert data.schema["image"].shape == (None, None, 3)
    for actual, expected in zip(data.raw_images, images, strict=True):
        assert_arrays_equal(actual, expected)
    assert_arrays_equal(np.asarray(data.next_batch(6, shuffle=False)[0][2]), images[2][1:5, :4])
    assert_arrays_equal(dp.load(path, size=3).raw_images, dp.load(dataset, size=3).raw_images)


def test_palette_mask_keeps_its_indices_and_is_not_resized():
    mask = Image.fromarray(IMAGES[1, ..., 0]).convert("P")
    dataset = Samples(lambda i: (IMAGES[i], mask))
    assert_arrays_equal(dp.load(dataset).raw_labels[0], np.asarray(mask))
    with pytest.raises(dp.DataError, match="not its field 'label'"):
        dp.load(dataset, size=3)


@pytest.mark.parametrize(
    "create_sample",
    [
        lambda i: torchvision.transforms.RandomHorizontalFlip(0.01)(torch.zeros(3, 5, 5)),
        lambda i: random.random() * 0 if i == 5 else 0.0,
        lambda i: np.random.rand() > 1,
        lambda i, generator=np.random.default_rng(0): generator.random(),  # noqa: B008
    ],
)
def test_random_dataset_is_rejected_and_generators_are_restored(create_sample):
    def read_states():
        return random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()

    before = read_states()
    with pytest.raises(dp.DataError, match="freeze their augmentation"):
        dp.load(Samples(create_sample))
    assert read_states() == before


def test_dataset_that_seeds_each_sample_is_accepted():
    dataset = Samples(lambda i: random.seed(i) or random.random())
    assert dp.load(dataset).next_batch(6, shuffle=False).tolist() == [dataset[i] for i in range(6)]


@pytest.mark.parametrize(
    ("create_sample", "message"),
    [
        (lambda i: {"a": None if i == 4 else i}, "field 'a' of sample 4 .* None"),
        (lambda i: {"a": np.zeros((2, 1 + i))}, "field 'a' of sample 1 .* first axis"),
        (lambda i: {"ab"[i == 2]: i}, r"sample 2 .* fields \['b'\]"),
        (lambda i: IMAGES[i].astype("f4" if i else "u1"), "sample 1 .* float32"),
    ],
)
def test_invalid_sample_error_names_field_and_index(create_sample, message):
    with pytest.raises(dp.DataError, match=message):
        dp.load(Samples(create_sample))


def test_iterable_dataset_is_rejected():
    with pytest.raises(TypeError, match="IterableDataset"):
        dp.load(torch.utils.data.ChainDataset([]))


def test_integers_beyond_int64_are_exact_or_rejected():
    data = dp.load(Samples(lambda i: {"hash": [2**63 + 1, i]}, length=2))
    assert data[:]["hash"].tolist() == [[2**63 + 1, 0], [2**63 + 1, 1]]
    with pytest.raises(dp.DataError, match=r"field 'hash' of sample 1 .*uint64 and signed"):
        dp.load(Samples(lambda i: {"hash": 2**63 * i + 1}, length=2))
