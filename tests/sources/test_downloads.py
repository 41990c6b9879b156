import gc
import gzip
import hashlib
import http.server
import io
import os
import tarfile
import threading
import warnings

import numpy as np
import pytest

import datapipe as dp
from datapipe.cli import main
from datapipe.sources import downloads
from tests.helpers import encode_idx, make_random_array
from tests.sources.files import IMAGES, LABELS, assert_holds, write


def create_archive():
    content, records = io.BytesIO(), b"\3" + make_random_array((3072,)).tobytes()
    with tarfile.open(fileobj=content, mode="w:gz") as tar:
        member = tarfile.TarInfo("../cifar/test_batch.bin")
        member.size = len(records)
        tar.addfile(member, io.BytesIO(records))
    return content.getvalue()


pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
ARRAYS = [IMAGES[..., 0], LABELS.astype(np.uint8)] * 2
IDX_CONTENTS = {
    name: gzip.compress(encode_idx(a)) for name, a in zip(downloads.IDX_FILES, ARRAYS, strict=True)
}
FILES = {**IDX_CONTENTS, "cifar.tar.gz": create_archive()}


class MirrorHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        _, behavior, name = self.path.split("/")
        if behavior == "missing" or (behavior == "partial" and "t10k" in name):
            return self.send_error(404)
        body = b"<html>Sign in</html>" if behavior == "html" else FILES[name]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:20] if behavior == "truncated" else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), MirrorHandler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}"
        http_server.shutdown()


@pytest.fixture(autouse=True)
def download_specs(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    mirrors = [f"{server}/{behavior}/" for behavior in ("missing", "html", "truncated", "valid")]
    for name, files in ("mnist", IDX_CONTENTS), ("cifar-10", ["cifar.tar.gz"]):
        digests = {file: hashlib.md5(FILES[file]).hexdigest() for file in files}
        monkeypatch.setitem(
            downloads.DOWNLOAD_SPECS, name, downloads.DownloadSpec(mirrors, digests)
        )
    yield
    with warnings.catch_warnings(action="ignore"):  # pooch leaves a failed response open.
        gc.collect()


def test_download_skips_failing_mirrors_and_existing_files(tmp_path, capsys):
    assert_holds(dp.load(dp.download("MNIST", tmp_path / "new")))
    assert "fetching mnist from" in capsys.readouterr().err
    assert main(["download", "mnist", str(tmp_path / "new")]) == 0
    assert capsys.readouterr().err == ""


def test_archive_is_extracted_within_output_directory(tmp_path):
    assert dp.load(dp.download("cifar10", tmp_path / "output")).labels.tolist() == [3]
    assert os.listdir(tmp_path) == ["output"]


@pytest.mark.parametrize(
    ("behavior", "cause"),
    [("partial", "404"), ("html", "not the published file"), ("truncated", "Incomplete")],
)
def test_failed_download_reports_cause_and_leaves_no_files(behavior, cause, server, tmp_path):
    with pytest.raises(dp.DataError, match=f"{behavior}/.*{cause}"):
        dp.download("mnist", tmp_path, mirrors=f"{server}/{behavior}")
    assert [name for name in os.listdir(tmp_path) if not name.endswith(".lock")] == []


def test_existing_file_is_not_replaced(tmp_path):
    path = write(tmp_path / downloads.IDX_FILES[1], "existing")
    with pytest.raises(dp.DataError, match="expected the MD5"):
        dp.download("mnist", tmp_path)
    assert path.read_text() == "existing"


def test_read_data_sets_downloads_only_without_idx_files(server, tmp_path, capsys):
    assert_holds(dp.read_data_sets(tmp_path / "a", validation_size=0).train)
    assert_holds(
        dp.read_data_sets(tmp_path / "b", validation_size=0, source_url=f"{server}/valid/").test
    )
    with pytest.raises(dp.DataError, match="HTML"):
        dp.read_data_sets(tmp_path / "c", source_url=f"{server}/html/")
    capsys.readouterr()
    (tmp_path / "a" / downloads.IDX_FILES[0]).unlink()
    with pytest.raises(dp.DataError, match="no train images"):
        dp.read_data_sets(tmp_path / "a")
    assert capsys.readouterr().err == ""
