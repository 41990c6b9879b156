"""Masks and boxes are rejected by name, and classes with similar names are not."""

import json

import pytest

import datapipe as dp
from tests.sources.files import write_source

COCO = json.dumps({"images": [{"id": 1, "file_name": "a.png"}], "annotations": []})


@pytest.mark.parametrize(
    ("images", "files", "message", "options"),
    [
        ("images/a masks/b", {}, "mask directory", {"masks": False}),
        ("train/a trainannot/a", {}, "mask directory", {"masks": False}),
        ("train/img/a train/gt/a", {}, "mask directory", {"masks": False}),
        ("JPEGImages/a SegmentationClass/a", {}, "Pascal VOC", {"masks": False}),
        ("x/a x/a_mask x/a_mask_1", {}, "mask files", {"masks": False}),
        ("images/a", {"masks/a.npy": "x"}, "per-image mask", {"masks": False}),
        ("images/a", {"labels/a.txt": "cat"}, "per-image mask or label", {"annotations": False}),
        ("images/a", {"annotations/train.json": COCO}, "COCO", {"annotations": False}),
        ("JPEGImages/a", {"Annotations/a.xml": "<annotation>"}, "VOC", {"annotations": False}),
        ("images/a", {"labels/a.txt": "0 0.5 0.5 0.1 0.1"}, "YOLO", {"annotations": False}),
        ("a", {"a.json": '{"shapes": []}'}, "LabelMe", {"annotations": False}),
    ],
)
def test_masks_and_boxes_are_rejected_by_name(images, files, message, options, tmp_path):
    with pytest.raises(dp.DataError, match=message):
        dp.load(write_source(tmp_path, images, files))
    assert len(dp.load(tmp_path, **options)) == 1
    assert len(dp.load(tmp_path, format="images", label_column=False)) >= 1


def write_numbered_images(root, patterns):
    stems = [pattern.format(index) for pattern in patterns.split() for index in range(3)]
    return write_source(root, " ".join(stems), {})


@pytest.mark.parametrize(
    ("image_patterns", "mask_pattern"),
    [
        ("{}_ct", "{}_mask"),
        ("{}_t1 {}_t2", "{}_seg"),
        ("{}", "{}_mask_lung"),
        ("{}", "{}_lung_mask"),
        ("lung_{}", "lung_mask_{}"),
        ("frame_{}", "mask_{}"),
        ("a/{}", "b/{}_mask"),
        ("images/{}", "targets/{}"),
        ("inputs/{}", "outputs/{}"),
        ("img/{}", "lbl/{}"),
        ("img/{}", "ann/{}"),
        ("images/{}", "1st_manual/{}"),
        ("imagesTr/{}", "labelsTr/{}"),
        ("train/{}", "train_mask/{}"),
        ("ct/{}", "mask/{}"),
        ("ct/{}", "lung_masks/{}"),
        ("A/{} B/{}", "label/{}"),
        ("cat/c{} dog/d{}", "gt/c{}"),
    ],
)
def test_masks_are_rejected_or_omitted(image_patterns, mask_pattern, tmp_path):
    write_numbered_images(tmp_path, f"{image_patterns} {mask_pattern}")
    with pytest.raises(dp.DataError, match="masks=False"):
        dp.load(tmp_path)
    data = dp.load(tmp_path, masks=False)
    assert len(data) == 3 * len(image_patterns.split())
    directory = mask_pattern.rpartition("/")[0]
    assert list(data.skipped) == [str(tmp_path / directory)] * bool(directory)


@pytest.mark.parametrize("masks", [None, False])
@pytest.mark.parametrize(
    "patterns",
    [
        *(f"{name}/{{}} other/{{}}" for name in ["manual", "damask", "Ann", "Ford_GT", "target"]),
        "gas_mask/{} helmet/{}",
        "mask/{0} mask/1{0} helmet/{0} gloves/{0}",
        "mask/mask_{} helmet/helmet_{}",
        "mask/{} no_mask/{}",
        "with_mask/{}_mask without_mask/{}",
        "with_mask/mask_{} with_mask/photo_{} without_mask/{}",
        "label_0/{} label_1/{}",
        "Ann/{} X/{}",
        "photos/{} paintings/{}",
        "mask_{} no_mask_{}",
        "ford_gt_{} audi_{} bmw_{}",
    ],
)
def test_classes_named_like_masks_load(patterns, masks, tmp_path):
    data = dp.load(write_numbered_images(tmp_path, patterns), masks=masks)
    assert len(data) == 3 * len(patterns.split())
