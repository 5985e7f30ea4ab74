"""An expert-parallel MoE layer on Mooncake's Buffer, with numpy alone.

mpirun -n 2 .venv/bin/python examples/mpirun_mooncake.py 127.0.0.1:29501
"""

import sys

import numpy as np

from moiety.ep import Rendezvous
from moiety.ep.mooncake import Buffer

TOKENS, HIDDEN, TOP_K, LOCAL_EXPERTS = 10, 48, 2, 3
TIMEOUT_US = 10_000_000


def main(address: str) -> None:
    group = Rendezvous.from_env(address)
    experts = LOCAL_EXPERTS * group.size
    matrices = np.random.default_rng(0).standard_normal((experts, HIDDEN, HIDDEN), np.float32)
    rng = np.random.default_rng(1 + group.rank)
    x = rng.standard_normal((TOKENS, HIDDEN), np.float32)
    ids, weights = rng.integers(experts, size=(TOKENS, TOP_K)), rng.random((TOKENS, TOP_K), np.float32)

    buffer = Buffer(group)
    active = np.ones(group.size, np.int32)
    rows, counts, handle, _, _ = buffer.dispatch(x, ids, active, TOKENS, experts, TIMEOUT_US, use_fp8=False)
    results = buffer.get_next_combine_buffer(handle)  # The other ranks will read these where they lie.
    for local, count in enumerate(counts):
        np.matmul(
            rows[local, :count], matrices[group.rank * LOCAL_EXPERTS + local], out=results[local, :count]
        )
    y, _, _ = buffer.combine(results, ids, weights, active, TIMEOUT_US, handle, zero_copy=True)

    np.testing.assert_allclose(y, np.einsum("th,tkhd,tk->td", x, matrices[ids], weights), atol=1e-4)
    print(f"rank {group.rank}: {counts.sum()} rows in, and the layer matches")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:29501")
