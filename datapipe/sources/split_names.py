"""Parsing the names of files, directories and arrays into splits and data set names.

Any name is a split, and three splits have standard spellings.
"""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeVar

from datapipe.core.errors import DataError
from datapipe.sources.files import format_name_list

Item = TypeVar("Item")

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval", "publictest"], "validation"),
    **dict.fromkeys(["test", "testing", "t10k", "privatetest"], "test"),
}
_ROLE_WORDS = {
    **dict.fromkeys(["images", "image", "imgs", "img", "x", "data", "features"], "images"),
    **dict.fromkeys(["labels", "label", "lbls", "y", "target", "targets"], "labels"),
}
_GENERIC_WORDS = {*SPLIT_WORDS, *_ROLE_WORDS, "set"}
_FORMAT_SUFFIX = re.compile(
    r"(?:[-_. ]?idx\d(?:[-_.][a-z]+\d*)?|-\d{5}-of-\d{5}(?:-[0-9a-f]{16})?)?"
    r"(?:\.(?:npy|npz|csv|tsv|tab|txt|lst|list|dat|jsonl?|ndjson|parquet|arrow|feather))?"
    r"(?:\.gz)?$"
)
STANDARD_SPLITS = "train", "validation", "test"
_NONSTANDARD_SPLITS = (
    "extra|unlabell?ed|unsupervised|unseen|ood|h[oe]ldout|query|gallery|calibration"
)
_SPLIT_QUALIFIER = re.compile(
    rf"({_NONSTANDARD_SPLITS}|all|aug|augmented|fold|full|mini|part|private|public|small|split"
    r"|subset)*[a-z]?"
)


class ParsedName(NamedTuple):
    split: str | None  # "train", "validation" or "test".
    role: str | None  # "images" or "labels".
    prefix: str  # The other words before the split word, or all of them if there is none.
    qualifier: str  # The other words after the split word.

    @property
    def dataset_name(self) -> str:
        return f"{self.prefix}-{self.qualifier}".strip("-")


@functools.lru_cache(4096)
def parse_name(name: str) -> ParsedName:
    """Split a name into its split word, its role and the data set's name.

    >>> parse_name("X_kannada_MNIST_test_ood-idx3-ubyte.gz")
    ParsedName(split='test', role='images', prefix='kannada-mnist', qualifier='ood')
    """
    name = re.sub(r"(?<=[a-zXY])(?=[A-Z][a-z]{2})|(?<=\b[XYxy])(?=train|test|val)", "-", name)
    text = _FORMAT_SUFFIX.sub("", name.lower(), count=1)
    text = re.sub(
        r"(?<![a-z])(train|test|val)(\d+|set|data|images|labels|list|[xy])(?![a-z])", r"\1-\2", text
    )
    words = re.findall(r"[^\W_]+", text)
    splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    role = max((_ROLE_WORDS[word] for word in words if word in _ROLE_WORDS), default=None)
    split = splits.pop() if len(splits) == 1 else None
    end = next(i for i, word in enumerate(words) if word in SPLIT_WORDS) if split else len(words)
    prefix, qualifier = (
        "-".join(word for word in part if word not in _GENERIC_WORDS)
        for part in (words[:end], words[end:])
    )
    return ParsedName(split, role, prefix, qualifier)


def get_standard_split(name: str) -> str | None:
    """Return the standard split if the whole name is one of its spellings."""
    return SPLIT_WORDS.get(re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower()))


def find_split_word(name: str) -> str | None:
    """Return the standard split that the name is, or that one of its words is."""
    return get_standard_split(name) or parse_name(name).split


def is_evaluation_split(name: str) -> bool:
    return find_split_word(name) in ("validation", "test")


def _get_stem(name: str) -> str:
    """Return the name without its split word, generic words and numbers."""
    return "" if get_standard_split(name) else re.sub(r"[\d-]", "", parse_name(name).dataset_name)


def assign_split_names(names: Collection[str]) -> dict[str, str]:
    """Map the names of sibling splits to standard ones where that is certain, else to themselves.

    >>> assign_split_names(["seg_train", "seg_test", "seg_test_ood"])
    {'seg_train': 'train', 'seg_test': 'test', 'seg_test_ood': 'seg_test_ood'}
    """
    words = {name: word for name in names if (word := find_split_word(name))}
    train_stems = [_get_stem(name) for name, word in words.items() if word == "train"]
    train_stem = min(train_stems, key=len, default=None)
    candidates: dict[str, dict[str, tuple[bool, bool, int]]] = defaultdict(dict)
    for name, word in words.items():
        is_unqualified = train_stem is None and not re.search(r"[^\d-]", parse_name(name).qualifier)
        if is_unqualified or _get_stem(name) in ("", train_stem):
            length = 0 if get_standard_split(name) else len(parse_name(name).dataset_name)
            candidates[word][name] = name != word, not get_standard_split(name), length
    assigned = {name: name for name in names}
    for word, ranks in candidates.items():
        best = [name for name, rank in ranks.items() if rank == min(ranks.values())]
        if len(best) == 1:
            assigned[best[0]] = word
    return assigned


def group_by_split(names: Mapping[Item, ParsedName]) -> dict[tuple[str, str | None], list[Item]]:
    """Group the files or arrays of one directory by `(data set name, split)`.

    Beside `mnist_train`, the name `mnist_test_ood` is the split "test_ood", and `mnist_extra` is
    "extra". The split is None for a name that gives none.
    """
    train_names = [name for name in names.values() if name.split == "train"]
    prefixes = {name.prefix for name in train_names if not name.qualifier}
    dataset_names = prefixes | {n.dataset_name for n in train_names if n.prefix not in prefixes}
    groups: dict[tuple[str, str | None], list[Item]] = defaultdict(list)
    for item, name in names.items():
        dataset_name, split = name.dataset_name, name.split
        if split and name.qualifier and name.prefix in dataset_names:
            dataset_name, split = name.prefix, f"{split}-{name.qualifier}"
        elif not split:
            bases = [b for b in dataset_names if f"{dataset_name}-".startswith(b and f"{b}-")]
            if bases:
                base = max(bases, key=len)
                dataset_name, split = base, dataset_name.removeprefix(base).strip("-") or "all"
        groups[dataset_name, split and split.replace("-", "_")].append(item)
    return groups


def find_split(
    source_name: object, name: str, splits: Collection[str], aliases: Mapping[str, str]
) -> str | None:
    """Return the key in `splits` that a user's `name` means, or None.

    Raises:
        DataError: Several splits are spelled like the standard split `name`.
    """
    if name in splits or name in aliases:
        return aliases.get(name, name)
    standard = get_standard_split(name)
    if standard in splits:
        return standard
    if standard:
        matches = [s for s in splits if find_split_word(s) == standard and not _get_stem(s)]
    else:
        keys = {**dict(zip(splits, splits, strict=True)), **aliases}
        matches = [key for stored, key in keys.items() if _get_words(stored) == _get_words(name)]
    if len(set(matches)) > 1:
        raise DataError(
            f"{source_name} has several splits that could be {name!r}: "
            f"pass split= one of {format_name_list(sorted(matches))} to load"
        )
    return matches[0] if matches else None


def _get_words(name: str) -> list[str]:
    return [SPLIT_WORDS.get(word, word) for word in re.findall(r"[^\W_]+", name.lower())]


def sort_splits(splits: Iterable[str]) -> list[str]:
    """Return the standard splits in their usual order, and then the others."""
    order = {split: index for index, split in enumerate(STANDARD_SPLITS)}
    return sorted(splits, key=lambda split: (order.get(split, len(order)), split))


def is_nonstandard_split_name(name: str) -> bool:
    """Return whether the name is a usual one for a split and has no split word, as "holdout"."""
    return bool(re.fullmatch(_NONSTANDARD_SPLITS, _get_stem(name)))


def find_possible_classes(names: Collection[str]) -> list[str]:
    """Return those of the sibling `names` that could be classes, and not splits.

    >>> find_possible_classes(["car", "freight_train", "seg_train", "seg_test", "test_ood"])
    ['car', 'freight_train']
    """
    words = {name: word for name in names if (word := find_split_word(name))}
    pairs = {(_get_stem(name), word) for name, word in words.items()}
    qualifiers = [qualifier for qualifier, _ in pairs]
    split_names = {
        name
        for name in words
        if _SPLIT_QUALIFIER.fullmatch(qualifier := _get_stem(name))
        or qualifiers.count(qualifier) > 1
    }
    return [name for name in names if not (name in split_names or is_nonstandard_split_name(name))]


def split_words(name: str) -> str:
    """Return the words of a name in lowercase, separated by spaces, without numbers."""
    return " ".join(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
