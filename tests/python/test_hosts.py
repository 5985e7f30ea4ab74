"""Workers that join over TCP. The time limits only tell prompt from never."""

import random
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

import checkpoints
import hosts
import moiety
from checkpoints import edit_config, edit_tensors
from moiety import LLM
from moiety.engine.client import WORKER
from moiety.engine.convert import fill
from ranks import free_address
from test_same_bits import PARAMS, PROMPTS


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("MOIETY_CLUSTER_KEY", hosts.KEY)


@pytest.fixture
def port():
    return int(free_address().split(":")[1])


@pytest.fixture(scope="module")
def model(written):
    """A folder, and what it generates on one rank."""
    folder, _ = written("deepseek_v3")
    with LLM(folder) as llm:
        return folder, llm.generate(PROMPTS, PARAMS)


def complaint(*flags, **variables):
    with hosts.worker(*flags, **variables) as process:
        text = process.communicate(timeout=30)[1]
    assert process.returncode == 1
    assert len(text.splitlines()) == 1, text
    return text


def test_workers_on_other_hosts(model, three_hosts):
    folder, expected = model
    workers = [three_hosts.start_worker(host) for host in (2, 1, 2, 1)]
    workers.append(three_hosts.start_worker(0, "--expert-only"))
    address = {"master_addr": three_hosts.addresses[0], "master_port": hosts.PORT, "local_ranks": 0}
    with three_hosts.entered(0):
        llm = LLM(
            folder,
            data_parallel_size=2,
            pipeline_parallel_size=2,
            expert_only_ranks=1,
            overlap="on",
            **address,
        )
    with llm:
        assert llm.generate(PROMPTS, PARAMS) == expected
        pids = [rank.pid for rank in llm.ranks()]
        assert pids[4] == workers[4].pid
        assert set(pids[:2]) in ({workers[0].pid, workers[2].pid}, {workers[1].pid, workers[3].pid})
        assert "libucp" in Path(f"/proc/{pids[0]}/maps").read_text()
    assert [process.wait(10) for process in workers] == [0] * 5


@pytest.mark.parametrize("launcher", ["mpirun", "torchrun"])
def test_a_launcher_starts_and_orders_the_workers(model, port, launcher):
    if launcher == "mpirun":
        command = [
            "mpirun",
            "--allow-run-as-root",
            "--oversubscribe",
            "--mca",
            "oob_tcp_if_include",
            "lo",
            "-n",
            "3",
        ]
        command += [sys.executable]
    else:
        own_port = free_address().split(":")[1]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "3"]
        command += ["--master-addr", "127.0.0.1", "--master-port", own_port]
    if not shutil.which(command[0]):
        pytest.skip(f"{launcher} is not installed")
    with subprocess.Popen([*command, "-m", "moiety", "worker", "--master-port", str(port)]) as process:
        try:
            with LLM(model[0], data_parallel_size=4, master_port=port, local_ranks=1) as llm:
                assert llm.generate(PROMPTS, PARAMS) == model[1]
                variable = "OMPI_COMM_WORLD_RANK" if launcher == "mpirun" else "RANK"
                assert [psutil.Process(rank.pid).environ()[variable] for rank in llm.ranks()[1:]] == [
                    "0",
                    "1",
                    "2",
                ]
            assert process.wait(30) == 0
        finally:
            process.terminate()


def test_shares_follow_speed_and_memory(model, port):
    folder, expected = model
    settings = {"expert_only_ranks": 1, "master_port": port, "threads": 1, "max_model_len": 400}
    flags = ("--master-port", port, "--expert-only")
    with hosts.worker(*flags, MOIETY_ISA="portable"), LLM(folder, **settings, allow_mixed_isa=True) as llm:
        fast, slow = llm.ranks()
        if fast.kernels == slow.kernels:
            pytest.skip("this processor has only the portable kernels")
        llm.generate(PROMPTS, PARAMS)
        assert slow.speed < fast.speed
        assert 0 < llm.ranks()[1].expert_rows < llm.ranks()[0].expert_rows

    options = fill(moiety._core.EngineOptions(), model=folder, expert_only_ranks=1)
    planned = moiety._core.Engine.plan(options, 1).ranks[1]
    limit = planned.working_bytes + planned.weight_bytes // 2
    with hosts.worker(*flags, "--memory-bytes", limit), LLM(folder, **settings) as llm:
        assert 0 < llm.ranks()[1].weight_bytes <= planned.weight_bytes // 2
        assert llm.generate(PROMPTS, PARAMS) == expected


def test_stages_follow_memory_and_an_error_names_the_rank_that_is_short(tmp_path, port):
    checkpoints.write("mixtral", tmp_path, changes={"num_hidden_layers": 8})
    settings = {"pipeline_parallel_size": 2, "max_model_len": 400, "max_num_seqs": 1}
    even = moiety._core.Engine.plan(fill(moiety._core.EngineOptions(), model=tmp_path, **settings), 1).ranks[
        1
    ]
    with LLM(tmp_path) as llm:
        expected = llm.generate(PROMPTS, PARAMS)
    settings |= {"master_port": port, "local_ranks": 1}
    flags = ("--master-port", port, "--memory-bytes")
    with (
        hosts.worker(*flags, even.working_bytes + even.weight_bytes * 3 // 4),
        LLM(tmp_path, **settings) as llm,
    ):
        assert llm.ranks()[1].weight_bytes < even.weight_bytes * 3 // 4
        assert llm.generate(PROMPTS, PARAMS) == expected
    with (
        hosts.worker(*flags, even.working_bytes + even.weight_bytes // 4),
        pytest.raises(moiety.OutOfMemoryError, match=r"rank 1 is .* short for its share of layers 7 to 7"),
    ):
        LLM(tmp_path, **settings)


def test_strangers_are_told_why_and_harm_nobody(model, port, tmp_path, monkeypatch):
    folder, expected = model
    monkeypatch.setenv("MOIETY_TRANSPORT", "ucx")
    retrained, reconfigured = (shutil.copytree(folder, tmp_path / name) for name in ("a", "b"))
    edit_tensors(retrained, lambda tensors: tensors["model.layers.1.self_attn.o_proj.weight"].mul_(1.01))
    edit_config(reconfigured, rms_norm_eps=1e-3)
    with (
        hosts.worker("--master-port", port),
        LLM(folder, data_parallel_size=2, master_port=port, local_ranks=1) as llm,
    ):
        other_isa = "portable" if llm.ranks()[0].kernels != "portable" else None
        with ThreadPoolExecutor() as pool, ExitStack() as connections:
            running = pool.submit(lambda: [llm.generate(PROMPTS, PARAMS) for _ in range(5)])
            for wrong in ("another secret", ""):
                assert "MOIETY_CLUSTER_KEY is not the" in complaint(
                    "--master-port", port, MOIETY_CLUSTER_KEY=wrong
                )
            assert "o_proj.weight differs from the coordinator's" in complaint(
                retrained, "--master-port", port
            )
            assert "config.json differs from the coordinator's" in complaint(
                reconfigured, "--master-port", port
            )
            if other_isa:
                assert "instruction set 'portable'" in complaint("--master-port", port, MOIETY_ISA=other_isa)

            listening = [
                each.laddr
                for rank in llm.ranks()
                for each in psutil.Process(rank.pid).net_connections()
                if each.status == psutil.CONN_LISTEN
            ]
            assert {address.ip for address in listening} == {"127.0.0.1"}
            zmq_greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00"
            starts = [
                b"",
                b"GET / HTTP/1.1\r\n\r\n",
                b"\x01\x00",
                *(zmq_greeting + name.ljust(52, b"\0") for name in (b"NULL", b"CURVE")),
            ]
            for target in [port, *(address.port for address in listening)]:
                for seed, start in enumerate(starts * 2):
                    connection = connections.enter_context(socket.create_connection(("127.0.0.1", target), 5))
                    with suppress(OSError):
                        connection.sendall(start + random.Random(seed).randbytes(seed // 5 * 5000))
            assert running.result() == [expected] * 5
            assert llm.generate(PROMPTS, PARAMS) == expected
        assert (len(llm.ranks()), llm.stats().failovers) == (2, 0)


def test_a_worker_of_another_version_is_told(model, port, tmp_path):
    version = WORKER.read_bytes()
    program = tmp_path / "moiety-worker"
    program.write_bytes(version.replace(b"0.1.0\0", b"9.9.9\0"))
    program.chmod(0o755)
    with LLM(model[0], master_port=port):
        result = subprocess.run(
            [program, "--master-addr", "localhost", "--master-port", str(port)],
            capture_output=True,
            text=True,
            timeout=30,
        )
    assert "is version '9.9.9', but the coordinator is" in result.stderr


def test_nobody_waits_for_ever(model, port):
    assert "no coordinator has answered" in complaint("--master-port", port, "--join-timeout", 0.5)
    with hosts.worker("--master-port", port) as early:
        with pytest.raises(
            moiety.RankError, match=rf"only [01] of 2 workers have come to 127.0.0.1:{port} within 3 s"
        ):
            LLM(model[0], data_parallel_size=3, master_port=port, local_ranks=1, join_timeout=3)
        assert "of 2 workers have come" in early.communicate(timeout=10)[1]


def test_beyond_loopback_needs_a_key(model, port, monkeypatch, three_hosts):
    with LLM(model[0], master_port=port):
        own = [each.laddr for each in psutil.Process().net_connections() if each.laddr.port == port]
        assert own == [("127.0.0.1", port)]
        with pytest.raises(moiety.InvalidArgumentError, match=r"cannot listen on .* in use"):
            LLM(model[0], master_port=port)
    monkeypatch.delenv("MOIETY_CLUSTER_KEY")
    for address in ("0.0.0.0", three_hosts.addresses[0]):
        with three_hosts.entered(0), pytest.raises(moiety.InvalidArgumentError, match="MOIETY_CLUSTER_KEY"):
            LLM(model[0], master_addr=address)


def test_workers_exit_when_the_coordinator_is_killed(model, port):
    script = (
        f"import sys, moiety\nwith moiety.LLM(sys.argv[1], master_port={port}, local_ranks=0): input('\\n')"
    )
    with hosts.worker("--master-port", port) as process:
        command = [sys.executable, "-u", "-c", script, model[0]]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
            caller.stdout.readline()
            caller.kill()
        assert "has lost the coordinator" in process.communicate(timeout=10)[1]
