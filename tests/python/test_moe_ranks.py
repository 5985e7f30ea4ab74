"""`moiety.MoE` on several ranks. Each imports this file, so it leaves transformers out."""

import os
import signal
import time

import numpy as np
import pytest
import torch

import moiety
import quantised_layers
import ranks
from moiety import MoE, SimulatedRouting
from moiety.ep import Rendezvous
from plain_moe import HIDDEN, TOP_K, error, noise, plain_layer, tensors


def own_tokens(rank):
    return noise(rank, rank * 5 % 7, HIDDEN)  # Rank 0 has none.


def simulated(layer, rank):
    """Runs the rank's tokens in place, with a random routing."""
    x, routing = own_tokens(rank), SimulatedRouting("random", seed=3, first_token=7 * rank)
    layer(x, routing=routing, out=x)
    return x.numpy()


def quantised(folders, rank, **settings):
    """Returns each folder's result, which the layer of its tensors must give too."""
    x, outs = noise(rank, 2 + rank, quantised_layers.HIDDEN), []
    for folder in folders:
        out = MoE(**quantised_layers.arguments(folder), **settings)(x)
        assert torch.equal(out, MoE.from_checkpoint(folder, 0, **settings)(x)), folder
        outs.append(out.numpy())
    return outs


def all_to_all(group, options, folders=()):
    layers = [MoE(**tensors(biases=biases), top_k=TOP_K, group=group, **options) for biases in (True, False)]
    x = own_tokens(group.rank)
    out = layers[0](x)
    halves = [layers[0].begin(x[:2]), layers[0].begin(x[2:])]
    for half in range(2):
        halves[half] = layers[1].begin(halves[half].finish())
    assert torch.equal(torch.cat([half.finish() for half in halves]), layers[1](out))
    routing = layers[0].route(x) if group.rank % 2 else None  # No other rank takes part.
    assert torch.equal(layers[0](x, routing=routing), out)
    others = simulated(layers[0], group.rank), quantised(folders, group.rank, group=group, **options)
    return out.numpy(), layers[0].weight_bytes, *others


@pytest.mark.parametrize(
    ("size", "transport", "options"),
    [(4, "auto", {}), (7, "auto", {"dispatch_dtype": "fp8"}), (3, "ucx", {"dispatch_dtype": "int8"})],
)
def test_expert_parallelism_keeps_the_bits_of_one_rank(size, transport, options, quantised_layer):
    alone = MoE(**tensors(), top_k=TOP_K, **options)
    folders = [quantised_layer(kind)[0] for kind in quantised_layers.kinds() if size == 3]
    results = ranks.run(all_to_all, size, options, folders, transport=transport)
    for rank, (out, weight_bytes, random, _) in enumerate(results):
        assert np.array_equal(out, alone(own_tokens(rank)).numpy())
        assert weight_bytes < 0.5 * alone.weight_bytes
        assert np.array_equal(random, simulated(alone, rank))
    assert np.array_equal(results[1][3], quantised(folders, 1, **options))


def test_tensor_and_hybrid_parallelism_have_the_bits_of_their_slices(quantised_layer):
    folders, floats = zip(*map(quantised_layer, quantised_layers.kinds()), strict=True)
    tensor = ranks.run(all_to_all, 2, {"expert_parallel_size": 1, "dtype": "float32"}, folders)
    hybrid = ranks.run(all_to_all, 4, {"expert_parallel_size": 2, "dtype": "float32"}, folders[:1])
    assert np.array_equal(tensor[1][0], hybrid[1][0])
    assert np.array_equal(tensor[1][2], hybrid[1][2])
    assert np.array_equal(tensor[1][3][0], hybrid[1][3][0])
    for rank in (1, 2, 3):
        assert error(torch.from_numpy(hybrid[rank][0]), plain_layer(own_tokens(rank), tensors())) < 1e-5
    for out, given in zip(tensor[1][3], floats, strict=True):
        assert error(torch.from_numpy(out), plain_layer(noise(1, *out.shape), given)) < 1e-5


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
    balanced, y = layer.route(x, routing="balanced"), x.clone()
    layer(y, residual=y, routing="balanced", out=y)
    assert error(y, plain_layer(x, tensors(), balanced) + x) < 1e-5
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


def outlive_a_killed_rank(group, folder):
    layer = MoE(**quantised_layers.arguments(folder), group=group, timeout=0.3)
    x = noise(1, 3, quantised_layers.HIDDEN)
    before = x.clone(), *layer.route(x)
    if group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    for words in ("rank 1 was lost", "out of step"):
        with pytest.raises(moiety.RankError, match=words):
            layer(x, routing="balanced", out=x)
    return all(map(torch.equal, (x, *layer.route(x)), before))


def test_a_killed_rank_leaves_out_and_the_router_intact(quantised_layer):
    address, folder = ranks.free_address(), quantised_layer("fp8_block")[0]
    pair = [
        ranks.Rank("auto", outlive_a_killed_rank, Rendezvous(address, rank, 2, 60.0), folder)
        for rank in range(2)
    ]
    try:
        assert pair[0].receive()
    finally:
        for rank in pair:
            rank.end()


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
