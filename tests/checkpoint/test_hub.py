"""Downloads, through the real client, from a hub that the tests serve on the loopback address."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, file_download

from paceline.checkpoint.source import Checkpoint
from paceline.errors import CheckpointError
from paceline.models.config import DecoderConfig
from paceline.models.decoder_weights import decoder_weights
from support.gguf_files import gguf_copy
from support.quantized import declare, modelopt, quantized_copy
from support.tiny import edit_json, make_target

HUB_ID = "owner/model"
COMMIT = "c" * 40


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        if "/resolve/" in path and not (hub.folder / path.rpartition("/")[2]).exists():
            status, headers, body = 404, {"X-Error-Code": "EntryNotFound"}, b""
        else:
            status, headers, body = hub.refusal or (200, {}, self.content(path))
        self.send_response(status)
        headers = {"X-Repo-Commit": COMMIT, "ETag": digest(body), **headers}
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def content(self, path):
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        if "/resolve/" in path:
            return files[path.rpartition("/")[2]]
        if "/tree/" in path:
            answer = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
        else:
            answer = {"id": HUB_ID, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
        return json.dumps(answer).encode()

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(target_copy, tmp_path, monkeypatch):
    """Serves `hub.folder` as HUB_ID, to an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.folder, server.requests, server.refusal = target_copy, [], None
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def filenames(folder):
    return {file.name for file in folder.iterdir()}


@pytest.mark.parametrize("shards", [False, True])
def test_only_the_files_that_are_needed_are_downloaded(hub, tmp_path, shards):
    hub.folder = make_target(tmp_path / "remote", shards=shards)
    needed = filenames(hub.folder)
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py", "README.md"):
        (hub.folder / name).write_text("unused")
    assert filenames(Checkpoint.open(HUB_ID).folder) == needed


@pytest.mark.parametrize("revision", [None, "v1", COMMIT])
@pytest.mark.parametrize("model", ["tiny_target", "tiny_draft"])
def test_a_complete_copy_opens_without_a_request(hub, request, model, revision):
    hub.folder = request.getfixturevalue(model)
    assert not Checkpoint.is_local(HUB_ID, revision)
    first = Checkpoint.open(HUB_ID, revision)
    hub.requests.clear()
    assert Checkpoint.is_local(HUB_ID, revision)
    assert not Checkpoint.is_local(HUB_ID, "another")
    assert Checkpoint.open(HUB_ID, revision).fingerprint == first.fingerprint
    assert hub.requests == []


def test_a_model_that_has_no_generation_config_is_complete_without_it(hub):
    (hub.folder / "generation_config.json").unlink()
    Checkpoint.open(HUB_ID)
    hub.requests.clear()
    Checkpoint.open(HUB_ID)
    assert hub.requests == []


@pytest.mark.parametrize("lost", ["model.safetensors", "tokenizer.json", "generation_config.json"])
def test_a_half_downloaded_copy_is_completed(hub, lost):
    file = Checkpoint.open(HUB_ID).folder / lost
    file.resolve().unlink()
    file.unlink()
    assert not Checkpoint.is_local(HUB_ID)
    assert filenames(Checkpoint.open(HUB_ID).folder) == filenames(hub.folder)


@pytest.mark.parametrize("damaged", ["model.safetensors", "config.json"])
def test_deleting_the_file_that_the_error_names_mends_the_cache(hub, damaged):
    file = Checkpoint.open(HUB_ID).folder / damaged
    os.truncate(file, 100)
    with pytest.raises(CheckpointError) as caught:
        Checkpoint.open(HUB_ID)
    os.remove(re.search(r"Delete (\S+),", str(caught.value))[1])
    Checkpoint.open(HUB_ID)
    assert file.read_bytes() == (hub.folder / damaged).read_bytes()


def test_control_c_reaches_a_download_of_weights_and_leaves_no_part(hub, tmp_path, monkeypatch):
    fetch = file_download.http_get

    def fetch_until_interrupted(url, file, **options):
        fetch(url, file, **options)
        if url.endswith(".safetensors") and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt  # which no other thread ever gets

    with monkeypatch.context() as patch:
        patch.setattr(file_download, "http_get", fetch_until_interrupted)
        with pytest.raises(KeyboardInterrupt):
            Checkpoint.open(HUB_ID)
    assert not Checkpoint.is_local(HUB_ID)
    assert not list(tmp_path.rglob("*.incomplete"))
    assert filenames(Checkpoint.open(HUB_ID).folder) == filenames(hub.folder)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    edit_json(hub.folder / "config.json", model_type="gpt2")
    with pytest.raises(CheckpointError, match="gpt2"):
        Checkpoint.open(HUB_ID, check_config=DecoderConfig.parse)
    assert not any("safetensors" in path for path in hub.requests)


def test_pickled_weights_are_not_downloaded(hub):
    shutil.move(hub.folder / "model.safetensors", hub.folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="Only safetensors"):
        Checkpoint.open(HUB_ID)
    assert not any(".bin" in path for path in hub.requests)


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (404, "RepoNotFound", "Check the spelling"),
        (401, "RepoNotFound", "Check the spelling"),
        (403, "GatedRepo", "is gated.*hf auth login"),
        (404, "RevisionNotFound", "has no revision 'v1'"),
        (403, "Other", "could not be downloaded.*403"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, status, code, message):
    hub.refusal = (status, {"X-Error-Code": code}, b"{}")
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(HUB_ID, "v1")


def test_an_unreachable_hub_is_explained(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(CheckpointError, match=r"could not be downloaded.*network"):
        Checkpoint.open(HUB_ID)


def test_a_cached_model_opens_without_slow_imports(smollm):
    Checkpoint.open(smollm)
    script = f"""
import sys
from paceline.checkpoint.source import Checkpoint
from paceline.text.tokenizer import Tokenizer
Tokenizer(Checkpoint.open({smollm!r})).encode_chat([{{"role": "user", "content": "Hi"}}])
print([name for name in ("transformers", "huggingface_hub.hf_api") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_modelopts_legacy_config_is_downloaded(hub, tmp_path):
    hub.folder = quantized_copy(tmp_path / "remote", hub.folder, "modelopt_legacy")
    assert decoder_weights(Checkpoint.open(HUB_ID)).format_name == "nvfp4"


@pytest.mark.parametrize("legacy", [False, True])
def test_an_unsupported_quantization_is_refused_before_its_weights_are_fetched(hub, legacy):
    declare(hub.folder, modelopt("W4A16_AWQ"), legacy)
    with pytest.raises(CheckpointError, match="W4A16_AWQ"):
        Checkpoint.open(HUB_ID)
    assert not any("safetensors" in path for path in hub.requests)


@pytest.fixture
def gguf_hub(hub, tiny_target, tmp_path):
    hub.folder = tmp_path / "remote"
    hub.folder.mkdir()
    gguf_copy(hub.folder / "m-Q4_0.gguf", tiny_target, "Q4_0")
    gguf_copy(hub.folder / "m-f16.gguf", tiny_target, "F16", split_max_tensors=20)
    for name in ("m-Q4_K_M.gguf", "m-BF16.gguf", "mmproj-F16.gguf", "mtp-m-Q4_0.gguf"):
        (hub.folder / name).write_text("unused")
    return hub


@pytest.mark.parametrize(
    ("suffix", "files"),
    [
        (":q4_0", {"m-Q4_0.gguf"}),
        ("/m-Q4_0.gguf", {"m-Q4_0.gguf"}),
        (":F16", {"m-f16-00001-of-00002.gguf", "m-f16-00002-of-00002.gguf"}),
    ],
)
def test_one_gguf_model_of_a_repository_is_downloaded_once(gguf_hub, suffix, files):
    assert not Checkpoint.is_local(HUB_ID + suffix)
    first = Checkpoint.open(HUB_ID + suffix)
    assert filenames(first.folder) == files
    gguf_hub.requests.clear()
    assert Checkpoint.open(HUB_ID + suffix).fingerprint == first.fingerprint
    assert gguf_hub.requests == []
    (first.folder / max(files)).unlink()
    assert not Checkpoint.is_local(HUB_ID + suffix)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("", "add the type, as in owner/name:Q4_0"),
        (":Q8_0", r"matches 0 GGUF models.*m-Q4_0\.gguf"),
        (":Q4_K_M", "has the type Q4_K_M"),
    ],
)
def test_a_wrong_choice_of_gguf_model_downloads_none(gguf_hub, suffix, message):
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.open(HUB_ID + suffix)
    assert not any(".gguf" in path for path in gguf_hub.requests)
