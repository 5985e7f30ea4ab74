"""A server under load, losing ranks, being watched, and being stopped."""

import contextlib
import json
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

import serve as load
from moiety import LLM, SamplingParams
from server_process import Server, wait_for

NAME = '<img src=x onerror="document.title=1"> "é" \\ \n{x}'
LONG = {"prompt": "Once", "seed": 5, "max_tokens": 1000, "extra_body": {"ignore_eos": True}}


def completions(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0, timeout=60).completions


def ranks(server):
    return server.json("/status")["ranks"]


@contextlib.contextmanager
def frozen(server):
    """Holds the engine still, so that a test need not race it."""
    pids = [rank["pid"] for rank in ranks(server)]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield pids
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def server(text_model):
    flags = ["--dp", 2, "--kv-cache-memory-bytes", 2_000_000, "--heartbeat-timeout", 60]
    with Server(text_model, *flags, "--served-model-name", NAME, key="key") as running:
        yield running


@pytest.fixture
def browser():
    if not shutil.which("chromedriver"):
        pytest.skip("needs chromium and chromium-driver")
    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--disable-background-networking"):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def test_a_crowd_gets_its_own_tokens_in_flat_memory(server, text_model):
    rng = np.random.default_rng(0)
    sizes = []
    # How many of a crowd are in the server at once is a race. Once all have been, only a leak grows.
    with ThreadPoolExecutor(1) as pool:
        with frozen(server):
            whole_crowd = pool.submit(load.run, server, load.crowd(np.random.default_rng(1), 256, 24))
            gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting")
            wait_for(lambda: sum(map(server.metric, gauges)) == 256)
        whole_crowd.result()
    with LLM(text_model, enable_prefix_caching=False) as llm:
        for _ in range(6):
            clients = load.crowd(rng, 256, 24)
            load.run(server, clients)
            sizes.append(server.resident_bytes())
            prompts = [{"prompt_token_ids": client.fields["prompt"]} for client in clients]
            params = [SamplingParams(seed=c.fields["seed"], max_tokens=24, ignore_eos=True) for c in clients]
            for client, result in zip(clients, llm.generate(prompts, params), strict=True):
                assert client.tokens == result.outputs[0].token_ids[: len(client.tokens)]
                assert len(client.tokens) >= (24 if client.leaves_after is None else client.leaves_after)
    assert (np.subtract(sizes[-1], sizes[1]) < 4e6).all(), sizes
    assert server.metric("vllm:kv_cache_usage_perc") == 0


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_work(server, stream):
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    before = server.json("/status")["stats"]["generated_tokens"]
    with frozen(server):
        with server.post({"prompt": "x", "n": 2, "max_tokens": 1000, "ignore_eos": True, "stream": stream}):
            wait_for(lambda: server.metric("vllm:num_requests_running") == 2)
        wait_for(lambda: server.metric("vllm:request_success_total", finished_reason="abort") == aborted + 2)
    wait_for(lambda: server.metric("vllm:num_requests_running") == 0)
    assert server.json("/status")["stats"]["generated_tokens"] == before


def test_metrics_count_what_was_served(server):
    names = ["prompt_tokens_total", "generation_tokens_total", "prefix_cache_hits_total"]
    names += [
        f"{name}_seconds_count"
        for name in ("time_to_first_token", "e2e_request_latency", "request_queue_time")
    ]

    def read():
        return np.array([server.metric(f"vllm:{name}", model_name=NAME) for name in names])

    before = read()
    for _ in range(2):
        completions(server).create(model=NAME, **LONG | {"prompt": "m" * 40, "max_tokens": 5})
    assert (read() - before).tolist() == [80, 10, 32, 2, 2, 2]
    assert server.metric("moiety:rank_state", rank="1", state="up") == 1
    assert 1 <= server.metric("moiety:expert_imbalance") <= 2


def test_a_stream_survives_a_killed_rank_unchanged(server):
    wait_for(lambda: server.json("/health")["status"] == "ok")
    failovers = server.metric("moiety:failovers_total")
    expected = [choice.text for choice in completions(server).create(model=NAME, n=2, **LONG).choices]
    texts, killed = ["", ""], None
    for chunk in completions(server).create(model=NAME, n=2, stream=True, **LONG):
        texts[chunk.choices[0].index] += chunk.choices[0].text
        if killed is None:
            killed = ranks(server)[0]["pid"]
            os.kill(killed, signal.SIGKILL)
    assert texts == expected
    assert server.metric("moiety:failovers_total") == failovers + 1
    assert server.metric("moiety:replayed_requests_total") >= 1


def test_the_metrics_and_the_page_show_the_disk(text_model, tmp_path, browser):
    flags = ["--expert-memory-bytes", 500_000, "--weight-cache-dir", tmp_path, "--kv-cache-dir", tmp_path]
    with LLM(text_model, kv_cache_dir=tmp_path, weight_cache_dir=tmp_path) as llm:
        llm.generate("m" * 40, SamplingParams(max_tokens=1))
    with Server(text_model, *flags, "--served-model-name", NAME) as server:
        completions(server).create(model=NAME, **LONG | {"prompt": "m" * 40, "max_tokens": 30})
        wait_for(lambda: server.json("/status")["stats"]["kv_bytes_written"] > 0)
        assert server.metric("moiety:restored_tokens_total") == 32
        assert server.metric("moiety:weight_cache_misses_total") == 0
        for name in (
            "expert_hits",
            "expert_misses",
            "expert_read_bytes",
            "weight_cache_read_bytes",
            "kv_read_bytes",
        ):
            assert server.metric(f"moiety:{name}_total") > 0
        browser.get(server.url)
        wait_for(lambda: "KV pages 32 tokens" in browser.find_element(By.ID, "disk").text)
        assert "Packed weights 100% of" in browser.find_element(By.ID, "disk").text


def test_the_page_shows_the_ranks_and_a_failure(server, browser):
    def text_of(element):
        return browser.find_element(By.ID, element).get_attribute("textContent")

    browser.get(server.url)
    wait_for(lambda: text_of("health") == "needs a key")
    browser.find_element(By.ID, "key").send_keys("key\n")
    wait_for(lambda: text_of("health") == "ok: 2 of 2 ranks up")
    assert (text_of("model"), browser.title) == (NAME, "moiety")
    assert not browser.find_elements(By.TAG_NAME, "img")

    completions(server).create(model=NAME, **LONG | {"max_tokens": 50})
    killed = ranks(server)[0]["pid"]
    os.kill(killed, signal.SIGKILL)
    wait_for(lambda: "rank 0" in text_of("failures") and str(killed) in text_of("failures"))
    wait_for(lambda: text_of("health").startswith("ok") and str(ranks(server)[0]["pid"]) in text_of("ranks"))
    width, height, colors = browser.execute_script(
        "const map = document.getElementById('heat');"
        "const pixels = map.getContext('2d').getImageData(0, 0, map.width, map.height).data;"
        "return [map.width, map.height, new Set(new Uint32Array(pixels.buffer)).size];"
    )
    assert [height, width] == list(np.shape(server.json("/status")["expert_load"]))
    assert colors > 2
    assert browser.find_element(By.ID, "throughput").get_attribute("points")
    assert [entry for entry in browser.get_log("browser") if "401" not in entry["message"]] == []


def test_health_tells_degraded_from_down(text_model):
    def health():
        status, body = server.request("/health")
        return status, json.loads(body)["status"]

    with Server(text_model, "--dp", 2, "--no-restart-workers", "--recovery-timeout", 0.2) as server:
        assert health() == (200, "ok")
        os.kill(ranks(server)[0]["pid"], signal.SIGKILL)
        wait_for(lambda: health() == (200, "degraded"))
        assert server.request("/v1/completions", {"prompt": "x"})[0] == 200
        os.kill(ranks(server)[1]["pid"], signal.SIGKILL)
        wait_for(lambda: health() == (503, "down"))
        assert server.metric("moiety:uncovered_experts") == np.size(server.json("/status")["expert_load"])
        with pytest.raises(openai.InternalServerError, match="cannot be served") as caught:
            completions(server).create(model=str(text_model), prompt="x")
        assert caught.value.status_code == 503
        with pytest.raises(openai.APIError, match="cannot be served"):
            list(completions(server).create(model=str(text_model), prompt="x", stream=True))


@pytest.mark.parametrize("in_time", [True, False])
def test_sigterm_drains(text_model, in_time):
    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) != 0

    flags = [
        "--shutdown-timeout",
        60 if in_time else 0.2,
        "--heartbeat-timeout",
        60,
        "--served-model-name",
        "m",
    ]
    with Server(text_model, *flags) as server, ThreadPoolExecutor() as pool:
        late = socket.create_connection(("127.0.0.1", server.port), timeout=30)
        with late, frozen(server) as pids:
            late.sendall(b'POST /v1/completions HTTP/1.1\r\nContent-Length: 14\r\n\r\n{"prompt":"x"')
            answer = pool.submit(completions(server).create, model="m", **LONG)
            wait_for(lambda: server.metric("vllm:num_requests_running") == 1)
            server.process.terminate()
            wait_for(refuses)
            if not in_time:
                assert "shutting down" in str(answer.exception())
                late.sendall(b"}")
                assert late.recv(100).split()[1] == b"503"
        if in_time:
            assert answer.result().usage.completion_tokens == 1000
        assert server.process.wait(30) == 0
        assert not psutil.pid_exists(pids[0])
        assert "Traceback" not in server.log()
