"""Manual timing, and the laps that data sets record."""

import tracemalloc

import numpy as np
import pytest

import datapipe as dp
from datapipe.pipeline.compiled_plan import CompiledPlan
from datapipe.profiling.timer import MAX_BUFFERED_WAITS
from tests.helpers import make_indexed_dataset


def get_lap_fields(stopwatch, *names):
    return [tuple(getattr(lap, name) for name in names) for lap in stopwatch.laps]


def test_elapsed_time_follows_start_stop_and_reset(clock):
    stopwatch = dp.Stopwatch()
    clock.advance(1)
    assert stopwatch.stop().elapsed_ms == 0
    stopwatch.start()
    clock.advance(2)
    assert stopwatch.start().elapsed_ms == 2000
    stopwatch.stop()
    clock.advance(4)
    stopwatch.stop().start()
    clock.advance(8)
    assert stopwatch.elapsed_ms == 10_000
    stopwatch.reset()
    clock.advance(16)
    assert (stopwatch.elapsed_ms, stopwatch.laps) == (0, [])


def test_context_manager_stops_on_exception(clock):
    stopwatch = dp.Stopwatch()

    def raise_error():
        with stopwatch as entered:
            clock.advance(2)
            raise KeyError(entered is stopwatch)

    with pytest.raises(KeyError, match="True"):
        raise_error()
    clock.advance(1)
    assert stopwatch.elapsed_ms == 2000


def test_elapsed_time_counts_each_lap_once(clock):
    stopwatch = dp.Stopwatch()
    list(stopwatch.watch(clock.create_loader([1, 1])))
    assert stopwatch.elapsed_ms == 2000
    with stopwatch:
        list(stopwatch.watch(clock.create_loader([4])))
    assert stopwatch.elapsed_ms == 6000
    stopwatch.start()
    for _ in stopwatch.watch(clock.create_loader([8])):
        stopwatch.stop()
    assert stopwatch.elapsed_ms == 14_000


def test_batches_laps_exclude_time_between_epochs(clock):
    data = make_indexed_dataset(10, transforms=[clock.create_slow_transform(1)])
    for _ in range(2):
        iterator = iter(data.batches(4))
        clock.advance(50)
        for _ in iterator:
            clock.advance(2)
        clock.advance(100)
    names = "epoch", "seconds", "data_seconds", "batches", "samples", "partial"
    assert get_lap_fields(data.stopwatch, *names) == [(n, 9, 3, 3, 10, False) for n in range(2)]
    assert data.stopwatch.elapsed_ms == 18_000


def test_next_batch_laps_end_with_last_batch(clock):
    data = make_indexed_dataset(12, transforms=[clock.create_slow_transform(1)])
    for _ in range(2):
        for _ in range(3):
            data.next_batch(4)
            clock.advance(2)
        clock.advance(100)
    assert get_lap_fields(data.stopwatch, "epoch", "seconds", "data_seconds") == [
        (0, 7, 3),
        (1, 7, 3),
    ]


def test_batch_spanning_epochs_counts_in_first_epoch(device):
    data = make_indexed_dataset(10, device=device)
    for size in 4, 4, 4, 4, 4, 25:
        data.next_batch(size)
    assert get_lap_fields(data.stopwatch, "batches", "samples") == [
        (3, 10),
        (2, 10),
        (1, 10),
        (0, 10),
    ]


def test_compile_time_is_excluded_from_laps(clock, monkeypatch):
    monkeypatch.setattr(CompiledPlan, "compile_kernels", lambda self: clock.advance(7))
    data = make_indexed_dataset(4)
    list(data.batches(2))
    assert (data.stopwatch.compile_seconds, data.stopwatch.laps[0].seconds) == (7, 0)


@pytest.mark.parametrize("progress", [False, True])
def test_break_records_partial_lap(clock, progress):
    data = make_indexed_dataset(10)
    for _ in data.batches(4, progress=progress):
        clock.advance(2)
        break
    clock.advance(100)
    list(data.batches(4))
    expected = [(0, 2, 4, True), (0, 0, 10, False)]
    assert get_lap_fields(data.stopwatch, "epoch", "seconds", "samples", "partial") == expected


def test_progress_bar_counts_batches_on_stderr(capsys):
    batches = make_indexed_dataset(10).batches(4, shuffle=False, progress=True)
    for _ in range(2):
        assert np.concatenate([y for _, y in batches]).tolist() == list(range(10))
    out, err = capsys.readouterr()
    assert not out
    assert all(part in err for part in ("epoch 0", "epoch 1", "3/3"))


def test_sections_are_added_to_running_lap(clock):
    data = make_indexed_dataset(10)
    section = data.stopwatch.section
    for _ in data.batches(4):
        with section("step"):
            clock.advance(1)
            with section("backward"):
                clock.advance(2)
    with section("validation"):
        clock.advance(50)
    assert get_lap_fields(data.stopwatch, "seconds", "sections") == [
        (9, {"step": 9, "backward": 6})
    ]
    assert "validation 50.0 s between epochs" in " ".join(data.stopwatch.report().split())


def test_unexhausted_iterator_excludes_later_sections(clock, device):
    data = make_indexed_dataset(8, device=device)
    iterator = iter(data.batches(4))
    next(iterator), next(iterator)
    with data.stopwatch.section("validation"):
        clock.advance(50)
    for _ in range(2):
        assert get_lap_fields(data.stopwatch, "partial", "sections") == [(False, {})]
        assert "validation 50.0 s between epochs" in " ".join(data.stopwatch.report().split())
        iterator.close()


def test_section_that_outlasts_epoch_is_reported_between_epochs(clock, device):
    data = make_indexed_dataset(8, device=device)
    data.next_batch(4)
    with data.stopwatch.section("step"):
        data.next_batch(4)
        clock.advance(5)
    assert data.stopwatch.laps[0].sections == {}
    assert "step 5.00 s between epochs" in " ".join(data.stopwatch.report().split())


def test_load_state_dict_discards_running_lap(clock):
    data = make_indexed_dataset(8)
    data.next_batch(4)
    data.load_state_dict(data.state_dict())
    with data.stopwatch.section("setup"):
        clock.advance(1)
    assert "between epochs" in data.stopwatch.report()


@pytest.mark.parametrize(
    "count",
    [1, 2, 100, 250, MAX_BUFFERED_WAITS, MAX_BUFFERED_WAITS + 1, 3 * MAX_BUFFERED_WAITS + 7],
)
def test_percentiles_are_exact_until_histogram_is_used(clock, count):
    waits, stopwatch = np.random.default_rng(count).lognormal(-7, 2, count), dp.Stopwatch()
    list(stopwatch.watch(clock.create_loader(waits.tolist())))
    [lap] = stopwatch.laps
    expected = np.percentile(waits, [50, 99], method="inverted_cdf")
    tolerance = 0.011 if count > MAX_BUFFERED_WAITS else 1e-6
    assert [lap.median_wait, lap.p99_wait] == pytest.approx(expected, rel=tolerance)
    assert (lap.batches, lap.worst_wait, lap.data_seconds) == pytest.approx(
        (count, waits.max(), waits.sum())
    )


@pytest.mark.parametrize("is_watched", [False, True])
def test_memory_is_independent_of_batch_count(is_watched):
    count = 10 * MAX_BUFFERED_WAITS
    data = dp.DataSet(np.zeros((count, 1), np.uint8))
    stopwatch = dp.Stopwatch() if is_watched else data.stopwatch
    iterator = iter(stopwatch.watch(range(count)) if is_watched else data.batches(1))
    next(iterator)
    tracemalloc.start()
    try:
        for _ in iterator:
            with stopwatch.section("step"):
                pass
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert stopwatch.laps[0].batches == count
    assert peak < 16 * count  # A list of floats would take 32 bytes for each.


def test_only_latest_laps_are_retained(clock, monkeypatch):
    monkeypatch.setattr("datapipe.profiling.stopwatch._MAX_LAPS", 3)
    stopwatch = dp.Stopwatch()
    for _ in range(5):
        list(stopwatch.watch(clock.create_loader([1])))
    stopwatch.laps.clear()
    assert ([lap.epoch for lap in stopwatch.laps], stopwatch.elapsed_ms) == ([2, 3, 4], 5000)


def test_apply_is_timed_in_batch_spanning_epochs(clock):
    data = make_indexed_dataset(4, transforms=[clock.create_slow_transform(5)])
    for _ in range(4):
        data.next_batch(3)
    assert sum(lap.apply_seconds for lap in data.stopwatch.laps) == 4 * 5
