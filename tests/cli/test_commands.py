import json

import numpy as np
import pytest
from PIL import Image

import datapipe as dp
from datapipe.cli import main
from tests.helpers import run_python
from tests.sources.files import IMAGES, assert_holds, write, write_images

CONTROL_NAME = "\x1b[2J<b>$x$"


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    images = [IMAGES[0], IMAGES[0], IMAGES[1] * 0, IMAGES[2], IMAGES[2]]
    names = ["train/a/1", "train/a/2", "train/a/3", f"train/{CONTROL_NAME}/1", "test/a/1"]
    write_images(tmp_path / "set", [f"{name}.png" for name in names], images)
    monkeypatch.chdir(tmp_path)

    def run_command(command, status=0):
        assert main(command.split()) == status
        out, err = capsys.readouterr()
        assert "\x1b" not in out + err
        assert (out if status else err) == ""
        return out + err

    return run_command


def test_info_reports_classes_and_anomalies(run_command):
    summary = json.loads(run_command("info set --json"))
    assert summary["splits"]["train"]["classes"] == [
        {"label": 0, "name": CONTROL_NAME, "count": 1},
        {"label": 1, "name": "a", "count": 3},
    ]
    assert summary["splits"]["test"]["mean"] == pytest.approx([IMAGES[2].mean() / 255])
    assert {(f["kind"], f["split"]): f["examples"] for f in summary["suspicious"]} == {
        ("duplicates", "train"): [2],
        ("constant", "train"): [3],
        ("absent_classes", "test"): [CONTROL_NAME],
        ("shared", "test"): [0],
    }
    assert "1 image(s) shared with train" in run_command("info set")


@pytest.mark.parametrize("recipe", ["none", "crop", "resized-crop", "affine"])
def test_profile_records_one_lap_per_epoch(recipe, run_command):
    output = run_command(f"profile set --epochs 3 --batch-size 3 --augment {recipe} --json")
    laps = json.loads(output)["laps"]
    assert [(lap["batches"], lap["samples"]) for lap in laps] == [(2, 4)] * 3


@pytest.mark.parametrize(
    ("command", "verify_output"),
    [
        ("profile set --plot out.png", lambda path: Image.open(path).verify()),
        ("profile set --trace out.png", lambda path: json.loads(path.read_text())["traceEvents"]),
        ("show set --augment crop -o out.png", lambda path: Image.open(path).verify()),
        (
            "pack set out.png --split test",
            lambda path: assert_holds(dp.load(path), IMAGES[2:3], [1]),
        ),
    ],
)
def test_existing_file_is_overwritten_only_with_force(
    command, verify_output, run_command, tmp_path
):
    path = write(tmp_path / "out.png", "user data")
    assert "--force" in run_command(command, status=1)
    assert path.read_text() == "user data"
    run_command(f"{command} --force")
    verify_output(path)


def test_pack_writes_one_file_per_split(run_command):
    assert "must be a directory" in run_command("pack set all.arrow", status=1)
    run_command("pack set packed")
    for packed, original in zip(
        dp.load_splits("packed")[::2], dp.load_splits("set")[::2], strict=True
    ):
        assert np.array_equal(packed.raw_images, original.raw_images)
        assert packed.class_names == original.class_names


def test_cache_command_lists_and_clears_only_cache_entries(run_command, cache):
    run_command("info set")
    unrelated_file = write(cache / "mine.arrow", "user data")
    assert sorted(e["split"] for e in json.loads(run_command("cache list --json"))["entries"]) == [
        "images/test",
        "images/train",
    ]
    assert "removed 2 entries" in run_command("cache clear")
    assert "0 entries" in run_command("cache")
    assert unrelated_file.exists()


def test_errors_are_one_escaped_line(run_command, capsys):
    assert run_command(f"info {CONTROL_NAME}", status=1).count("\n") == 1
    with pytest.raises(SystemExit, match="2"):
        main(["profile", "set", "--epochs", "0"])
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(
    ("flag", "expected_text"), [("--help", "examples:"), ("--version", "datapipe 0.")]
)
def test_help_and_version_do_not_import_numpy_or_llvm(flag, expected_text):
    script = """
    import runpy, sys
    try:
        runpy.run_module("datapipe", run_name="__main__")
    finally:
        assert not {"numpy", "llvmlite"} & set(sys.modules)
    """
    assert expected_text in run_python(script, flag)


def test_info_lists_fields_of_table_without_images(run_command, tmp_path):
    write(tmp_path / "people.csv", "name,age,city,town\nAda,36,,a\nBo,41,Oslo,b\n")
    summary = json.loads(run_command("info people.csv --json"))
    fields = [(f["name"], f["kind"], f["dtype"]) for f in summary["splits"]["train"]["fields"]]
    assert fields == [("name", "text", "str"), ("age", "array", "int64"), ("town", "text", "str")]
    assert "column 'city' in row 1" in run_command("info people.csv")
    assert "omitted 'city'" in run_command("pack people.csv people.arrow --fields name,age")
    assert dp.load(tmp_path / "people.arrow").next_batch(2, shuffle=False)["name"] == ["Ada", "Bo"]


def test_pack_keeps_paths(run_command, tmp_path):
    run_command("pack set packed")
    assert dp.load(tmp_path / "packed", "test").paths == (str(tmp_path / "set/test/a/1.png"),)
    assert "path" in run_command("info packed")
