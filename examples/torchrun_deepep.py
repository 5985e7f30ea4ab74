"""An expert-parallel MoE layer on DeepEP's normal mode, checked against the same layer on one rank.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/torchrun_deepep.py
"""

import torch
import torch.distributed as dist

from moiety.ep.deepep import Buffer  # In place of: from deep_ep import Buffer

TOKENS, HIDDEN, TOP_K, LOCAL_EXPERTS = 10, 48, 2, 3


def main() -> None:
    dist.init_process_group("gloo")
    rank, experts = dist.get_rank(), LOCAL_EXPERTS * dist.get_world_size()
    torch.manual_seed(0)
    matrices = torch.randn(experts, HIDDEN, HIDDEN)
    torch.manual_seed(1 + rank)
    x = torch.randn(TOKENS, HIDDEN)
    weights, ids = torch.randn(TOKENS, experts).softmax(1).topk(TOP_K)

    buffer = Buffer(dist.group.WORLD)
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, experts)
    rows, row_ids, row_weights, _, handle, _ = buffer.dispatch(
        x,
        num_tokens_per_rank=per_rank,
        is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert,
        topk_idx=ids,
        topk_weights=weights,
    )
    results = torch.zeros_like(rows)
    for local in range(LOCAL_EXPERTS):
        row, slot = torch.where(row_ids == local)
        results[row] += row_weights[row, slot, None] * (rows[row] @ matrices[rank * LOCAL_EXPERTS + local])
    assert handle is not None
    y, _, _ = buffer.combine(results, handle)

    torch.testing.assert_close(y, torch.einsum("th,tkhd,tk->td", x, matrices[ids], weights))
    print(f"rank {rank}: {len(rows)} rows in, and the layer matches")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
