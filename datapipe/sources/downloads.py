"""Downloading the standard data sets with pooch."""

import hashlib
import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from datapipe.core.errors import DataError
from datapipe.sources.formats.idx import read_idx


class DownloadSpec(NamedTuple):
    mirrors: Sequence[str]
    files: Mapping[str, str | None]  # The published MD5 of each file.


IDX_FILES = [
    f"{split}-{kind}-ubyte.gz"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]


def _create_idx_spec(mirrors: Sequence[str], digests: str) -> DownloadSpec:
    return DownloadSpec(mirrors, dict(zip(IDX_FILES, digests.split(), strict=True)))


_CIFAR_MIRRORS = ["https://www.cs.toronto.edu/~kriz/"]
DOWNLOAD_SPECS = {
    "mnist": _create_idx_spec(
        [
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ],
        "f68b3c2dcbeaaa9fbdd348bbdeb94873 d53e105ee54ea40749a09fcbcd1e9432 "
        "9fb629c4189551a2d022fa330f9573f3 ec29112dd5afa0611ce80d1b7f02629c",
    ),
    "fashion-mnist": _create_idx_spec(
        [
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ],
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d 25c81989df183df01b3e8a0aad5dffbe "
        "bef4ecab320f06d8554ea6380940ec79 bb300cfdad3c16e7a12a480ee83cd310",
    ),
    "kmnist": _create_idx_spec(
        ["http://codh.rois.ac.jp/kmnist/dataset/kmnist/"],
        "bdb82020997e1d708af4cf47b453dcf7 e144d726b3acfaa3e44228e80efcd344 "
        "5c965bf0a639b31b8f53240b1b52f4d7 7320c461ea6c1c855c0b718fb2a4b134",
    ),
    "cifar-10": DownloadSpec(
        _CIFAR_MIRRORS, {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"}
    ),
    "cifar-100": DownloadSpec(
        _CIFAR_MIRRORS, {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"}
    ),
}


def download(
    name: str, path: str | os.PathLike[str], *, mirrors: Sequence[str] | str | None = None
) -> Path:
    """Download a standard data set, and check its published MD5. No existing file is replaced.

    Args:
        name: "mnist", "fashion-mnist", "kmnist", "cifar-10" or "cifar-100".
        path: The output directory, which is created if necessary.
        mirrors: Base URLs to try in order, in place of the default ones.

    Returns:
        The output directory.

    Raises:
        ValueError: `name` is unknown.
        DataError: Every mirror failed, or an existing file differs from the published one.
    """
    names = {key.replace("-", ""): key for key in DOWNLOAD_SPECS}
    key = names.get(str(name).lower().replace("-", "").replace("_", ""))
    if key is None:
        raise ValueError(f"name must be one of {', '.join(DOWNLOAD_SPECS)}, got {name!r}")
    urls = [mirrors] if isinstance(mirrors, str) else mirrors or DOWNLOAD_SPECS[key].mirrors
    return fetch_files(key, DownloadSpec(urls, DOWNLOAD_SPECS[key].files), Path(path).expanduser())


def fetch_files(dataset_name: str, spec: DownloadSpec, directory: Path) -> Path:
    from filelock import FileLock

    directory.mkdir(parents=True, exist_ok=True)
    # Files are moved into `directory` last, so that a failure leaves no partial data set.
    with (
        FileLock(directory / ".datapipe.lock"),
        tempfile.TemporaryDirectory(prefix=".download-", dir=directory) as staging_directory,
    ):
        for abandoned in directory.glob(".download-*"):  # The lock shows that none is in use.
            if abandoned.name != Path(staging_directory).name:
                shutil.rmtree(abandoned, ignore_errors=True)
        for name, digest in spec.files.items():
            if (file := directory / name).exists():
                _check_existing_file(dataset_name, file, digest)
            else:
                file = _fetch_file(
                    dataset_name, spec.mirrors, name, digest, Path(staging_directory)
                )
            if name.endswith(".tar.gz"):
                _extract_archive(file, Path(staging_directory), directory)
        for file in Path(staging_directory).iterdir():
            file.replace(directory / file.name)
    return directory


def _check_existing_file(dataset_name: str, file: Path, digest: str | None) -> None:
    with file.open("rb") as content:
        actual = hashlib.file_digest(content, lambda: hashlib.md5(usedforsecurity=False))
    if digest and actual.hexdigest() != digest:
        raise DataError(
            f"{file} is not the published file of {dataset_name}: expected the MD5 {digest}, got "
            f"{actual.hexdigest()}. Download into another directory"
        )


def _fetch_file(
    dataset_name: str, mirrors: Sequence[str], name: str, digest: str | None, directory: Path
) -> Path:
    import pooch

    failures = []
    for mirror in mirrors:
        url = f"{mirror.rstrip('/')}/{name}"
        print(f"datapipe: fetching {dataset_name} from {url}", file=sys.stderr)
        downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=30)
        logger = pooch.get_logger()
        was_disabled, logger.disabled = logger.disabled, True  # It would repeat the message.
        try:
            known_hash = digest and f"md5:{digest}"
            file = Path(pooch.retrieve(url, known_hash, name, directory, downloader=downloader))
            if digest is None:
                read_idx(file)
            return file
        except (OSError, ValueError) as error:
            (directory / name).unlink(missing_ok=True)
            is_mismatch = "hash of downloaded" in str(error)
            failures.append(
                f"\n  {url}: {'it is not the published file' if is_mismatch else error}"
            )
        finally:
            logger.disabled = was_disabled
    raise DataError(f"cannot download {name} of {dataset_name}:{''.join(failures)}")


def _extract_archive(archive: Path, staging_directory: Path, directory: Path) -> None:
    """Extract only plain files, by their base names, so that none is written elsewhere."""
    with tarfile.open(archive) as members:
        for member in members:
            name = Path(member.name).name
            content = members.extractfile(member) if member.isfile() else None
            if content and not (directory / name).exists():
                (staging_directory / name).write_bytes(content.read())
