import numpy as np
import pytest

import datapipe as dp
from tests import reference
from tests.frameworks.libraries import import_keras
from tests.helpers import assert_arrays_equal, make_indexed_dataset, make_random_array


def fit_model(label_log, state=None, **options):
    """Fit a model, append the labels of each batch to `label_log`, and return the data set."""
    keras = import_keras()
    log_labels = dp.Apply(lambda x, y: (label_log.append(y.tolist()), (x, y))[1])
    data = make_indexed_dataset(24, seed=2, transforms=[log_labels])
    if state:
        data.load_state_dict(state)
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(data.batches(4).keras(), verbose=0, **options)
    return data


def get_expected_batches(epoch):
    return sorted(reference.compute_order(24, 2, epoch).reshape(-1, 4).tolist())


def test_keras_epochs_match_dataset_epochs_and_state_resumes():
    label_log = []
    data = fit_model(label_log, epochs=2)
    assert (sorted(label_log[-12:-6]), sorted(label_log[-6:])) == (
        get_expected_batches(0),
        get_expected_batches(1),
    )
    assert [lap.batches for lap in data.stopwatch.laps] == [6, 6]
    assert fit_model(label_log, data.state_dict(), epochs=1).epochs_completed == 3
    assert sorted(label_log[-6:]) == get_expected_batches(2)


def test_short_keras_epochs_continue_one_dataset_epoch():
    label_log = []
    assert fit_model(label_log, epochs=2, steps_per_epoch=3).epochs_completed == 1
    assert sorted(label_log[-6:]) == get_expected_batches(0)


@pytest.mark.parametrize("framework", [None, "jax"])
def test_predict_keeps_stored_order(framework):
    keras, images = import_keras(), make_random_array((10, 3))
    batches = dp.DataSet(images, framework=framework).batches(4, shuffle=False).keras()
    model = keras.Sequential([keras.layers.Identity()])
    assert_arrays_equal(
        np.asarray(model.predict(batches, verbose=0)), reference.convert_pixels(images)
    )
    with pytest.raises(IndexError, match=r"range\(3\), got 3"):
        batches[3]


def test_predict_rejects_shuffled_batches_and_accepts_an_evaluation_set():
    keras, data = import_keras(), dp.DataSet(make_random_array((10, 3)))
    model = keras.Sequential([keras.layers.Identity()])
    with pytest.raises(ValueError, match="shuffled batches"):
        model.predict(data.batches(4).keras(), verbose=0)
    predictions = model.predict(data.for_evaluation().batches(4).keras(), verbose=0)
    assert_arrays_equal(np.asarray(predictions), data.images)


def test_evaluate_reads_every_sample_once():
    keras, data = import_keras(), dp.DataSet(np.zeros((10, 1)), np.arange(10.0))
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mae")
    for batches in data.batches(4), data.for_evaluation().batches(4):
        assert model.evaluate(batches.keras(), verbose=0) == pytest.approx(4.5)


def test_fit_without_keras_shuffle_resumes_in_same_order():
    label_log = []
    state = fit_model(label_log, epochs=1, shuffle=False).state_dict()
    fit_model(label_log, state, epochs=2, initial_epoch=1, shuffle=False)
    assert label_log[-6:] == reference.compute_order(24, 2, 1).reshape(-1, 4).tolist()


def test_model_building_batches_do_not_shorten_epoch():
    assert fit_model([], epochs=1, steps_per_epoch=2).epochs_completed == 0


def test_keras_fits_named_fields_and_rejects_indices_as_weights():
    keras = import_keras()
    features = make_random_array((64, 3), "f4")
    data = dp.DataSet({"x": features, "y": features.sum(axis=1), "weight": np.ones(64, "f4")})
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.2), "mse")
    batches = data.with_options(fields=("x", "y", "weight")).batches(16).keras()
    assert model.fit(batches, epochs=5, verbose=0).history["loss"][-1] < 0.01
    with pytest.raises(ValueError, match="as sample weights"):
        data.with_options(fields=("x", "y", "index")).batches(16).keras()
