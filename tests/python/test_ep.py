"""The dispatch/combine library against plain loops, on every transport and way of starting."""

import os
import resource
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ep_all_cases
import ep_cases
import ep_faults
import ranks
from moiety.ep import mooncake

EXAMPLES = Path(__file__).parents[2] / "examples"
SHARED = "shared memory"


@pytest.mark.parametrize("transport", ranks.TRANSPORTS)
@pytest.mark.parametrize("size", range(1, 9))
def test_seeded_cases(size, transport):
    seeds = range(100 * size, 100 * size + 36 // size)
    store = ranks.tcp_store()
    paths = ranks.run(ep_all_cases.check_all, size, seeds, store.port, transport=transport)
    other = "ucx" if transport == "ucx" else SHARED
    assert paths == [[SHARED if peer == rank else other for peer in range(size)] for rank in range(size)]


def portable(group):
    os.environ["MOIETY_ISA"] = "portable"
    ep_all_cases.check_all(group, range(12))


def test_portable_kernels():
    ranks.run(portable, 2)


def test_two_hosts_of_two_ranks(three_hosts):
    with ExitStack() as cleanup:
        processes = []
        for rank in range(4):
            command = [sys.executable, ep_all_cases.__file__, "10.77.0.2:29500", str(rank), "4"]
            process = subprocess.Popen(
                ["ip", "netns", "exec", three_hosts.names[rank // 2], *command], stdout=subprocess.PIPE
            )
            processes.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        lines = [process.communicate(timeout=180)[0].decode().splitlines()[-1] for process in processes]
    assert lines == [f"{SHARED},{SHARED},ucx,ucx"] * 2 + [f"ucx,ucx,{SHARED},{SHARED}"] * 2


def without_shared_memory_on_rank_1(group, log):
    if group.rank == 1:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    return ep_all_cases.check_all(group, [1, 2])


def test_falls_back_to_ucx_with_a_warning(tmp_path):
    paths = ranks.run(without_shared_memory_on_rank_1, 3, tmp_path / "log")
    assert paths == [[SHARED, "ucx", SHARED], ["ucx", SHARED, "ucx"], [SHARED, "ucx", SHARED]]
    assert "warning] rank 1 cannot share memory" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("transport", ranks.TRANSPORTS)
def test_killed_and_frozen_ranks(transport):
    ep_faults.run_faults(transport, 12)


def over_gloo(group, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=group.rank, world_size=group.size)
    buffer = mooncake.Buffer(dist.group.WORLD)
    for seed in range(3):
        ep_cases.check_low_latency(ep_cases.Case(seed, group.size, group.rank), buffer)
        if group.rank == 1:
            buffer = mooncake.Buffer(dist.group.WORLD)
        else:
            buffer.update_ep_member()


@pytest.mark.parametrize("transport", ranks.TRANSPORTS)
def test_a_new_buffer_meets_update_ep_member_over_gloo(transport, tmp_path):
    ranks.run(over_gloo, 2, tmp_path / "store", transport=transport)


def without_rank_0(group):
    buffer = mooncake.Buffer(group)
    if group.rank == 0:
        return None
    buffer.update_ep_member()
    active = torch.ones(3).int()
    counts = buffer.dispatch(torch.ones(1, 4), torch.tensor([[0, 1, 2]]), active, 1, 3, -1)[1]
    return buffer.transports()[0], active.tolist(), counts.tolist()


def test_an_update_goes_on_without_ranks_that_do_not_come():
    assert ranks.run(without_rank_0, 3, timeout=2.0)[1:] == [("none", [0, 1, 1], [2])] * 2


def launch(*command):
    variables = {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMPI_MCA_btl": "self,vader",
    }
    result = subprocess.run(command, capture_output=True, text=True, timeout=180, env=os.environ | variables)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("the layer matches") == 2


def test_torchrun_example():
    host, port = ranks.free_address().split(":")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", host, "--master-port", port]
    launch(*torchrun, "--nproc-per-node", "2", EXAMPLES / "torchrun_deepep.py")


@pytest.mark.skipif(not shutil.which("mpirun"), reason="mpirun is not installed")
def test_mpirun_example():
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    launch(*mpirun, sys.executable, EXAMPLES / "mpirun_mooncake.py", ranks.free_address())
