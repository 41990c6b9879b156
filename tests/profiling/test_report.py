"""The report, the exports and the plot."""

import json
import pickle
import sys

import numpy as np
import pytest
from PIL import Image

import datapipe as dp
from datapipe.core import formatting
from datapipe.pipeline import executor
from datapipe.pipeline.compiled_plan import CompiledPlan
from datapipe.profiling.export import plot_laps
from datapipe.profiling.report import create_report
from datapipe.profiling.timer import EpochTiming
from tests.helpers import import_optional_module, make_indexed_dataset, make_random_array

CONTROL_NAME = '_<b>&"$\\frac$\x1b[2J\n\udc80'


def record_laps(clock, section="backward"):
    """Record two epochs (4 s waiting, 4 s in a section, 8 s of compute) and a partial one."""
    stopwatch = dp.Stopwatch()
    for waits in [1, 3], [1, 3], [8, 8]:
        for _ in stopwatch.watch(clock.create_loader(waits, np.zeros(1000))):
            with stopwatch.section(section):
                clock.advance(2)
            clock.advance(4)
            if waits[0] == 8:
                break
    return stopwatch


def test_report_contains_laps_sections_and_verdict(clock):
    stopwatch = record_laps(clock)
    stopwatch.load_seconds, stopwatch.compile_seconds = 0.25, 0.0123
    report = stopwatch.report()
    assert [" ".join(line.split()) for line in report.splitlines() if line.strip("- ")] == [
        "Setup: loading 250 ms, compiling 12.3 ms",
        "epoch batches samples time samples/s data compute median p99 max",
        "0 2 2,000 16.0 s 125 4.00 s 12.0 s 1.00 s 3.00 s 3.00 s",
        "1 2 2,000 16.0 s 125 4.00 s 12.0 s 1.00 s 3.00 s 3.00 s",
        "2* 1 1,000 14.0 s 71 8.00 s 6.00 s 8.00 s 8.00 s 8.00 s",
        "total 5 5,000 46.0 s 109 16.0 s 30.0 s 8.00 s",
        "Median, p99 and max are per-batch wait times. * marks a partial epoch.",
        "section time fraction",
        "backward 10.0 s 22%",
        "Data waits take 25% of the time, so a zero-cost loader would give a speedup of at most"
        " 1.33x.",
    ]
    assert repr(report) == report
    assert report._repr_html_().count("<table>") == 2
    assert stopwatch._repr_html_() == pickle.loads(pickle.dumps(report))._repr_html_()
    assert repr(stopwatch) == "<Stopwatch: 3 laps, 46,000.0 ms>"


@pytest.mark.parametrize("seconds", [0, 1e-7, 0.0009996, 0.0123, 99.96, 9999.7, 1e6])
@pytest.mark.parametrize("samples", [1, 9_999_999, 10**11])
def test_report_fits_terminal_width(seconds, samples):
    waits, sections = [seconds / 3] * 3, {"long " * 99: seconds}
    lap = EpochTiming(999_999, seconds, seconds / 3, samples, samples, *waits, sections=sections)
    report = create_report([lap] * 999, {}, sections, "the size of the batches" * 3, "", 0)
    assert max(map(len, report.splitlines())) <= 100
    assert len(report.splitlines()) < 70


def test_report_without_laps_shows_elapsed_time(clock):
    with dp.Stopwatch() as stopwatch:
        clock.advance(0.5)
    assert stopwatch.report() == "No epoch has ended; 500.0 ms elapsed."
    assert stopwatch.to_arrow().num_rows == 0
    assert (
        json.loads(stopwatch.to_json())["laps"]
        == json.loads(stopwatch.to_trace())["traceEvents"]
        == []
    )


def measure_verdict(clock, monkeypatch, data, step=1):
    """Return the verdict of an epoch with one 1 s launch. The iterator is not exhausted."""
    submit_rows = CompiledPlan.submit_rows
    monkeypatch.setattr(
        CompiledPlan, "submit_rows", lambda *a, **k: clock.advance(1) or submit_rows(*a, **k)
    )
    iterator = iter(data.batches(len(data) // 2))
    next(iterator), clock.advance(step), next(iterator)
    return data.stopwatch.report().verdict


def test_verdict_names_costliest_transform(clock, monkeypatch):
    data = dp.DataSet(
        make_random_array((4, 8, 8)),
        transforms=[dp.RandomFlip(), dp.RandomAffine(9), clock.create_slow_transform(0.01)],
    )
    assert measure_verdict(clock, monkeypatch, data, step=1.02) == (
        "Data waits take 50% of the time, so a zero-cost loader would give a speedup of at most "
        "2.00x; the likely bottleneck is the transform RandomAffine."
    )


def test_verdict_names_slow_apply(clock, monkeypatch):
    data = dp.DataSet(
        make_random_array((4, 8, 8)),
        transforms=[dp.RandomAffine(9), clock.create_slow_transform(5)],
    )
    assert measure_verdict(clock, monkeypatch, data, step=0).endswith(
        "remove nearly all of it; the likely bottleneck is the Python function in Apply."
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs madvise")
@pytest.mark.parametrize("is_cold", [False, True])
def test_verdict_names_disk_for_uncached_file(clock, monkeypatch, tmp_path, is_cold):
    np.save(tmp_path / "x.npy", make_random_array((4, 8, 8)))
    monkeypatch.setattr(executor, "requires_disk_read", lambda *_: is_cold)
    data = dp.DataSet(np.load(tmp_path / "x.npy", mmap_mode="r"))
    assert ("the disk" in measure_verdict(clock, monkeypatch, data)) == is_cold


def test_verdict_names_no_bottleneck_for_small_wait(clock, monkeypatch):
    assert measure_verdict(clock, monkeypatch, make_indexed_dataset(4), step=99).endswith(
        "at most 1.01x."
    )


def test_exports_match_laps(clock):
    stopwatch = record_laps(clock)
    exported, rows = json.loads(stopwatch.to_json()), stopwatch.to_arrow().to_pylist()
    assert [EpochTiming(**lap) for lap in exported["laps"]] == stopwatch.laps
    assert [
        EpochTiming(**{**row, "sections": dict(row["sections"])}) for row in rows
    ] == stopwatch.laps
    assert exported["verdict"] == stopwatch.report().verdict


def test_trace_has_one_track_per_span_kind(clock):
    events = json.loads(record_laps(clock).to_trace())["traceEvents"]
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["ph"] == "M"}

    def get_spans(track):
        matches = [e for e in events if e["ph"] == "X" and e["tid"] == tracks[track]]
        return [(e["name"], e["ts"] / 1e6, e["dur"] / 1e6) for e in matches]

    assert get_spans("epochs") == [
        ("epoch 0", 0, 16),
        ("epoch 1", 16, 16),
        ("epoch 2 (partial)", 32, 14),
    ]
    assert get_spans("total of data wait")[2] == ("data wait", 32, 8)
    assert get_spans("total of section backward")[1] == ("backward", 16, 4)


def test_plot_stacks_times_of_each_lap(clock, tmp_path):
    import_optional_module("matplotlib")
    figure = record_laps(clock).plot(tmp_path / "laps.png")
    heights = [[bar.get_height() for bar in bars] for bars in figure.axes[0].containers]
    assert heights == [[4, 4, 8], [4, 4, 2], [8, 8, 4]]
    with Image.open(tmp_path / "laps.png") as image:
        assert image.size == (1050, 525)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_nested_sections_do_not_exceed_lap_time():
    import_optional_module("matplotlib")
    lap = EpochTiming(0, 20, 5, sections={str(index): 12 for index in range(30)})
    assert sum(bar.get_height() for bar in plot_laps([lap], None).axes[0].patches) == 20
    assert len(plot_laps([lap] * 5000, None).axes[0].patches) == 10


def test_plot_raises_without_laps_or_matplotlib(monkeypatch):
    import_optional_module("matplotlib")
    with pytest.raises(ValueError, match="no epoch"):
        dp.Stopwatch().plot()
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(RuntimeError, match="pip install matplotlib"):
        dp.Stopwatch().plot()


def test_section_names_are_escaped_in_every_output(clock, tmp_path):
    stopwatch, escaped = record_laps(clock, CONTROL_NAME), '_<b>&"$\\frac$\\x1b[2J\\n\\udc80'
    assert escaped in stopwatch.report()
    assert "_&lt;b&gt;&amp;&quot;" in stopwatch.report()._repr_html_()
    assert "<b>" not in stopwatch.report()._repr_html_()
    assert list(json.loads(stopwatch.to_json().encode())["laps"][0]["sections"]) == [CONTROL_NAME]
    assert CONTROL_NAME in [
        e["name"] for e in json.loads(stopwatch.to_trace().encode())["traceEvents"]
    ]
    assert stopwatch.to_arrow()["sections"][0].as_py()[0][0] == CONTROL_NAME[:-1] + "\\udc80"
    import_optional_module("matplotlib")
    legend = stopwatch.plot(tmp_path / "laps.svg").legends[0]
    assert legend.get_texts()[1].get_text() == formatting.truncate_text(CONTROL_NAME, 28)


def test_tables_escape_headers_and_do_not_parse_numbers():
    assert formatting.format_table(["\x1b"], [["1e5"], ["007"]]).split()[::2] == ["\\x1b", "1e5"]
    assert "<i>" not in formatting.format_table(["<i>"], [["<i>"]], as_html=True)
    assert formatting.format_table(["empty"], []).startswith("empty")


def test_dataset_and_splits_have_text_and_html_representations():
    data = dp.DataSet(make_random_array((2, 3, 3)), ["<cat>", "dog"], transforms=[dp.RandomFlip()])
    assert repr(data) == "<DataSet: 2 x (3, 3) float32, 2 classes, RandomFlip, cpu>"
    assert "&lt;cat&gt;, dog" in data._repr_html_()
    splits = dp.Splits(data, None, data)._repr_html_()
    assert ("test" in splits, "validation" in splits) == (True, False)
