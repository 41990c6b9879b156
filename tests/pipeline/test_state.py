import copy
import json
import random

import numpy as np
import pytest

import datapipe as dp
from tests import reference
from tests.helpers import (
    ROOT,
    assert_arrays_equal,
    collect_epoch_labels,
    make_indexed_dataset,
    make_random_array,
    run_python,
    to_numpy,
)
from tests.pipeline.helpers import (
    AUGMENTATION_RECIPE,
    MIXING_RECIPE,
    assert_same_batches,
    copy_state,
    make_image_dataset,
)

VERSION_1_FIXTURE = json.loads((ROOT / "tests" / "fixtures" / "state-v1.json").read_text())
RECIPES = {
    "plain": {},
    "augmented": {"transforms": AUGMENTATION_RECIPE},
    "mixed": {"transforms": MIXING_RECIPE},
    "weighted": {"transforms": AUGMENTATION_RECIPE, "weights": np.arange(23) % 4},
}
parametrize_recipes = pytest.mark.parametrize("options", RECIPES.values(), ids=RECIPES)


@parametrize_recipes
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("batch_size", [5, 23, 50])
def test_next_batch_resumes_at_every_step(options, shuffle, batch_size):
    data, copies, batches = make_image_dataset(seed=1, **options), [], []
    for _ in range(12):
        copies.append(copy_state(make_image_dataset(**options), data))
        batches.append(data.next_batch(batch_size, shuffle=shuffle))
    for step, resumed in enumerate(copies):
        remaining_batches = [
            resumed.next_batch(batch_size, shuffle=shuffle) for _ in batches[step:]
        ]
        assert_same_batches(remaining_batches, batches[step:])
        assert resumed.state_dict() == data.state_dict()


@parametrize_recipes
@pytest.mark.parametrize("batch_options", [{}, {"drop_last": True}, {"shuffle": False}], ids=str)
def test_batches_resumes_at_every_step(options, batch_options):
    def iterate_three_epochs(data):
        while data.epochs_completed < 3:
            yield from data.batches(5, **batch_options)

    data = make_image_dataset(seed=1, **options)
    steps = [
        (batch, copy_state(make_image_dataset(**options), data))
        for batch in iterate_three_epochs(data)
    ]
    assert len(steps) == 3 * len(data.batches(5, **batch_options))
    for step, (_, resumed) in enumerate(steps, 1):
        assert_same_batches(iterate_three_epochs(resumed), [batch for batch, _ in steps[step:]])
        assert resumed.state_dict() == data.state_dict()


@pytest.mark.parametrize("recipe", ["plain", "augmented", "weighted"])
def test_state_resumes_with_another_batch_size_and_device(recipe, device):
    options = RECIPES[recipe]
    [full_batch], data = (
        make_image_dataset(seed=1, **options).batches(23),
        make_image_dataset(seed=1, **options),
    )
    next(iter(data.batches(5)))
    remaining_batches = list(
        copy_state(make_image_dataset(device=device, **options), data).batches(7)
    )
    for column, expected in zip(zip(*remaining_batches, strict=True), full_batch, strict=True):
        assert_arrays_equal(np.concatenate([to_numpy(array) for array in column]), expected[5:])
    data.next_batch(5)
    resumed = copy_state(make_image_dataset(device=device, **options), data)
    assert_same_batches([resumed.next_batch(40)], [data.next_batch(40)])


def test_state_resumes_in_new_process():
    data = make_image_dataset(transforms=AUGMENTATION_RECIPE)
    data.next_batch(30)
    script = """
        import json, sys
        from tests.pipeline.helpers import AUGMENTATION_RECIPE, make_image_dataset
        data = make_image_dataset(transforms=AUGMENTATION_RECIPE)
        data.load_state_dict(json.loads(sys.argv[1]))
        print(data.next_batch(20)[0].tolist())
    """
    output = run_python(script, json.dumps(data.state_dict()))
    assert json.loads(output) == data.next_batch(20)[0].tolist()


def test_state_resumes_at_a_large_epoch_index_without_replay():
    data = make_indexed_dataset(23, seed=1)
    state = data.state_dict() | {"epochs_begun": {"unshuffled": 0, "shuffled": 10**15 + 1}}
    state["next_batch"] = {"epoch": 10**15, "shuffled": True, "position": 9}
    data.load_state_dict(state)
    assert_arrays_equal(data.next_batch(14)[1], reference.compute_order(23, 1, 10**15)[9:])
    assert len(json.dumps(data.state_dict())) < 400


def test_state_saved_after_break_and_validation_resumes_mid_epoch():
    data = make_indexed_dataset(10, seed=0)
    next(iter(data.batches(3)))
    collect_epoch_labels(data, shuffle=False)
    next(iter(data.batches(3, shuffle=False)))
    resumed = copy_state(make_indexed_dataset(10), data)
    assert_arrays_equal(collect_epoch_labels(resumed, shuffle=False), np.arange(10))
    assert_arrays_equal(collect_epoch_labels(resumed), reference.compute_order(10, 0, 0)[3:])
    collect_epoch_labels(data)
    assert data.state_dict()["batches"] == []


def test_unused_iterator_uses_a_state_loaded_later():
    data, resumed = make_indexed_dataset(10, seed=0), make_indexed_dataset(10)
    next(iter(data.batches(3)))
    unused_iterator = iter(resumed.batches(7))
    copy_state(resumed, data)
    assert_arrays_equal(next(unused_iterator)[1], reference.compute_order(10, 0, 0)[3:])


def test_set_epoch_only_skips_forward():
    data = make_indexed_dataset(10, seed=0)
    for requested_epoch, expected_epoch in (0, 0), (4, 4), (2, 5):
        data.batches(3).sampler.set_epoch(requested_epoch)
        assert_arrays_equal(
            collect_epoch_labels(data), reference.compute_order(10, 0, expected_epoch)
        )
        assert data.epochs_completed == expected_epoch + 1


def make_fixture_dataset(case):
    images, weights = np.arange(400).reshape(100, 4).astype(np.uint8), np.arange(100) % 5
    data = dp.DataSet(images, np.arange(100), seed=0, weights=weights if case["weighted"] else None)
    return data.shard(*case["shard"])


@pytest.mark.parametrize(
    "case", VERSION_1_FIXTURE["streams"].values(), ids=VERSION_1_FIXTURE["streams"]
)
def test_version_1_states_return_the_recorded_indices(case, device):
    data = make_fixture_dataset(case).with_options(device=device)
    data.load_state_dict(case["state"])
    assert data.state_dict() == case["state"]
    assert to_numpy(data.next_batch(len(case["next_batch"]))[1]).tolist() == case["next_batch"]
    assert collect_epoch_labels(data, 8).tolist() == case["batches"]


def test_version_1_splits_match_the_recorded_indices():
    data = dp.DataSet(np.arange(40), np.arange(40) // 10)
    for name, expected in VERSION_1_FIXTURE["splits"].items():
        part, _ = data.split(0.3, seed=7, stratify=name == "stratified")
        assert part.raw_images.ravel().tolist() == expected


@pytest.mark.parametrize(
    ("make_dataset", "message"),
    [
        (lambda: make_indexed_dataset(24), "samples: 23, expected 24"),
        (lambda: make_indexed_dataset(23, 2), "sample_size: 1, expected 2"),
        (lambda: dp.DataSet(make_random_array((23, 1), seed=1), np.arange(23)), "images"),
        (lambda: dp.DataSet(make_random_array((23, 1)), np.arange(23)[::-1]), "labels"),
        (lambda: dp.DataSet(make_random_array((23, 1))), "labels"),
        (lambda: make_indexed_dataset(23).subset(np.arange(23)[::-1]), "images"),
        (lambda: make_indexed_dataset(23, weights=np.arange(23)), "weights"),
    ],
)
def test_state_of_a_different_dataset_raises(make_dataset, message):
    with pytest.raises(dp.DataError, match=f"different data set \\({message}"):
        copy_state(make_dataset(), make_indexed_dataset(23))


def test_fingerprint_accepts_large_and_non_finite_values():
    values = np.array([1e300, np.nan, -np.inf])
    assert copy_state(dp.DataSet(values), dp.DataSet(values, seed=4)).seed == 4


def make_mid_epoch_state():
    data = make_indexed_dataset(23, seed=1)
    data.next_batch(30)
    next(iter(data.batches(4)))
    return data.state_dict()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"version": 3}, "version 3"),
        ({"version": 2}, "lacks 'batch_sampler'"),
        ({"version": True}, "corrupt"),
        ({"seed": "-1"}, "seed"),
        ({"seed": str(2**64)}, "seed"),
        ({"epochs_completed": -1}, "epochs_completed"),
        ({"next_batch": {"epoch": 0, "shuffled": True, "position": 24}}, "out of range"),
        ({"next_batch": {"epoch": 3, "shuffled": True, "position": 0}}, "out of range"),
        ({"next_batch": {"epoch": 0, "shuffled": 1, "position": 0}}, "shuffled"),
        ({"batches": [{"epoch": 0, "shuffled": True, "position": 0}] * 2}, "two loops"),
        ({"data": {}}, "lacks 'samples'"),
    ],
)
def test_corrupt_state_raises(overrides, message):
    with pytest.raises(dp.DataError, match=message):
        make_indexed_dataset(23).load_state_dict(make_mid_epoch_state() | overrides)


def walk_entries(value):
    """Yield (container, key) for every entry of nested dicts and lists."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from walk_entries(value[key])


def test_mutated_state_is_rejected_without_side_effects_or_resumes_correctly():
    rng, valid_state, rejection_count = random.Random(0), make_mid_epoch_state(), 0
    replacements = [
        None,
        True,
        False,
        -1,
        0,
        1,
        22,
        23,
        2**62 - 1,
        2**64,
        1.5,
        float("nan"),
        "",
        "7",
        "²",
    ]
    replacements += [[], {}, [[]], [None], b"1", np.arange(2), "9" * 5000]
    for _ in range(1000):
        root, data = [copy.deepcopy(valid_state)], make_indexed_dataset(23, seed=9)
        parent, key = rng.choice(list(walk_entries(root)))
        if parent is not root and rng.random() < 0.1:
            del parent[key]
        else:
            parent[key] = rng.choice(replacements)
        original_state = data.state_dict()
        try:
            data.load_state_dict(root[0])
        except dp.DataError:
            rejection_count += 1
            assert data.state_dict() == original_state
            continue
        assert set(data.next_batch(50)[1]) == set(range(23))
        list(data.batches(5))
        assert sorted(collect_epoch_labels(data)) == list(range(23))
    assert 500 < rejection_count < 1000


def test_state_resumes_on_changed_samples_after_replacing_its_fingerprint():
    """Check the upgrade step for a source that an earlier release read differently."""
    images = make_random_array((9, 4), "u2")
    earlier = dp.DataSet((images >> 8).astype("u1"), np.arange(9), seed=1)
    earlier.next_batch(4)
    state, data = earlier.state_dict(), dp.DataSet(images, np.arange(9))
    data.load_state_dict({**state, "data": data.state_dict()["data"]})
    assert_arrays_equal(data.next_batch(4)[1], earlier.next_batch(4)[1])
