"""Event timing on the emulator, where a launch takes 1 s and completes as late as possible."""

import datapipe as dp
from datapipe.devices.cuda import timer
from tests.helpers import make_indexed_dataset


def test_laps_use_gpu_time_and_synchronize_only_when_read(emulator, clock):
    data, gpu = make_indexed_dataset(40, device="cuda"), emulator.state
    for _ in range(3):
        for _ in data.batches(4):
            clock.advance(100)
            with data.stopwatch.section("step"):
                gpu.clock += 2
        gpu.clock += 50
    assert gpu.waits == 0
    assert len(emulator.launches) == len(data.stopwatch.laps) == 3
    for lap in data.stopwatch.laps:
        assert (lap.seconds, lap.data_seconds, lap.sections) == (21, 1, {"step": 20})
        assert (lap.batches, lap.median_wait, lap.worst_wait) == (10, 0, 1)
    assert data.stopwatch.elapsed_ms == 63_000


def test_events_are_recorded_per_launch(emulator):
    initial_count = len(emulator.events)
    list(make_indexed_dataset(200, device="cuda").batches(1))
    assert len(emulator.events) - initial_count < 10


def test_batch_wait_includes_launch_and_apply(emulator):
    def advance_gpu_clock(batch):
        emulator.state.clock += 2
        return batch

    data = make_indexed_dataset(12, device="cuda", transforms=[dp.Apply(advance_gpu_clock)])
    list(data.batches(4))
    [lap] = data.stopwatch.laps
    assert (lap.batches, lap.data_seconds, lap.median_wait, lap.worst_wait) == (3, 7, 2, 3)


def test_report_during_last_step_preserves_sections(emulator):
    data = make_indexed_dataset(8, device="cuda")
    for _ in data.batches(4):
        with data.stopwatch.section("step"):
            emulator.state.clock += 2
        data.stopwatch.report()
    [lap] = data.stopwatch.laps
    assert (lap.seconds, lap.data_seconds, lap.sections) == (5, 1, {"step": 4})


def test_unresolved_event_count_is_bounded(emulator, monkeypatch):
    monkeypatch.setattr(timer, "_MAX_PENDING_SPANS", 4)
    monkeypatch.setattr("datapipe.profiling.stopwatch._MAX_UNRESOLVED_LAPS", 2)
    data = make_indexed_dataset(20, device="cuda")
    stopwatch = data.stopwatch
    for _ in range(6):
        for _ in data.batches(1):
            with stopwatch.section("step"):
                emulator.state.clock += 1
            assert len(stopwatch._open_timers[-1]._pending_spans) <= 4
        assert len(stopwatch._unresolved) <= 2
    assert [lap.sections for lap in stopwatch.laps] == [{"step": 20}] * 6


def test_lap_times_are_consistent_on_gpu(cupy):
    data = make_indexed_dataset(64, device="cuda")
    for _ in data.batches(8):
        with data.stopwatch.section("step"):
            pass
    [lap] = data.stopwatch.laps
    assert 0 < lap.worst_wait <= lap.data_seconds <= lap.seconds
    assert (lap.batches, list(lap.sections)) == (8, ["step"])
