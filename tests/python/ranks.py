"""Running a function on several ranks, each a real process."""

import multiprocessing
import multiprocessing.connection
import os
import socket
import traceback

from moiety.ep import Rendezvous

# Forked from a server that has imported torch and started no threads, so a rank starts in milliseconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "moiety.ep.deepep", "moiety.ep.mooncake", "pytest"])
TRANSPORTS = ["auto", "ucx"]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def tcp_store():
    """A TCPStore that listens on loopback alone. Ranks reach it with `store_at(store.port)`."""
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def store_at(port):
    from torch.distributed import TCPStore

    return TCPStore("127.0.0.1", port)


def _serve(pipe, transport, function, arguments):
    import torch

    torch.set_num_threads(1)
    os.environ.update(MOIETY_TRANSPORT=transport, UCX_NET_DEVICES="lo", GLOO_SOCKET_IFNAME="lo")
    try:
        pipe.send(
            ("result", function(*(pipe if argument is Rank.PIPE else argument for argument in arguments)))
        )
    except BaseException:
        pipe.send(("error", traceback.format_exc()))


class Rank:
    PIPE = Ellipsis
    """As an argument, stands for the rank's end of `self.pipe`."""

    def __init__(self, transport, function, *arguments):
        self.pipe, theirs = _CONTEXT.Pipe()
        self.process = _CONTEXT.Process(
            target=_serve, args=(theirs, transport, function, arguments), daemon=True
        )
        self.process.start()
        theirs.close()

    def receive(self):
        assert self.pipe.poll(120), "a rank hangs"
        kind, value = self.pipe.recv()
        assert kind != "error", value
        return value

    def end(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def run(function, size, *arguments, transport="auto", timeout=60.0):
    """Returns function(group, *arguments) of each rank."""
    address = free_address()
    ranks = [
        Rank(transport, function, Rendezvous(address, rank, size, timeout), *arguments)
        for rank in range(size)
    ]
    try:
        results, waiting = {}, {rank.pipe: rank for rank in ranks}
        while waiting:  # In any order, so that the first error shows and not the waits that follow from it.
            ready = multiprocessing.connection.wait(waiting, 120)
            assert ready, "a rank hangs"
            results[waiting[ready[0]]] = waiting[ready[0]].receive()
            del waiting[ready[0]]
        return [results[rank] for rank in ranks]
    finally:
        for rank in ranks:
            rank.end()
