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
from moiety.ep import _base, deepep, mooncake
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


def seeded_cases(group, seeds, variables):
    os.environ.update(variables)
    gpus.stand_in()
    low_latency, both, elastic = mooncake.Buffer(group), deepep.Buffer(group), deepep.ElasticBuffer(group)
    for seed in seeds:
        cases = [ep_cases.Case(seed + 1000 * i, group.size, group.rank, gpus.DEVICE) for i in range(4)]
        with torch.device(gpus.DEVICE):
            ep_cases.check_low_latency(cases[0], low_latency)
            ep_cases.check_low_latency(cases[1], both)
            ep_cases.check_normal(cases[2], both)
            ep_v2_cases.check_v2(cases[3], elastic)
            if seed % 4 == 0:
                ep_cases.check_raw_layouts(cases[3], group, uses_arrays=False)
    return both._gpu_buffer is not None


@pytest.mark.parametrize(
    ("size", "variables"),
    [(1, {}), (2, {}), (3, {}), (2, {"MOIETY_TRANSPORT": "ucx"}), (2, {"MOIETY_EMULATED_NO_EXPORT": "1"})],
    ids=str,
)
def test_buffers_pass_the_cpus_cases(size, variables):
    gpus.skip_without_ucx(variables.get("MOIETY_TRANSPORT"))
    is_without_export = "MOIETY_EMULATED_NO_EXPORT" in variables
    if is_without_export and gpus.IS_REAL:
        pytest.skip("only the emulator can refuse to export memory")
    seeds = range(100 * size, 100 * size + (2 if is_without_export else 12))
    assert ranks.run(seeded_cases, size, seeds, variables) == [not variables] * size


def prefill(group):
    """A rank of eight gets all their 4,096 tokens. The rows are narrow, so the least size is set aside."""
    gpus.stand_in()
    _base._LEAST_GPU_MESSAGE_BYTES = 0
    buffer = deepep.Buffer(group, deepep.Config().get_nvl_buffer_size_hint(2 * 512, 8))
    x, ids = on_gpu(noise(0, 2, 512).bfloat16()), on_gpu(torch.tensor([list(range(8))] * 2))
    _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, 8)
    rows, _, weights, _, handle, _ = buffer.dispatch(
        x, None, None, None, in_rank, per_expert, ids, ids.float(), num_worst_tokens=8 * 4096
    )
    assert torch.equal(buffer.combine(rows, handle, weights)[0], x)


def test_the_size_hint_has_room_for_a_prefill():
    ranks.run(prefill, 1)


def raw_round_trips(group):
    gpus.stand_in()
    buffer, active = moiety.ep.RawBuffer(group, 4, 6, 12), on_gpu(torch.ones(2, dtype=torch.int32))
    x, sizes = on_gpu(noise(group.rank, 6, 3)), on_gpu(torch.tensor([1, 2, 0, 3]))
    received, y = on_gpu(torch.zeros(12, 3)), on_gpu(torch.zeros(6, 3))

    def round_trip(timeout_us=60_000_000, out=received):
        counts = buffer.dispatch(sizes, active, timeout_us, rows=x, out=out)
        buffer.combine(active, timeout_us, rows=out, out=y)
        return counts

    with pytest.raises(moiety.InvalidArgumentError, match="did not fit"):
        buffer.dispatch(sizes, rows=x, out=received[:5]).tolist()
        round_trip()
    assert round_trip().tolist() == [[[1, 1], [2, 2]], [[0, 0], [3, 3]]][group.rank]
    counts, replay = gpus.captured(lambda: round_trip(1_000_000))
    for each in ([6, 0, 0, 0], [1, 1, 2, 2]):
        x.mul_(-1.5), sizes.copy_(torch.tensor(each))
        replay()
        assert torch.equal(y, x) and counts[:, 0].tolist() == each[2 * group.rank :][:2]
    if group.rank == 0:  # The other rank ends now.
        replay()
        assert torch.equal(y[:2], x[:2]) and not y[2:].any() and active.tolist() == [1, 0]


def test_raw_rows_replay_in_a_graph_with_other_counts_and_outlive_a_peer():
    ranks.run(raw_round_trips, 2)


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
