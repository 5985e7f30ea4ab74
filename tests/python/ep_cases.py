"""Seeded cases for the dispatch/combine library, and plain loops that say what each rank must get.

Every rank makes all ranks' inputs from the seed.
"""

import random

import numpy as np
import torch

from moiety.ep import RawBuffer, deepep, mooncake, permute, unpermute

TIMEOUT_US = 60_000_000


def same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.float(), expected.float())


class Case:
    def __init__(self, seed, ranks, rank, device="cpu"):
        self.random = choose = random.Random(seed)
        self.ranks, self.rank = ranks, rank
        self.hidden = choose.choice([1, 7, 128, 200, 1031, 40_000])
        self.top_k = choose.choice([1, 2, 6, 13])
        self.experts = choose.choice([1, ranks, 3 * ranks + 1, 4 * ranks])
        self.local = -(-self.experts // ranks)
        self.max_tokens = choose.choice([1, 5, 9])
        self.dtype = choose.choice([torch.bfloat16, torch.float16, torch.float32])
        self.counts = [
            choose.choice([0, self.max_tokens, choose.randint(0, self.max_tokens)]) for _ in range(ranks)
        ]
        noise = torch.Generator().manual_seed(seed)
        self.x = [torch.randn(n, self.hidden, generator=noise).to(self.dtype) for n in self.counts]
        for x in self.x:
            x[:, ::3] *= 2**-13  # For FP8's subnormal codes.
        self.ids = [torch.randint(-1, self.experts, (n, self.top_k), generator=noise) for n in self.counts]
        # Powers of two, so that a fused multiply-add rounds as the plain loop does.
        self.weights = [2.0 ** torch.randint(-2, 2, (n, self.top_k), generator=noise) for n in self.counts]
        for tensors in (self.x, self.ids, self.weights):
            tensors[:] = [tensor.to(device) for tensor in tensors]

    def tokens_where(self, test):
        """(source rank, token), in the order in which they must arrive."""
        return [
            (s, t)
            for s in range(self.ranks)
            for t, ids in enumerate(self.ids[s].tolist())
            if any(map(test, ids))
        ]

    def stack(self, arrays, tokens):
        return torch.cat([arrays[0][:0], *(arrays[source][token : token + 1] for source, token in tokens)])

    def expert(self, number, rows):
        return (rows.float() * (1 + number / 8)).to(self.dtype)

    def weighted_sum(self, inputs):
        total = torch.zeros(len(inputs), self.hidden)
        for token, ids in enumerate(self.ids[self.rank].tolist()):
            for slot, expert in enumerate(ids):
                if expert >= 0:
                    total[token] += (
                        self.weights[self.rank][token, slot] * self.expert(expert, inputs[token]).float()
                    )
        return total.to(self.dtype)


def quantized(x, round_scale):
    codes, scales = [], []
    for group in x.float().split(128, dim=1):
        amax = group.abs().amax(1, keepdim=True).clamp(min=1e-4)
        scale = amax * np.float32(1 / 448)
        if round_scale:
            fraction = scale.frexp().mantissa
            scale = scale.where(fraction == 0.5, scale / fraction)
        codes.append(
            (group * (1 / scale if round_scale else torch.full_like(amax, 448) / amax)).to(
                torch.float8_e4m3fn
            )
        )
        scales.append(scale)
    return torch.cat(codes, 1), torch.cat(scales, 1)


def dequantized(codes, scales, dtype):
    return (codes.float() * scales.repeat_interleave(128, 1)[:, : codes.shape[1]]).to(dtype)


def finish(mode, event, hook=None):
    assert (hook is not None) == (mode == "return_recv_hook")
    if mode == "async_finish":
        event.current_stream_wait()
    if hook:
        hook()


def check_low_latency(case, buffer):
    me, ranks = case.rank, case.ranks
    is_deepep = isinstance(buffer, deepep.Buffer)
    is_joinable = isinstance(buffer, mooncake.JoinableBuffer)
    fp8 = case.random.choice([None, "plain", *["round", "ue8m0"][: 2 if is_deepep else is_joinable]])
    zero_copy = case.random.random() < 0.5
    mode = case.random.choice([None, "async_finish", "return_recv_hook"])
    options, x, ids, active = (
        {mode: True} if mode else {},
        case.x[me].clone(),
        case.ids[me],
        torch.ones(128).int(),
    )
    totals = torch.ones(case.local).int()
    if is_joinable:
        sent = buffer.dispatch(
            x, ids, case.max_tokens, None, totals, None, bool(fp8), fp8 == "round", **options
        )
    elif is_deepep:
        scaling = {
            "use_fp8": bool(fp8),
            "round_scale": fp8 in ("round", "ue8m0"),
            "use_ue8m0": fp8 == "ue8m0",
        }
        sent = buffer.low_latency_dispatch(
            x, ids, case.max_tokens, case.experts, totals, **scaling, **options
        )
    else:
        sent = buffer.dispatch(
            x,
            ids,
            active,
            case.max_tokens,
            case.experts,
            TIMEOUT_US,
            bool(fp8),
            topk_weights=case.weights[me],
            **options,
        )
    x.zero_()  # The send is over when the call returns.
    received, counts, handle, event, hook = sent
    finish(mode, event, hook)
    assert not (is_deepep or is_joinable) or torch.equal(totals, counts + 1)

    rows, scales = received if fp8 else (received, None)
    block = ranks * case.max_tokens
    assert rows.shape == (case.local, block, case.hidden)
    assert handle[2:] == (case.max_tokens, case.hidden, case.experts)[: 2 if is_joinable else 3]
    if fp8 and block > 1 and scales.shape[2] > 1:
        assert scales.stride()[1:] == (1, block)
    if fp8 == "ue8m0":
        exponents = torch.tensor(np.ascontiguousarray(scales.cpu().numpy()).view(np.uint8))
        scales = torch.exp2(exponents[..., : -(-case.hidden // 128)].double() - 127).float()
    lend = buffer.get_next_low_latency_combine_buffer if is_deepep else buffer.get_next_combine_buffer
    results = lend(handle) if zero_copy else torch.empty(rows.shape, dtype=case.dtype)
    for local in range(case.local):
        expert = me * case.local + local
        tokens = case.tokens_where(lambda id, expert=expert: id == expert)
        count, expected = len(tokens), case.stack(case.x, tokens)
        assert counts[local] == count
        assert handle[0][local, :count].tolist() == [token for _, token in tokens]
        for source, packed in enumerate(handle[1][local].tolist()):
            assert divmod(packed, 2**32) == (
                sum(s < source for s, _ in tokens),
                sum(s == source for s, _ in tokens),
            )
        got = rows[local, :count]
        if fp8:
            codes, expected_scales = quantized(expected, fp8 != "plain")
            same(got, codes)
            same(scales[local, :count], expected_scales)
            got = dequantized(got, scales[local, :count], case.dtype)
        else:
            same(got, expected)
        results[local, :count] = case.expert(expert, got)

    inputs = dequantized(*quantized(case.x[me], fp8 != "plain"), case.dtype) if fp8 else case.x[me]
    for out in [None] if zero_copy else [None, torch.empty_like(inputs)]:  # A handle serves several combines.
        given = (None if zero_copy else results, ids, case.weights[me])
        if is_deepep or is_joinable:
            combine = buffer.combine if is_joinable else buffer.low_latency_combine
            y, event, hook = combine(*given, handle, zero_copy=zero_copy, out=out, **options)
        else:
            y, event, hook = buffer.combine(*given, active, TIMEOUT_US, handle, zero_copy, out=out, **options)
        finish(mode, event, hook)
        same(y, case.weighted_sum(inputs))
        assert out is None or y is out
    assert active.all()


def check_normal(case, buffer, node_ranks=8):
    me, ranks, local = case.rank, case.ranks, case.local
    mode = case.random.choice([None, "async_finish"])
    options = {
        "async_finish": bool(mode),
        "previous_event": buffer.capture(),
        "allocate_on_comm_stream": bool(mode),
    }
    worst, alignment = case.random.choice([0, ranks * case.max_tokens]), case.random.choice([1, 4])
    per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
        case.ids[me], case.experts, **options
    )
    finish(mode, event)
    goes_to = [[any(id // local == r for id in ids) for r in range(ranks)] for ids in case.ids[me].tolist()]
    assert in_rank.tolist() == goes_to
    assert per_rank.tolist() == [sum(row[r] for row in goes_to) for r in range(ranks)]
    assert per_expert.tolist() == [(case.ids[me] == e).sum() for e in range(case.experts)]
    nodes = [range(first, first + node_ranks) for first in range(0, ranks, node_ranks)]
    if len(nodes) == 1:
        assert per_node is None
    else:
        assert per_node.dtype == torch.int32
        assert per_node.tolist() == [sum(any(row[n.start : n.stop]) for row in goes_to) for n in nodes]

    layout = {
        "num_tokens_per_rdma_rank": per_node,
        "num_tokens_per_rank": per_rank,
        "is_token_in_rank": in_rank,
        "num_tokens_per_expert": per_expert,
    }
    routing = {"topk_idx": case.ids[me], "topk_weights": case.weights[me]}
    rows, ids, weights, counts, handle, event = buffer.dispatch(
        case.x[me], **layout, **routing, expert_alignment=alignment, num_worst_tokens=worst, **options
    )
    # A second one in flight, of FP8 rows with column-major scales, and without the routing.
    codes, scales = quantized(case.x[me], False)
    (got_codes, got_scales), no_ids, _, plain_counts, _, second = buffer.dispatch(
        (codes, scales.T.contiguous().T), **layout, **options
    )
    finish(mode, event)
    finish(mode, second)
    tokens = case.tokens_where(lambda id: id // local == me)
    count, all_ids = len(tokens), case.stack(case.ids, tokens)
    assert len(rows) == (worst or count)
    same(rows[:count], case.stack(case.x, tokens))
    same(ids[:count], torch.where(all_ids // local == me, all_ids - me * local, -1))
    assert (ids[count:] == -1).all()
    same(weights[:count], torch.where(ids[:count] >= 0, case.stack(case.weights, tokens), 0))
    assert (no_ids, plain_counts) == (None, [(ids == e).sum() for e in range(local)])
    assert counts == ([] if worst else [-(-n // alignment) * alignment for n in plain_counts])
    assert handle[0][:, me].tolist() == [sum(s <= source for s, _ in tokens) for source in range(ranks)]
    assert len(handle) == (6 if per_node is None else 10)
    assert per_node is None or torch.equal(handle[-4], handle[0][:, me])
    for got, expected in zip((got_codes, got_scales), quantized(rows[:count], False), strict=True):
        same(got, expected)

    again, *nothing, event = buffer.dispatch(-case.x[me], handle=handle, **options)
    finish(mode, event)
    same(again, -rows)
    assert nothing == [None] * 4

    biases = (case.x[me], -2 * case.x[me])[: case.random.randint(0, 2)]
    y, weight_sums, event = buffer.combine(case.expert(me, rows), handle, weights, biases or None, **options)
    finish(mode, event)
    total = torch.zeros(case.x[me].shape)
    for rank in range(ranks):
        total += in_rank[:, rank, None] * case.expert(rank, case.x[me]).float()
    same(y, sum((bias.float() for bias in biases), total).to(case.dtype))
    same(weight_sums, torch.where(case.ids[me] >= 0, case.weights[me], 0))


def check_raw(case, group):
    me, size = case.rank, case.hidden * case.x[0].itemsize
    # An odd row size on the way out: each row has a byte in front that names its source.
    buffer = RawBuffer(group, case.experts, case.max_tokens * case.top_k, size + 1, size)
    packed = [
        torch.from_numpy(
            np.insert(x.view(torch.int16).numpy().view(np.uint8).reshape(-1, size), 0, s, axis=1)
        )
        for s, x in enumerate(case.x)
    ]
    for _ in range(2):
        _, per_expert, positions = permute(
            packed[me], case.ids[me], case.experts, torch.from_numpy(buffer.send_rows)
        )
        counts = buffer.dispatch(per_expert)
        buffer.send_rows[:] = 0
        first = 0
        for local in range(case.local):
            expert = me * case.local + local
            slots = [(s, int(t)) for s in range(case.ranks) for t in torch.where(case.ids[s] == expert)[0]]
            assert counts[local].tolist() == [
                sum(s == source for s, _ in slots) for source in range(case.ranks)
            ]
            same(
                torch.from_numpy(buffer.received_rows[first : first + len(slots)]), case.stack(packed, slots)
            )
            results = torch.from_numpy(buffer.send_results).view(case.dtype)
            results[first : first + len(slots)] = case.expert(expert, case.stack(case.x, slots))
            first += len(slots)
        buffer.combine()
        results = torch.from_numpy(buffer.received_results).view(case.dtype)
        same(unpermute(results, positions, case.weights[me]), case.weighted_sum(case.x[me]))
        by_slot = case.expert(case.ids[me][..., None], case.x[me][:, None]) * (case.ids[me] >= 0)[..., None]
        same(unpermute(results, positions), by_slot)


def check_raw_layouts(case, group, uses_arrays=True):
    """Rows of two sizes, in the caller's tensors or the buffer's arrays, with gaps and in another order."""
    me, ranks, local = case.rank, case.ranks, case.local
    block = case.max_tokens * case.top_k
    buffer = RawBuffer(group, case.experts, case.experts * block, 4 * case.hidden + 3)
    starts = torch.arange(case.experts).flip(0) * block
    for width, own_tensors in ((case.hidden, True), (1, not uses_arrays), (-(-case.hidden // 2), True)):
        x = [rows[:, :width].float() for rows in case.x]

        def rows_for(source, expert, x=x):
            return x[source][torch.where(case.ids[source] == expert)[0]]

        def tensor(array, rows, own_tensors=own_tensors, width=width):
            given = (
                torch.empty(rows, width)
                if own_tensors
                else torch.from_numpy(buffer.narrowed(array, 4 * width))
            )
            return given.view(torch.float32).fill_(7)

        def arguments(rows, out, own_tensors=own_tensors, width=width):
            return {"rows": rows, "out": out} if own_tensors else {"row_bytes": 4 * width}

        by_source = case.random.choice([True, False])
        places = torch.arange(local * ranks).view(local, ranks) * block
        sent, received = (
            tensor(buffer.send_rows, case.experts * block),
            tensor(buffer.received_rows, local * ranks * block),
        )
        per_expert = torch.tensor([len(rows_for(me, expert)) for expert in range(case.experts)])
        for expert in range(case.experts):
            sent[starts[expert] :][: per_expert[expert]] = rows_for(me, expert)
        counts = buffer.dispatch(
            per_expert,
            starts=starts,
            out_starts=places if by_source else places[:, 0],
            **arguments(sent, received),
        )
        expected = torch.full_like(received, 7)
        for expert in range(local):
            first = places[expert, 0]
            for source in range(ranks):
                rows = rows_for(source, me * local + expert)
                first = places[expert, source] if by_source else first
                expected[first:][: len(rows)] = rows
                assert counts[expert, source] == len(rows)
                first = first + len(rows)
        same(received, expected)

        results, returned = (
            tensor(buffer.send_results, len(received)),
            tensor(buffer.received_results, len(sent)),
        )
        results[:] = 14 - received
        buffer.combine(**arguments(results, returned))
        same(returned, 14 - sent)
    buffer.destroy()
