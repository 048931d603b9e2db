"""Fetching from a stand-in for the hub, on this machine's loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import torch
from support.adapters import save_adapter
from support.families import family_model, token_ids
from support.models import assert_same_layer, write_llama

from glulam.checkpoint import HubUnreachableError, load_mlp, load_model
from glulam.errors import ArgumentError, CheckpointError

constants = pytest.importorskip("huggingface_hub.constants")
NAME, OLD, NEW = "someone/model", "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        hub = self.server
        revision, name = map(unquote, self.path.split("/")[-2:])
        hub.requests.append((self.command, name))
        commit, body = hub.branches.get(revision, revision), b""
        path, headers = hub.root / commit / name, {"X-Repo-Commit": commit}
        if faults := hub.faults.get((self.command, name)):
            status = faults.pop()
        elif path.is_file():
            status, body = 200, path.read_bytes()
            headers["ETag"] = hashlib.sha256(body).hexdigest()
        else:
            status = 404
            headers["X-Error-Code"] = (
                "EntryNotFound" if path.parent.exists() else "RevisionNotFound"
            )
        if self.command == "GET":
            hub.branches |= hub.pushed_meanwhile
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_GET = do_HEAD = answer


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for commit in (OLD, NEW):
        write_llama(tmp_path / commit)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.requests, server.faults, server.pushed_meanwhile = tmp_path, [], {}, {}
        server.branches = {"main": NEW, "v1": OLD, "refs/pr/1": OLD}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for key, value in settings.items():
            monkeypatch.setattr(constants, key, value)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("status", [429, 500, 502, 503, 504])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_passing_fault_is_tried_again(method, name, status, hub):
    hub.faults[method, name] = [status] * 3
    assert_same_layer(load_mlp(NAME), load_mlp(hub.root / NEW))
    assert not hub.faults[method, name]


@pytest.mark.parametrize("asked", [("HEAD", "config.json"), ("GET", "model.safetensors")])
def test_a_lasting_fault_is_tried_four_times(asked, hub):
    hub.faults[asked] = [503] * 100
    with pytest.raises(HubUnreachableError, match="503"):
        load_mlp(NAME)
    assert hub.requests.count(asked) == 4


@pytest.mark.parametrize("revision", ["v1", "refs/pr/1", OLD])
def test_a_revision_is_fetched_and_then_found_in_the_cache(revision, hub):
    for _ in range(2):
        assert_same_layer(load_mlp(NAME, revision=revision), load_mlp(hub.root / OLD))
        assert_same_layer(load_mlp(NAME), load_mlp(hub.root / NEW))
        hub.faults["HEAD", "config.json"] = [503] * 100


def test_all_files_are_of_one_commit(hub):
    hub.branches["main"], hub.pushed_meanwhile = OLD, {"main": NEW}
    assert_same_layer(load_mlp(NAME), load_mlp(hub.root / OLD))
    assert_same_layer(load_mlp(NAME), load_mlp(hub.root / NEW))


def test_a_revision_that_there_is_not(hub):
    with pytest.raises(CheckpointError, match="no revision 'v2'") as caught:
        load_mlp(NAME, revision="v2")
    assert not isinstance(caught.value, HubUnreachableError)
    for model, revision in ((hub.root / OLD, "v1"), (NAME, 1), (NAME, "")):
        with pytest.raises(ArgumentError, match="must name a branch"):
            load_mlp(model, revision=revision)


def test_an_adapter_is_fetched_from_one_commit_and_then_found_in_the_cache(hub):
    theirs, first, later = family_model(), "c" * 40, "d" * 40
    save_adapter(theirs, hub.root / first)
    save_adapter(theirs, hub.root / later, seed=1)
    hub.branches, hub.pushed_meanwhile = {"main": first}, {"main": later}
    expected = load_model(theirs, adapter=hub.root / first)(token_ids())
    for _ in range(2):
        assert torch.equal(load_model(theirs, adapter=NAME)(token_ids()), expected)
        hub.faults["HEAD", "config.json"] = [503] * 100
