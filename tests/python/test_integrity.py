"""Weights that change on disk, and rows that change on the wire, never change a result."""

import itertools
import os
import select
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import hosts
import moiety
from checkpoints import edit_tensors, random_tokens, write
from moiety import LLM
from ranks import free_address
from soak import all_up, wait_until

TOKENS = random_tokens(60)


def overwrite(folder, edit):
    """Changes the weights in place, so that a process that has the file open sees it too."""
    scratch = shutil.copytree(folder, folder.with_name("scratch"))
    edit_tensors(scratch, edit)
    shutil.copyfile(scratch / "model.safetensors", folder / "model.safetensors")
    shutil.rmtree(scratch)


def flip_a_weight_of(ending):
    """An edit that a few samples from the tensors' middles would miss, and that undoes itself."""

    def edit(tensors):
        for name in (name for name in tensors if name.endswith(ending)):
            tensors[name].view(-1)[0] *= -1

    return edit


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_survivors_refuse_changed_experts_and_go_on_once_the_file_is_mended(quantization, copy_of):
    folder = copy_of("mixtral")
    options = {"data_parallel_size": 2, "restart_workers": False, "recovery_timeout": 0.3}
    with LLM(folder, quantization=quantization, **options) as llm:
        expected = llm.logits(TOKENS)
        overwrite(folder, flip_a_weight_of("w2.weight"))
        os.kill(llm.ranks()[1].pid, signal.SIGKILL)
        words = (
            r"no rank can load .* rank 0 could not load .*experts\.\d\.w2\.weight differs from what rank 1"
        )
        with pytest.raises(moiety.RankError, match=words):
            llm.logits(TOKENS)
        overwrite(folder, flip_a_weight_of("w2.weight"))
        wait_until(lambda: llm.health().serving)
        assert np.array_equal(llm.logits(TOKENS), expected)


@pytest.mark.parametrize(
    "tensor", ["k_proj.weight", "input_layernorm.weight", "lm_head.weight", "o_proj.bias"]
)
def test_a_replacement_that_reads_other_weights_is_refused_by_name(tensor, tmp_path):
    folder = tmp_path / "model"
    write("gpt_oss", folder, changes={"hidden_size": 300})  # Wider than those samples.
    with LLM(folder, recovery_timeout=0) as llm:
        overwrite(folder, flip_a_weight_of(tensor))
        os.kill(llm.ranks()[0].pid, signal.SIGKILL)
        wait_until(lambda: any(tensor in failure.reason for failure in llm.health().failures))
        assert not llm.health().serving


def assert_start_is_refused(folder, damaged, words, **layout):
    port = int(free_address().split(":")[1])
    with hosts.worker(damaged, "--master-port", port), pytest.raises(moiety.RankError, match=words):
        LLM(folder, master_port=port, local_ranks=1, **layout)


def test_a_worker_with_a_damaged_copy_is_refused_by_name(written, copy_of, monkeypatch):
    monkeypatch.setenv("MOIETY_CLUSTER_KEY", hosts.KEY)
    folder, damaged, port = written("mixtral")[0], copy_of("mixtral"), int(free_address().split(":")[1])
    edit_tensors(damaged, flip_a_weight_of("w1.weight"))
    with LLM(folder, master_port=port) as llm:
        expected = llm.logits(TOKENS)
        with hosts.worker(damaged, "--master-port", port) as late:
            assert "w1.weight differs from what rank 0 loaded first" in late.communicate(timeout=30)[1]
        assert np.array_equal(llm.logits(TOKENS), expected)
    edit_tensors(damaged, flip_a_weight_of("q_proj.weight"))
    assert_start_is_refused(folder, damaged, r"q_proj\.weight", data_parallel_size=2)


@pytest.mark.parametrize("tensor", ["gate.weight", "input_layernorm.weight"])
def test_tensor_slices_must_agree_on_what_is_not_split(tensor, tmp_path, monkeypatch):
    monkeypatch.setenv("MOIETY_CLUSTER_KEY", hosts.KEY)
    write("mixtral", folder := tmp_path / "model", changes={"hidden_size": 320})
    edit_tensors(damaged := shutil.copytree(folder, tmp_path / "damaged"), flip_a_weight_of(tensor))
    assert_start_is_refused(folder, damaged, f"{tensor} differs from what rank", tensor_parallel_size=2)


@pytest.mark.parametrize("fault", ["changed", "truncated"])
def test_a_load_for_the_balance_fails_alone(fault, copy_of, capfd):
    folder = copy_of("deepseek_v3")
    options = {"data_parallel_size": 5, "threads": 1, "num_redundant_experts": 3, "expert_copies": 2}
    with LLM(folder, **options, enable_eplb=True, eplb_interval=2) as llm:
        if fault == "changed":
            overwrite(folder, flip_a_weight_of("up_proj.weight"))
        else:
            os.truncate(folder / "model.safetensors", 0)
            shutil.rmtree(folder)
        skewed = [5] * 40
        expected = llm.logits(skewed)
        wait_until(lambda: np.testing.assert_equal(llm.logits(skewed), expected) or llm.health().failures)
        for _ in range(20):
            assert np.array_equal(llm.logits(skewed), expected)
        assert (all_up(llm), llm.stats().failovers) == (True, 0)
        # No second copy was given up for one that never came.
        os.kill(llm.ranks()[2].pid, signal.SIGKILL)
        assert np.array_equal(llm.logits(skewed), expected)
    assert "could not load more experts, and keeps those that it has" in capfd.readouterr().err


@contextmanager
def faulty_switch(network, spoils):
    """Relays the hosts' frames in place of their bridge, and swaps two words in those that `spoils` picks.

    Only large packets between the workers are offered. TCP's own checksum does not notice the swap.
    """
    sol_packet, packet_vnet_hdr, all_protocols = 263, 15, 3
    workers = {socket.inet_aton(address) for address in network.addresses[1:]}
    ports, is_over = [], False

    def relay():
        while not is_over:
            for port in select.select(ports, [], [], 0.05)[0]:
                # Each frame comes behind 10 bytes that carry its offloads.
                frame = bytearray(port.recv(1 << 17))
                at = len(frame) // 2 * 2 - 40
                first, second = frame[at : at + 2], frame[at + 2 : at + 4]
                has_rows = len(frame) > 1000 and {bytes(frame[36:40]), bytes(frame[40:44])} == workers
                if has_rows and first != second and spoils():
                    frame[at : at + 4] = second + first
                for other in (other for other in ports if other is not port):
                    other.send(frame)

    with ExitStack() as stack:
        for name in (f"port{host}" for host in range(len(network.names))):
            subprocess.run(["ip", "-n", network.switch, "link", "set", name, "nomaster"], check=True)
            with network.entered(None):
                ports.append(stack.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW)))
                ports[-1].setsockopt(sol_packet, packet_vnet_hdr, 1)
                ports[-1].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
                ports[-1].bind((name, all_protocols))
        thread = threading.Thread(target=relay)
        thread.start()
        try:
            yield
        finally:
            is_over = True
            thread.join()


@pytest.mark.parametrize("size", ["data_parallel_size", "tensor_parallel_size", "pipeline_parallel_size"])
def test_a_step_whose_rows_were_corrupted_is_computed_again(size, written, three_hosts, monkeypatch):
    monkeypatch.setenv("MOIETY_CLUSTER_KEY", hosts.KEY)
    verdicts = iter(())
    with (
        faulty_switch(three_hosts, lambda: next(verdicts, False)),
        three_hosts.start_engine(written("mixtral")[0], **{size: 2}) as llm,
    ):
        expected = llm.logits(TOKENS)
        for errors in (1, 2):
            verdicts = iter([True])
            assert np.array_equal(llm.logits(TOKENS), expected)
            assert (llm.stats().checksum_errors, llm.stats().failovers) == (errors, 0)
        if size == "data_parallel_size":
            verdicts = itertools.repeat(True)
            assert np.array_equal(llm.logits(TOKENS), expected)
            assert "corrupted a step 4 times in a row" in llm.health().failures[-1].reason
