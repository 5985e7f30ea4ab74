"""Downloading, from a stand-in for the hub on loopback."""

import hashlib
import json
import shutil
import socket
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import gguf
import huggingface_hub.constants
import numpy as np
import pytest

import hosts
from checkpoints import write
from gguf_files import convert, small_model
from moiety import LLM, CheckpointError, InvalidArgumentError, _core
from moiety.engine import hub
from ranks import free_address
from test_plan import plan

COMMIT = "a" * 40
SENT = Counter()  # The bytes that the hub has sent of each file.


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
        elif "/revision/absent" in path:
            self.answer(404, b"{}", X_Error_Code="RevisionNotFound")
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
            name = path.partition(f"/resolve/{COMMIT}/")[2]
            data, wanted = files[name].read_bytes(), self.headers.get("Range")
            headers = {"X_Repo_Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
            if wanted:
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                data = data[first : last + 1]
            SENT[name] += len(data) if self.command == "GET" else 0
            self.answer(206 if wanted else 200, data, **headers)

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The folder that the hub serves, empty."""
    SENT.clear()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = tmp_path / "published"
        server.folder.mkdir()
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
        connect = socket.create_connection

        def connect_to_the_server(address, *arguments, **options):
            if address != server.server_address:
                pytest.fail(f"the hub's client went to {address}")
            return connect(address, *arguments, **options)

        monkeypatch.setattr(socket, "create_connection", connect_to_the_server)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.folder
        server.shutdown()


@pytest.fixture
def published(repository):
    write("mixtral", repository, max_shard_size="800KB")
    return repository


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
@pytest.mark.parametrize("tag", ["", ":Q4_0"])
def test_a_closed_repository_says_how_to_get_in(name, words, tag, repository):
    touch(repository, "config.json", "model.safetensors", "m-Q4_0.gguf")
    with pytest.raises(CheckpointError, match=f"{words}.*hf auth login.*HF_TOKEN"):
        LLM(f"owner/{name}{tag}")


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)


SETS = {
    "Q4_K_M": ["M-3B-Q4_K_M.gguf"],
    "UD-Q4_K_M": ["M-3B-UD-Q4_K_M.gguf"],
    "UD-Q4_K_XL": [f"UD-Q4_K_XL/M[1]-UD-Q4_K_XL-0000{part}-of-00002.gguf" for part in (1, 2)],
    "Q4_K": ["m.q4_k.GGUF"],
    "BF16": ["BF16/model-00001-of-00001.gguf"],
    "IQ4_XS": ["M-IQ4_XS-imatrix.gguf"],
    "M-Q8_0": ["M-Q8_0.gguf"],
    "M-Q8_0-long": ["M-Q8_0-long.gguf"],
}
COMPANIONS = [
    "mmproj-BF16.gguf",
    "M-Q4_K_M.mmproj.gguf",
    "mtp-M-Q4_K_M.gguf",
    "MTP/M-F16.gguf",
    "imatrix.gguf",
]
LISTED = "BF16, IQ4_XS, M-Q8_0, M-Q8_0-long, Q4_K_M, UD-Q4_K_M, UD-Q4_K_XL, q4_k$"


@pytest.fixture
def sets(repository):
    touch(repository, *COMPANIONS, *(part for parts in SETS.values() for part in parts))
    return repository


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [*zip(SETS, SETS, strict=True), ("q4_k_xl", "UD-Q4_K_XL"), ("M-3B-Q4_K_M.gguf", "Q4_K_M")],
)
def test_a_tag_downloads_its_set_and_nothing_else(tag, chosen, sets):
    touch(sets, "config.json")
    assert hub.find_weights(f"owner/name:{tag}").read_text() == SETS[chosen][0]
    assert sorted(SENT) == SETS[chosen]
    assert hub.find_weights(f"{sets}:{tag}") == sets / SETS[chosen][0]


@pytest.mark.parametrize(
    ("tag", "words"),
    [
        (":F16", f"has no 'F16'; choose from {LISTED}"),
        (":Q8_0", "has several models that 'Q8_0' fits; choose from M-Q8_0, M-Q8_0-long$"),
        ("", f"has GGUF files and no safetensors; name one as .*:TAG, with a tag from {LISTED}"),
    ],
)
@pytest.mark.parametrize("others", [[], ["config.json"], ["config.json", "tokenizer.json"]])
def test_a_tag_that_is_wrong_or_missing_gets_the_tags_that_there_are(tag, words, others, sets):
    touch(sets, *others)
    for place in ("owner/name", sets):
        with pytest.raises(CheckpointError, match=words):
            hub.find_settings(f"{place}{tag}")
    assert not SENT


@pytest.mark.parametrize("others", [[], ["config.json"], ["tokenizer_config.json", "tokenizer.json"]])
def test_a_folder_with_one_model_needs_no_tag(others, tmp_path):
    touch(tmp_path, *SETS["UD-Q4_K_XL"], *COMPANIONS, *others)
    assert hub.find_settings(str(tmp_path)) == tmp_path / SETS["UD-Q4_K_XL"][0]


def test_a_tokenizer_beside_gguf_files_can_be_lent(sets):
    touch(sets, "tokenizer.json")
    for place in ("owner/name", str(sets)):
        with hub.preview_tokenizer(place, with_code=False) as folder:
            assert (folder / "tokenizer.json").exists()


def test_a_repository_may_have_ollamas_prefix(sets):
    assert hub.find_weights("hf.co/owner/name:Q4_K_M").name == SETS["Q4_K_M"][0]


def test_a_tag_needs_gguf_files_and_a_file_must_exist(repository):
    touch(repository, "model.safetensors")
    with pytest.raises(CheckpointError, match="has no GGUF model"):
        LLM("owner/name:Q4_K_M")
    with pytest.raises(CheckpointError, match=r"the file 'models/absent\.gguf' does not exist"):
        LLM("models/absent.gguf")


def test_a_set_in_the_cache_works_offline(sets, monkeypatch):
    first = hub.find_weights("owner/name:UD-Q4_K_XL")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with hub.preview("owner/name:q4_k_xl") as previewed:
        assert previewed == hub.find_weights("owner/name:q4_k_xl") == first
    with pytest.raises(CheckpointError, match=r"cannot be downloaded.*offline"):
        hub.find_weights("owner/other:Q4_K_M")
    with pytest.raises(CheckpointError, match=r"out of reach.*has no 'BF16'; choose from UD-Q4_K_XL$"):
        hub.find_weights("owner/name:BF16")


def test_a_preview_has_the_headers_of_all_parts_and_fetches_little_else(repository, monkeypatch):
    monkeypatch.setattr(hub, "_RANGE_BYTES", 4096)
    writer = gguf.GGUFWriter(repository / "m-F32.gguf", "llama", split_max_tensors=1)
    writer.add_token_list([f"token {number}" for number in range(2000)])
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY}:
        writer.add_key_value(kind.name, 1, kind)
        writer.add_key_value(f"{kind.name}s", [1, 0, 1], gguf.GGUFValueType.ARRAY, kind)
    for name in "abc":
        writer.add_tensor(name, np.ones((4, 256, 256), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with hub.preview("owner/name:f32") as first:
        assert _core.read_gguf_metadata(first) == _core.read_gguf_metadata(repository / first.name)
        for part in repository.iterdir():
            whole, shown = part.read_bytes(), first.with_name(part.name).read_bytes()
            start = len(whole) - 4 * 4 * 256 * 256
            assert shown == whole[:start].ljust(len(whole), b"\0")
            assert SENT[part.name] < start + 3 * 4096
    assert len(SENT) == 3 and not first.exists()


@pytest.mark.parametrize("start", [b"<html>", b"GGUF\3\0\0\0" + b"\xff" * 24, b"GGUF\3\0\0\0\1"])
def test_a_damaged_header_is_reported_under_its_name_on_the_hub(start, repository):
    (repository / "m-Q4_0.gguf").write_bytes(start)
    with (
        pytest.raises(CheckpointError, match=r"owner/name/m-Q4_0\.gguf"),
        hub.preview("owner/name:Q4_0") as file,
    ):
        _core.read_gguf_metadata(file)


@pytest.fixture
def split_model(repository, monkeypatch):
    """The first part of the model that the hub has as Q4_0."""
    monkeypatch.setattr(hub, "_RANGE_BYTES", 4096)
    (repository / "Q4_0").mkdir()
    contents = convert(small_model("mixtral"))
    contents.keys |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": [*map(chr, range(211))]}
    return contents.write(repository / "Q4_0" / "m-Q4_0.gguf", tensors_per_part=12)


def test_plans_refusals_and_dummy_weights_take_only_the_headers(split_model):
    flags = "--tp 2 --host-memory 1G --memory-bandwidth 1G"
    commands = ["moiety serve owner/name:q4_0 --tensor-parallel-size 2"]
    assert plan("owner/name:q4_0", flags) == plan(split_model, flags) | {"commands": commands}
    with pytest.raises(InvalidArgumentError, match="max_model_len"):
        LLM("owner/name:q4_0", max_model_len=10**6)
    with LLM("owner/name:q4_0", load_format="dummy") as llm:
        assert llm.generate("a")[0].prompt_token_ids == [ord("a")]
    assert not llm.path.exists()
    assert len(SENT) > 1 and all(size < 50_000 for size in SENT.values())
    assert all(part.stat().st_size > 50_000 for part in split_model.parent.iterdir())


def test_a_worker_with_a_cache_of_its_own_downloads_the_same_set(split_model, tmp_path):
    port = int(free_address().split(":")[1])
    variables = {
        "HF_ENDPOINT": huggingface_hub.constants.ENDPOINT,
        "HF_HUB_CACHE": str(tmp_path / "other cache"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    }
    with (
        hosts.worker("owner/name:Q4_0", "--master-port", port, **variables),
        LLM(split_model) as alone,
        LLM("owner/name:q4_0", data_parallel_size=2, master_port=port, local_ranks=1) as llm,
    ):
        assert np.array_equal(llm.logits([1, 2, 3]), alone.logits([1, 2, 3]))
        assert llm.path.is_relative_to(tmp_path / "cache") and llm.tokenizer
    assert len([*(tmp_path / "other cache").rglob("*.gguf")]) == len(SENT) > 1


def test_a_revision_goes_to_the_download_dir_and_a_cached_model_shows_no_bar(
    published, tmp_path, monkeypatch, capfd
):
    options = {"revision": "v2", "download_dir": tmp_path / "models"}
    with LLM("owner/name", **options) as llm:
        assert llm.folder.is_relative_to(tmp_path / "models")
    assert [ref.name for ref in (tmp_path / "models").glob("*/refs/*")] == ["v2"]
    with pytest.raises(CheckpointError, match="no such revision"):
        LLM("owner/name", revision="absent")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    capfd.readouterr()
    hub.find_weights("owner/name", how=hub.Download("v2", tmp_path / "models"))
    assert capfd.readouterr().err == ""
