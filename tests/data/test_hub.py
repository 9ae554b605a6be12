"""Datasets by Hugging Face id, through the real client and a hub on the loopback interface."""

import json
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.data.episodes import numbered
from tests.data.episodes import write as write_hdf5
from tests.data.lerobot_files import write
from wmrt import Error
from wmrt.data import open_dataset


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.root/NAME/REVISION/...` as the dataset `lab/NAME`."""

    def log_message(self, *arguments):
        pass

    def send(self, body=b"", status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        parts = urlsplit(self.path).path.removeprefix("/api").removeprefix("/datasets/lab/").split("/")
        name, operation, revision, *file_parts = [*map(unquote, parts), "", ""]
        repository = self.server.root / name
        if not repository.is_dir():
            return self.send(status=401, X_Error_Code="RepoNotFound")
        commits = {path.name: sha1(path.name.encode()).hexdigest() for path in repository.iterdir()}
        if operation == "refs":
            refs = [{"name": key, "ref": key, "targetCommit": value} for key, value in commits.items()]
            return self.send({"branches": [], "converts": [], "tags": refs})
        revision = next((key for key, value in commits.items() if revision in (key, value)), None)
        if revision is None:
            return self.send(status=404, X_Error_Code="RevisionNotFound")
        directory = repository / revision
        if operation == "revision":
            return self.send({"id": f"lab/{name}", "sha": commits[revision]})
        if operation == "tree":
            files = [path for path in directory.rglob("*") if path.is_file()]
            return self.send([describe_file(path, directory) for path in files])
        path = directory.joinpath(*file_parts)
        if name == "gated":
            return self.send(status=401, X_Error_Code="GatedRepo")
        if not path.is_file():
            return self.send(status=404, X_Error_Code="EntryNotFound")
        return self.send(
            path.read_bytes(), ETag=describe_file(path, directory)["oid"], X_Repo_Commit=commits[revision]
        )

    do_HEAD = do_GET


def describe_file(path, directory):
    identity = sha1(path.read_bytes()).hexdigest()
    return {
        "type": "file",
        "path": str(path.relative_to(directory)),
        "size": path.stat().st_size,
        "oid": identity,
    }


@pytest.fixture(scope="module")
def hub_url(tmp_path_factory):
    """Each revision of each dataset has one episode, whose length identifies it."""
    root = tmp_path_factory.mktemp("hub")
    lengths = {"tagged/main": 2, "tagged/v2.1": 3, "tagged/v3.0": 4, "tagged/v4.0": 5, "untagged/main": 6}
    lengths |= {"old/main": 2, "old/v2.1": 7, "gated/v3.0": 2, "several/main/a": 8, "several/main/b": 9}
    for name, length in lengths.items():
        write(root / name, 3, [length], embedded=True)
    for revision, length in {"main": 10, "v3.0": 11}.items():
        (root / "hdf5" / revision).mkdir(parents=True)
        write_hdf5(root / "hdf5" / revision / "data.h5", [length], numbered([length]))
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.root = root
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(autouse=True)
def isolated_client(hub_url, tmp_path, monkeypatch):
    constants = {
        "ENDPOINT": hub_url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub_url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_CACHE": str(tmp_path / "home/hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_ETAG_TIMEOUT": 10,
        "HF_HUB_DOWNLOAD_TIMEOUT": 10,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in constants.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("STABLEWM_HOME", str(tmp_path / "swm"))
    monkeypatch.delenv("HF_LEROBOT_HOME", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("source", "row_count"),
    [
        ("lab/tagged", 4),
        ("lab/tagged@main", 2),
        ("hf://datasets/lab/tagged@v2.1", 3),
        ("lab/untagged", 6),
        ("lab/old", 7),
        ("hf://datasets/lab/several/b", 9),
        ("lab/hdf5", 10),
    ],
)
def test_the_revision_is_the_named_one_or_lerobots_tag_also_offline(monkeypatch, source, row_count):
    Path("lab").mkdir()
    dataset = open_dataset(source)
    assert dataset.rows == row_count
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert open_dataset(dataset.sources).rows == row_count


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("lab/gated", "is gated. Accept its terms.*hf auth login"),
        ("lab/private", "not a path here.*private.*hf auth login"),
        ("lab/tagged@v9", "lab/tagged@v9.*no such revision"),
    ],
)
def test_a_refusal_by_the_hub_names_its_cause(source, cause):
    with pytest.raises(Error, match=cause):
        open_dataset(source)


def test_a_local_recording_is_found_in_lerobots_home(monkeypatch):
    write(Path("home/lerobot/lab/tagged"), 3, [12], embedded=True)
    assert open_dataset("lab/tagged").rows == 12
    assert open_dataset("lab/tagged@main").rows == 2
    write(Path("elsewhere/lab/tagged"), 3, [13], embedded=True)
    monkeypatch.setenv("HF_LEROBOT_HOME", "elsewhere")
    assert open_dataset("lab/tagged").rows == 13


def test_a_dataset_that_lerobot_downloaded_is_read_offline(monkeypatch):
    open_dataset("lab/tagged")
    Path("home/lerobot").mkdir()
    Path("home/hub").rename("home/lerobot/hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert open_dataset("lab/tagged").rows == 4


def test_an_old_lerobots_download_is_read_only_if_the_hub_fails():
    for name in ("tagged", "private"):
        directory = write(Path("home/lerobot/lab", name), 3, [12], embedded=True)
        (directory / ".cache/huggingface/download").mkdir(parents=True)
    assert [open_dataset(f"lab/{name}").rows for name in ("tagged", "private")] == [4, 12]
