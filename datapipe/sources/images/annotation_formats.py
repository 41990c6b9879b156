"""Recognizing segmentation and detection data sets, which must not load as something else."""

import functools
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator

from datapipe.core.errors import DataError
from datapipe.sources.images.tree import DirectoryTree, get_stem
from datapipe.sources.path_list import PathList
from datapipe.sources.source import ReadOptions
from datapipe.sources.split_names import parse_name, split_words

# The directory patterns apply to the result of `split_words`.
_MASK_DIRECTORY = re.compile(
    r"(?<!da)masks|labels|(?<!c)annot(?!ated)|ground ?truth|segmentation|trimap|gt ?(fine|coarse)"
)
_SHORT_MASK_DIRECTORY = re.compile(r"mask|label|(gt|seg|lbl)s?")
# Classes have these words too: "gas mask", "Ford GT", "Ann", "manual".
_POSSIBLE_MASK_DIRECTORY = re.compile(r"(mask|label)\b|\b(gt|seg|lbl|ann|manual|target|matte)s?\b")
_IMAGE_DIRECTORY = re.compile(r"\b(jpeg)?(image|img|input)s?\b")
_POSSIBLE_IMAGE_DIRECTORY = re.compile(
    r"\b(data|rgb|(feature|frame|original|photo|scan|slice)s?)\b"
)
_FACE_MASK_CLASS = re.compile(r"(?<![a-z])(no|non|un|with|without).?mask")
_MASK_WORDS = "mask", "label", "seg", "segmentation", "gt", "annotation", "trimap"
_MASK_STEM = re.compile(rf"(?:(.*?)[-_. ])??(?:{'|'.join(_MASK_WORDS)})s?(?![a-z])[-_. ]?(.*)")
_IMAGE_AFFIX = re.compile(r"^(?:image|img)[-_]|[-_.](?:image|img|sat|rgb|input)$")
_MAX_IMAGE_DIRECTORIES = 12  # Among more siblings, a name such as "photo" is that of a class.
_SAMPLED_FILE_COUNT, _SAMPLED_BYTES = 20, 1 << 20
# (suffix of a file with an image's stem, format name, pattern of its content)
_PER_IMAGE_FORMATS = (
    (".txt", "YOLO", re.compile(rb"\A(\xef\xbb\xbf)?\s*\d+(\.0*)?([ \t]+[-+.\deE]+){4,}\s")),
    (".xml", "Pascal VOC", re.compile(rb"<annotation[\s>]")),
    (".json", "LabelMe", re.compile(rb'"shapes"\s*:')),
)


def reject_annotations(root: DirectoryTree, options: ReadOptions) -> list[str]:
    """Raise `DataError` for masks or boxes. With `masks=False`, remove the masks from `root`.

    Returns:
        The mask directories that were removed.
    """
    if options.annotations is None and root.other_files:
        _reject_annotation_files(root, options)
    directories = [child for tree in root.walk() for child in _find_mask_directories(tree)]
    masks = {image for tree in directories for image in tree.list_images()}
    masks.update(*map(_find_mask_files, root.walk()))
    if masks and options.masks is not False:
        description = f"mask files, such as {min(masks)}"
        if directories:
            is_voc = re.match("(?i)segmentation(class|object)", directories[0].path.name)
            owner = "Pascal VOC's" if is_voc else "the"
            description = f"{owner} mask directory {directories[0].path}"
        raise DataError(
            f"{root.path} is a segmentation data set with {description}, and masks are not "
            "supported yet: pass masks=False to load the images without them, or "
            "format='images' if they are not masks"
        )
    if masks:
        root.remove_images(masks)
    return [str(tree.path) for tree in directories]


def _get_lowercase_stem(path: str) -> str:
    return get_stem(path).lower()


def _get_pairing_keys(path: str) -> set[str]:
    """Return the file's stem without "image", or the possible stems of a mask's image."""
    stems = [_get_lowercase_stem(path)]
    if match := _MASK_STEM.fullmatch(stems[0]):
        stems = [match[1], "_".join(filter(None, match.groups()))]
    return {_IMAGE_AFFIX.sub("", stem) for stem in stems if stem}


def _find_mask_directories(tree: DirectoryTree) -> Iterator[DirectoryTree]:
    """Yield the children that contain masks, as opposed to classes with similar names."""
    words = {name: split_words(name) for name in sorted(tree.children)}
    if any(map(_FACE_MASK_CLASS.search, words.values())):
        return
    others = {
        name: text
        for name, text in words.items()
        if not (_MASK_DIRECTORY.search(text) or _POSSIBLE_MASK_DIRECTORY.search(text))
    }
    image_names = [name for name, text in others.items() if _IMAGE_DIRECTORY.search(text)]
    has_image_directory = len(others) <= _MAX_IMAGE_DIRECTORIES and (
        bool(image_names) or any(map(_POSSIBLE_IMAGE_DIRECTORY.search, others.values()))
    )

    @functools.cache
    def get_keys(name: str) -> set[str]:
        return set[str]().union(*map(_get_pairing_keys, tree.children[name].list_images()))

    def is_paired(name: str, partners: Iterable[str]) -> bool:
        keys = set[str]().union(*map(_get_pairing_keys, tree.images), *map(get_keys, partners))
        files = tree.children[name].list_images()
        return 2 * sum(not keys.isdisjoint(_get_pairing_keys(file)) for file in files) >= len(files)

    def contains_masks(name: str, text: str) -> bool:
        is_short = _SHORT_MASK_DIRECTORY.fullmatch(text)
        if _MASK_DIRECTORY.search(text) or (is_short and has_image_directory):
            return has_image_directory or is_paired(name, others)
        images = tree.children[name].images
        if _has_mask_stems(images[:1]) and _has_mask_stems(images[:_SAMPLED_FILE_COUNT]):
            siblings = (n for n in others if not _has_mask_stems(tree.children[n].images[:1]))
            return is_paired(name, siblings)
        if is_short:
            # If classes number their files alike, only an exact correspondence is evidence.
            key_sets = list(map(get_keys, others))
            are_unique = sum(map(len, key_sets)) == len(set[str]().union(*key_sets))
            return is_paired(name, others) if are_unique else get_keys(name) in key_sets
        if name not in others:
            is_derived = any(
                t and text.startswith(t) for t in others.values() if parse_name(t).split
            )
            return (has_image_directory or is_derived) and is_paired(name, others)
        # Whatever its name, a directory with one file for each of "images" is not a class.
        return name not in image_names and any(
            parse_name(other).split == parse_name(name).split
            and not parse_name(other).dataset_name.removeprefix("input").removeprefix("s")
            and get_keys(other) == get_keys(name)
            for other in image_names
        )

    yield from (tree.children[name] for name, text in words.items() if contains_masks(name, text))


def _has_mask_stems(paths: Collection[str]) -> bool:
    return bool(paths) and all(_MASK_STEM.fullmatch(_get_lowercase_stem(path)) for path in paths)


def _find_mask_files(tree: DirectoryTree) -> set[str]:
    """Return the files with a word such as "mask" that belong to an image in their directory."""
    if isinstance(tree.images, PathList):
        listing = "".join(names for _, names, _ in tree.images.blocks).lower()
    else:
        listing = "".join(tree.images).replace(str(tree.path), "").lower()
    # Far faster than matching each name. Searching for one character is faster still.
    if not any(all(map(listing.__contains__, [*word, word])) for word in _MASK_WORDS):
        return set()
    if not (candidates := {path for path in tree.images if _has_mask_stems([path])}):
        return set()
    images = [path for path in tree.images if path not in candidates]
    image_keys = set[str]().union(*map(_get_pairing_keys, images))
    masks = {path for path in candidates if not image_keys.isdisjoint(_get_pairing_keys(path))}
    if _FACE_MASK_CLASS.search(f"{tree.path.name.lower()} {listing}"):
        return masks
    # The images may have a word of their own: "7_ct" and "7_mask", or "frame_7" and "mask_7".
    for pattern, must_be_unique in (r"[-_. ][^-_. ]*$", False), (r"\D+", True):
        ids = {p: re.sub(pattern, " ", _get_lowercase_stem(p)).strip() for p in tree.images}
        image_ids = {ids[path] for path in images}
        shared_ids = image_ids.intersection(ids[path] for path in candidates) - {""}
        is_majority = 2 * sum(ids[path] in shared_ids for path in images) > len(images)
        if is_majority and (len(image_ids) == len(images) or not must_be_unique):
            masks |= {path for path in candidates if ids[path] in shared_ids}
    return masks


def _reject_annotation_files(root: DirectoryTree, options: ReadOptions) -> None:
    stems = set(map(get_stem, root.list_images()))
    files = sorted(root.other_files)
    paired_files = [file for file in files if get_stem(file) in stems]
    for suffix, format_name, pattern in _PER_IMAGE_FORMATS:
        candidates = (f for f in paired_files if f.lower().endswith(suffix) and os.path.getsize(f))
        for file in itertools.islice(candidates, _SAMPLED_FILE_COUNT):
            with open(file, "rb") as content:
                if pattern.search(content.read(_SAMPLED_BYTES) + b"\n"):
                    raise _create_error(root, format_name, file)
    for file in files:
        is_shared_json = file.lower().endswith(".json") and get_stem(file) not in stems
        if is_shared_json and _is_coco_file(file, stems):
            raise _create_error(root, "COCO", file)
    examples = {os.path.dirname(file): file for file in paired_files}
    image_directories = {str(tree.path) for tree in root.walk() if tree.images}
    for directory, file in examples.items() if options.masks is None else ():
        names = map(split_words, os.path.relpath(directory, root.path).split(os.sep))
        if directory not in image_directories and any(
            _MASK_DIRECTORY.search(name) or _SHORT_MASK_DIRECTORY.fullmatch(name) for name in names
        ):
            raise _create_error(root, "per-image mask or label", file)


def _is_coco_file(path: str, image_stems: Collection[str]) -> bool:
    has_annotations = has_images = False
    with open(path, "rb") as file:
        while not (has_annotations and has_images) and (block := file.read(_SAMPLED_BYTES)):
            block += file.readline(_SAMPLED_BYTES)
            has_annotations |= b'"annotations"' in block or b'"categories"' in block
            names = re.findall(rb'"file_name"\s*:\s*"([^"]*)"', block)
            has_images |= any(get_stem(os.fsdecode(name)) in image_stems for name in names)
    return has_annotations and has_images


def _create_error(root: DirectoryTree, format_name: str, example_path: str) -> DataError:
    return DataError(
        f"{root.path} has {format_name} annotations, such as {example_path}, which are not "
        "supported yet: pass annotations=False to load the images without them"
    )
