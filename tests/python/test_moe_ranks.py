"""`moiety.MoE` on several ranks. Each imports this file, so it leaves transformers out."""

import os
import signal
import time

import numpy as np
import pytest
import torch

import moiety
import ranks
from moiety import MoE
from plain_moe import HIDDEN, TOP_K, error, noise, plain_layer, tensors


def own_tokens(rank):
    return noise(rank, rank * 5 % 7, HIDDEN)  # Rank 0 has none.


def all_to_all(group, options):
    layers = [MoE(**tensors(biases=biases), top_k=TOP_K, group=group, **options) for biases in (True, False)]
    x = own_tokens(group.rank)
    out = layers[0](x)
    halves = [layers[0].begin(x[:2]), layers[0].begin(x[2:])]
    for half in range(2):
        halves[half] = layers[1].begin(halves[half].finish())
    assert torch.equal(torch.cat([half.finish() for half in halves]), layers[1](out))
    return out.numpy(), layers[0].weight_bytes


@pytest.mark.parametrize(
    ("size", "transport", "options"),
    [(4, "auto", {}), (7, "auto", {"dispatch_dtype": "fp8"}), (3, "ucx", {"dispatch_dtype": "int8"})],
)
def test_expert_parallelism_keeps_the_bits_of_one_rank(size, transport, options):
    alone = MoE(**tensors(), top_k=TOP_K, **options)
    for rank, (out, weight_bytes) in enumerate(ranks.run(all_to_all, size, options, transport=transport)):
        assert np.array_equal(out, alone(own_tokens(rank)).numpy())
        assert weight_bytes < 0.5 * alone.weight_bytes


def test_tensor_and_hybrid_parallelism_have_the_bits_of_their_slices():
    tensor = ranks.run(all_to_all, 2, {"expert_parallel_size": 1, "dtype": "float32"})
    hybrid = ranks.run(all_to_all, 4, {"expert_parallel_size": 2, "dtype": "float32"})
    assert np.array_equal(tensor[1][0], hybrid[1][0])
    for rank in (1, 2, 3):
        assert error(torch.from_numpy(hybrid[rank][0]), plain_layer(own_tokens(rank), tensors())) < 1e-5


def all_reduce(group, sets):
    layer = MoE(
        **tensors(),
        top_k=TOP_K,
        group=group,
        mode="all_reduce",
        expert_parallel_size=sets,
        dtype="float32",
        max_tokens=8,
    )
    x = noise(1, 11, HIDDEN)
    out = layer(x, residual=x)
    halves = [layer.begin(half, residual=half) for half in (x[:2], x[2:10])]
    assert torch.equal(torch.cat([half.finish() for half in halves]), out[:10])
    return out.numpy(), layer(x, residual=x, reduce=False).numpy()


@pytest.mark.parametrize(("size", "sets", "transport"), [(3, None, "auto"), (3, 1, "ucx"), (4, 2, "auto")])
def test_local_experts_and_one_all_reduce(size, sets, transport):
    sums, parts = zip(*ranks.run(all_reduce, size, sets, transport=transport), strict=True)
    x = noise(1, 11, HIDDEN)
    assert error(torch.from_numpy(sums[0]), plain_layer(x, tensors()) + x) < 1e-5
    assert all(np.array_equal(each, sum(parts)) for each in sums)


def disagree_and_leave(group):
    with pytest.raises(moiety.InvalidArgumentError, match=r"rank . has hidden 70, 1 of 6"):
        MoE(**tensors(), top_k=1 + group.rank, group=group)
    layer = MoE(**tensors(), top_k=TOP_K, group=group, timeout=0.3, max_tokens=4)
    with pytest.raises(moiety.InvalidArgumentError, match="max_tokens = 4"):
        layer(noise(1, 5, HIDDEN))
    with pytest.raises(moiety.InvalidArgumentError, match="reduce"):
        layer(noise(1, 1, HIDDEN), reduce=False)
    if group.rank == 1:
        return time.sleep(1.5)
    for words in ("rank 1 was lost", "out of step"):
        with pytest.raises(moiety.RankError, match=words):
            layer(noise(1, 1, HIDDEN))
    return None


def test_ranks_that_disagree_or_fall_silent_give_errors():
    ranks.run(disagree_and_leave, 2)


def bring_other_tokens(group):
    layer = MoE(**tensors(), top_k=TOP_K, group=group, mode="all_reduce", timeout=5)
    with pytest.raises(moiety.RankError, match="another number of tokens"):
        layer(noise(1, 4 + 2 * group.rank, HIDDEN))


@pytest.mark.parametrize("transport", ranks.TRANSPORTS)
def test_an_all_reduce_of_unequal_batches_is_an_error(transport):
    ranks.run(bring_other_tokens, 2, transport=transport)


def drop_in_a_fork(_):
    layers = [MoE(**tensors(), top_k=TOP_K, threads=3)]
    expected = layers[0](own_tokens(1))
    if (child := os.fork()) == 0:
        signal.alarm(20)
        layers[0] = MoE(**tensors(), top_k=TOP_K, threads=3)
        os._exit(0 if torch.equal(layers[0](own_tokens(1)), expected) else 1)
    return os.waitpid(child, 0)[1]


def test_a_forked_child_can_drop_a_layer_and_make_its_own():
    assert ranks.run(drop_in_a_fork, 1) == [0]
