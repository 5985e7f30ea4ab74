"""`route`, `MoE` and the Buffers on CUDA tensors. Every rank is a process of its own."""

import os
import signal

import pytest
import torch

import ep_cases
import ep_recovery
import ep_v2_cases
import gpus
import moiety
import ranks
from moiety.ep import deepep, mooncake
from plain_moe import EXPERTS, HIDDEN, TOP_K, error, noise, plain_layer, plain_route, tensors

pytestmark = pytest.mark.usefixtures("gpu")


def on_gpu(tensor):
    return tensor.to(gpus.DEVICE)


def routes(group):
    gpus.stand_in()
    logits = noise(0, 2, 3, 96).bfloat16()
    for scoring in ("softmax", "sigmoid", "sqrtsoftplus"):
        for bias in (None, noise(1, 96) - 2):
            options = {
                "scoring": scoring,
                "num_groups": 48,
                "top_groups": 20,
                "renormalize": bias is None,
                "scale": 2.5,
            }
            weights, ids = moiety.route(
                on_gpu(logits), 35, bias=None if bias is None else on_gpu(bias), **options
            )
            torch.testing.assert_close(
                (weights.cpu(), ids.cpu()), plain_route(logits.float(), 35, bias=bias, **options)
            )
    table, token_ids = torch.tensor([[0, 1], [3, 9]]), torch.tensor([1, 2, 2**32])
    _, ids = moiety.route(on_gpu(noise(0, 3, 4)), 2, hash_table=on_gpu(table), token_ids=on_gpu(token_ids))
    assert ids.tolist() == [[3, -1], [-1, -1], [-1, -1]]


def test_route():
    ranks.run(routes, 1)


def layers(group, mode):
    gpus.stand_in()
    weights = tensors()
    layer = moiety.MoE(
        **{name: on_gpu(each) for name, each in weights.items()},
        top_k=TOP_K,
        dtype="float32",
        group=group,
        mode=mode,
        max_tokens=32,
    )
    x = noise(group.rank if mode == "all_to_all" else 0, 19, HIDDEN)
    expected = plain_layer(x, weights)
    assert error(layer(on_gpu(x), residual=on_gpu(x)).cpu(), expected + x) < 1e-5
    pending = [layer.begin(on_gpu(half)) for half in x.split(10)]
    result = torch.cat([each.finish() for each in pending]).cpu()
    assert error(result, expected) < 1e-5
    rows = on_gpu(x.clone())
    layer(rows, routing=layer.route(rows), out=rows)
    assert torch.equal(rows.cpu(), result)
    return result.tolist()


def test_moe_layer():
    (alone,) = ranks.run(layers, 1, "all_to_all")
    assert ranks.run(layers, 2, "all_to_all")[0] == alone
    ranks.run(layers, 2, "all_reduce")


def large_batch(group):
    gpus.stand_in()
    layer, x = (
        moiety.MoE(**tensors(), top_k=TOP_K, device="cuda", max_tokens=10_000),
        on_gpu(noise(0, 10_000, HIDDEN)),
    )
    assert torch.equal(layer(x)[::500], layer(x[::500]))


def test_a_batch_beyond_the_emulators_scratch_has_the_same_bits():
    ranks.run(large_batch, 1)


def layer_in_a_graph(group):
    gpus.stand_in()
    layer = moiety.MoE(**tensors(), top_k=TOP_K, device="cuda", quantization="fp8")
    x, weights = on_gpu(noise(0, 5, HIDDEN).bfloat16()), on_gpu(noise(1, 5, TOP_K))
    ids = on_gpu(torch.tensor([[0, 1, EXPERTS]] * 5, dtype=torch.int32))
    first = layer(x, routing=(weights, ids))
    assert torch.equal(first, layer(x, routing=(weights, ids.where(ids < EXPERTS, -1))))
    out, replay = gpus.captured(lambda: layer(x, routing=(weights, ids)))
    x.neg_()
    replay()
    assert torch.equal(out, layer(x, routing=(weights, ids))) and not torch.equal(out, first)
    with pytest.raises(moiety.InvalidArgumentError, match="must be on cuda:0"):
        layer(noise(0, 5, HIDDEN).numpy())

    # Without a router, on int8 tensors. A replay must still find the seed that the capture had.
    codes, scales = torch.ones(EXPERTS, 8, 8, dtype=torch.int8), torch.arange(EXPERTS) / 8
    given = {"up": codes, "up_scale": scales, "down": codes, "down_scale": scales}
    layer = moiety.MoE(**{name: on_gpu(each) for name, each in given.items()}, top_k=TOP_K, dtype="float32")
    on_cpu = moiety.MoE(**{name: each.numpy() for name, each in given.items()}, top_k=TOP_K, dtype="float32")
    x, out = on_gpu(noise(0, 2, 5, 8))
    routing = moiety.SimulatedRouting("random", seed=7)
    layer(x, routing=routing)
    _, replay = gpus.captured(lambda: layer(x, routing=routing, out=out))
    layer(x, routing="random")
    replay()
    assert error(out.cpu(), torch.from_numpy(on_cpu(x.cpu().numpy(), routing=routing))) < 1e-5


def test_moe_layer_in_a_graph():
    ranks.run(layer_in_a_graph, 1)


def seeded_cases(group, seeds):
    gpus.stand_in()
    low_latency, both, elastic = mooncake.Buffer(group), deepep.Buffer(group), deepep.ElasticBuffer(group)
    for seed in seeds:
        cases = [ep_cases.Case(seed + 1000 * i, group.size, group.rank, gpus.DEVICE) for i in range(4)]
        with torch.device(gpus.DEVICE):
            ep_cases.check_low_latency(cases[0], low_latency)
            ep_cases.check_low_latency(cases[1], both)
            ep_cases.check_normal(cases[2], both)
            ep_v2_cases.check_v2(cases[3], elastic)
    return both._gpu_buffer is not None


@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (2, "auto"), (3, "auto"), (2, "ucx")])
def test_buffers_pass_the_cpus_cases(size, transport):
    gpus.skip_without_ucx(transport)
    in_place = ranks.run(seeded_cases, size, range(100 * size, 100 * size + 12), transport=transport)
    assert in_place == [transport == "auto"] * size


def recovers(group, port):
    gpus.stand_in()
    ep_recovery.recovers(group, port, gpus.DEVICE)


def test_ranks_that_clean_their_masks_are_in_step_again():
    store = ranks.tcp_store()
    ranks.run(recovers, 3, store.port)


def round_trips(group):
    gpus.stand_in()
    buffer, active = mooncake.Buffer(group), on_gpu(torch.ones(2, dtype=torch.int32))
    x, ids = on_gpu(noise(group.rank, 4, 200)), on_gpu(torch.tensor([[0, 3]] * 4))
    weights = on_gpu(torch.tensor([[1.0, 2.0]] * 4))
    kept = []  # torch keeps a graph's tensors by itself, but the emulator cannot.

    def round_trip(timeout_us=2_000_000):
        rows, _, handle, event, _ = buffer.dispatch(
            x, ids, active, 4, 4, timeout_us, use_fp8=False, async_finish=True
        )
        event.current_stream_wait()
        out, _, hook = buffer.combine(rows, ids, weights, active, timeout_us, handle, return_recv_hook=True)
        hook()
        kept.append((rows, handle))
        return out

    assert torch.equal(round_trip(60_000_000), x + 2 * x)
    out, replay = gpus.captured(round_trip)
    for _ in range(3):
        x.mul_(-1.5)
        replay()
        assert torch.equal(out, x + 2 * x)
    if group.rank == 1:
        return True
    # The other rank ends now, and its memory stays mapped here.
    for _ in range(2):
        replay()
        assert torch.equal(out, x) and active.tolist() == [1, 0]
    return True


def test_low_latency_calls_replay_in_a_graph_and_outlive_a_peer():
    assert ranks.run(round_trips, 2) == [True, True]


def faults(group):
    gpus.stand_in()
    buffer = deepep.Buffer(group, timeout=5)
    x, ids = on_gpu(noise(0, 2, 8)), on_gpu(torch.tensor([[0], [1]]))

    def dispatch(experts=2):
        counts = buffer.low_latency_dispatch(x, ids, 2, experts, use_fp8=False)[1].tolist()
        buffer.low_latency_query_mask_buffer(on_gpu(torch.zeros(2, dtype=torch.int32)))
        return counts

    with pytest.raises(moiety.InvalidArgumentError, match="the ranks disagree"):
        dispatch(experts=2 + group.rank)
    assert dispatch() == [2]
    if group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(moiety.RankError, match="rank 1 was silent"):
        dispatch()


def test_faults_on_the_stream_are_raised_by_a_later_call():
    address = ranks.free_address()
    both = [ranks.Rank("auto", faults, moiety.ep.Rendezvous(address, rank, 2)) for rank in range(2)]
    try:
        both[0].receive()
    finally:
        for rank in both:
            rank.end()
