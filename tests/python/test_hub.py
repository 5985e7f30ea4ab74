"""Downloading, from a stand-in for the hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants
import pytest

from checkpoints import write
from moiety import LLM, CheckpointError

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` as every repository. Those named "gated" and "private" refuse."""

    def log_message(self, *_):
        pass

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        path, folder = unquote(urlsplit(self.path).path), self.server.folder
        files = {str(file.relative_to(folder)): file for file in folder.rglob("*") if file.is_file()}
        if "/private" in path:
            self.answer(401, b"{}", X_Error_Code="RepoNotFound")
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": COMMIT}
                for name, file in files.items()
            ]
            self.answer(200, json.dumps(entries).encode())
        elif path.startswith("/api/"):
            info = {"id": "owner/name", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, json.dumps(info).encode())
        elif "/gated" in path:
            self.answer(401, b"{}", X_Error_Code="GatedRepo")
        else:
            data = files[path.partition(f"/resolve/{COMMIT}/")[2]].read_bytes()
            self.answer(200, data, X_Repo_Commit=COMMIT, ETag=f'"{hashlib.sha256(data).hexdigest()}"')

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture
def published(tmp_path, monkeypatch):
    """The folder that the hub serves."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = tmp_path / "published"
        write("mixtral", server.folder, max_shard_size="800KB")
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.folder
        server.shutdown()


@pytest.mark.parametrize("has_index", [True, False])
def test_shards_of_any_name_are_downloaded_and_other_copies_are_not(has_index, published):
    index = published / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-0", "part[0]-0"))
    shards = {
        path.rename(published / path.name.replace("model-0", "part[0]-0")).name
        for path in published.glob("model-0*")
    }
    (published / "original").mkdir()
    (published / "original" / "model.safetensors").write_text("unwanted")
    if has_index:
        (published / "consolidated.safetensors").write_text("unwanted")
    else:
        index.unlink()
    with LLM("owner/name") as llm:
        assert {path.name for path in llm.folder.rglob("*.safetensors")} == shards
    assert len(shards) > 1


@pytest.mark.parametrize(
    ("place", "template"), [("", "chat_template.json"), ("tokenizer-compat", "chat_template.jinja")]
)
def test_a_tokenizer_and_a_template_are_downloaded_wherever_they_are(place, template, published, text_model):
    (folder := published / place).mkdir(exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(text_model / name, folder)
    text = "{{ messages[0].content }}!"
    (folder / template).write_text(json.dumps({"chat_template": text}) if template.endswith("json") else text)
    with LLM("owner/name") as llm:
        assert llm.chat_prompt([{"role": "user", "content": "Hi"}])["prompt"] == "Hi!"
        assert (llm.folder / "generation_config.json").exists()


@pytest.mark.parametrize(
    ("name", "words"),
    [("gated", "Request access at https://huggingface.co/owner/gated"), ("private", "does not exist, or")],
)
def test_a_closed_repository_says_how_to_get_in(name, words, published):
    with pytest.raises(CheckpointError, match=f"{words}.*hf auth login.*HF_TOKEN"):
        LLM(f"owner/{name}")
