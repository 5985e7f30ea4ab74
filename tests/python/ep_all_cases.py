"""The seeded cases on every kind of buffer. As a script, this is one rank of the test across hosts."""

import sys

import torch

import ranks
from ep_cases import Case, check_low_latency, check_normal, check_raw, check_raw_layouts
from ep_v2_cases import check_v2
from moiety.ep import Rendezvous, deepep, mooncake


def check_joinable(case, store):
    """Every rank has as many experts, and there is room for a rank that never comes."""
    case.experts = case.local * case.ranks
    buffer = mooncake.Buffer.create_elastic(rank=case.rank, tcp_store_group=store)
    buffer.update_memory_buffers(case.ranks + 1, case.local, 1)
    buffer.connect_ranks(range(case.ranks))
    for _ in range(3):
        check_low_latency(case, buffer)


def check_all(group, seeds, store=None, node_ranks=8):
    """Returns the transports. The buffers live side by side, and each serves every shape."""
    low_latency, both = mooncake.Buffer(group), deepep.Buffer(group)
    elastic = [deepep.ElasticBuffer(group), mooncake.ElasticBuffer(group)]
    elastic.append(deepep.ElasticBuffer(group, allow_multiple_reduction=False))
    assert elastic[0].get_physical_domain_size() == (
        -(-group.size // node_ranks),
        min(group.size, node_ranks),
    )

    def case(seed):
        return Case(seed, group.size, group.rank)

    for seed in seeds:
        try:
            check_low_latency(case(seed), low_latency)
            check_low_latency(case(seed + 1000), both)
            check_normal(case(seed + 2000), both, node_ranks)
            check_v2(case(seed + 4000), elastic[seed % 3])
            if seed % 3 == 0:
                check_raw(case(seed + 3000), group)
            if seed % 4 == 0:
                check_raw_layouts(case(seed + 5000), group)
            if store and seed == seeds[0]:
                check_joinable(case(seed + 6000), ranks.store_at(store) if isinstance(store, int) else store)
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    return both.transports()


if __name__ == "__main__":
    torch.set_num_threads(1)
    address, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    host, port = address.split(":")
    store = torch.distributed.TCPStore(
        host, int(port) + 1, is_master=rank == size - 1, wait_for_workers=False
    )
    print(*check_all(Rendezvous(address, rank, size), range(9), store, size // 2), sep=",")
