"""Plain loops that say what a rank must get from an ElasticBuffer, for the seeded cases of `ep_cases`."""

from itertools import accumulate

import torch

from ep_cases import quantized, same
from moiety.ep import deepep


def aligned(count, alignment):
    return -(-count // alignment) * alignment


def result(case, source, token, slot):
    """An expert's output. Its size goes by the slot, so that another order of adding gives other bits."""
    factor = 3.1 ** (slot * 5 % 13) * (-1) ** slot / 64
    return (case.x[source][token].float() * factor / 1024).to(case.dtype)


def added(rows, like):
    return sum((row.float() for row in rows), torch.zeros(like.shape[1])).to(like.dtype)


def expected_sum(case, token, biases, by_slot):
    me = case.rank
    ranks = [id // case.local for id in case.ids[me][token].tolist()]
    terms = [bias[token] for bias in biases]
    for slot, rank in enumerate(ranks):
        if rank >= 0 and by_slot:
            terms.append(result(case, me, token, slot))
        elif rank >= 0 and rank not in ranks[slot + 1 :]:
            slots = [other for other, same_rank in enumerate(ranks) if same_rank == rank]
            terms.append(added([result(case, me, token, other) for other in slots], case.x[me]))
    return added(terms, case.x[me])


def check_v2(case, buffer):
    me, ranks, local, choose = case.rank, case.ranks, case.local, case.random.choice
    is_deepep = isinstance(buffer, deepep.ElasticBuffer)
    expand, sync, is_async, fp8, weighted = (choose([True, False]) for _ in range(5))
    alignment, column_major = choose([1, 4, 128]), is_deepep and choose([True, False])
    options = {"async_with_compute_stream": is_async}
    if is_deepep:
        options["previous_event"] = buffer.capture()
    layout = {"do_expand": expand, **({"use_tma_aligned_col_major_sf": column_major} if is_deepep else {})}
    totals = torch.ones(local).int()
    for ids in case.ids if expand and not sync else []:  # DeepEP's worst case has no expert twice in a token.
        ids[(ids[:, :, None] == ids[:, None]).tril(-1).any(2)] = -1

    def sent(x):
        return quantized(x, False) if fp8 else (x,)

    def wait(outputs):
        with outputs[-1](release_handle=True):
            assert (outputs[-1].event is not None) == is_async
        assert outputs[-1].event is None
        return outputs[:-1]

    def dispatch(x, **arguments):
        rows, *others = wait(buffer.dispatch(sent(x) if fp8 else x, **arguments, **layout, **options))
        return rows if fp8 else (rows,), *others

    parts, ids, weights, handle = dispatch(
        case.x[me],
        topk_idx=case.ids[me],
        topk_weights=case.weights[me] if weighted else None,
        num_experts=case.experts,
        num_max_tokens_per_rank=case.max_tokens,
        expert_alignment=alignment,
        do_cpu_sync=sync,
        **({"cumulative_local_expert_recv_stats": totals} if is_deepep else {}),
    )

    tokens = case.tokens_where(lambda id: id // local == me)
    all_ids = case.stack(case.ids, tokens)
    local_ids = torch.where(all_ids // local == me, all_ids - me * local, -1)
    counts = [int((local_ids == expert).sum()) for expert in range(local)]
    padded = [aligned(count, alignment) for count in counts]
    starts = [0, *accumulate(padded)]
    # The row of each (received token, slot), and the (source, token, slot) of each row.
    places, slots = torch.full(local_ids.shape, -1), {}
    for expert in range(local if expand else 0):
        for row, (index, slot) in enumerate((local_ids == expert).nonzero().tolist(), starts[expert]):
            places[index, slot], slots[row] = row, (*tokens[index], slot)

    count, most = len(tokens), ranks * case.max_tokens
    room = aligned(most * min(case.top_k, local) + (alignment - 1) * local, alignment)
    length = (starts[-1] if sync else room) if expand else (count if sync else most)
    filled = list(slots) if expand else list(range(count))
    origins = [slots[row][:2] for row in filled] if expand else tokens
    for part, wanted in zip(parts, sent(case.stack(case.x, origins)), strict=True):
        assert len(part) == length
        assert part is not parts[0] or part.stride() == (case.hidden, 1)  # Also if it is empty.
        same(part.float()[filled], wanted.float())
        assert part.float().count_nonzero() == wanted.float().count_nonzero()  # The padding is zeros.
    if fp8 and column_major and min(parts[1].shape) > 1:
        assert parts[1].stride() == (1, aligned(length, 4))
    if expand and is_deepep:
        assert ids is None
    else:
        same(ids[:count], local_ids)
        assert (ids[count:] == -1).all()
    if not weighted:
        assert weights is None
    elif expand:
        assert weights[filled].tolist() == [case.weights[s][t, slot] for s, t, slot in slots.values()]
    else:
        same(weights[:count], torch.where(local_ids >= 0, case.stack(case.weights, tokens), 0))

    assert handle.num_recv_tokens_per_expert_list == (padded if sync else [])
    assert handle.num_unaligned_recv_tokens_per_expert.tolist() == counts
    assert not is_deepep or (totals - 1).tolist() == counts
    ends = [start + n for start, n in zip(starts, counts, strict=False)] if expand else starts[1:]
    assert handle.psum_num_recv_tokens_per_expert.tolist() == ends
    by_source = [sum(s <= source for s, _ in tokens) for source in range(ranks)]
    assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == by_source
    assert handle.recv_src_metadata[:count].tolist() == [
        [
            s * case.max_tokens + t,
            s * case.top_k + int((local_ids[i] >= 0).nonzero()[-1]),
            *places[i].tolist(),
        ]
        for i, (s, t) in enumerate(tokens)
    ]

    again, _, _, same_handle = dispatch(-case.x[me], handle=handle)
    assert same_handle is handle
    same(again[0].float(), -parts[0].float())

    results = torch.full((length, case.hidden), torch.nan, dtype=case.dtype)
    for row, origin in slots.items():
        results[row] = result(case, *origin)
    for row, origin in enumerate([] if expand else tokens):
        mine = (local_ids[row] >= 0).nonzero().flatten().tolist()
        results[row] = added([result(case, *origin, slot) for slot in mine], results)
    biases = (case.x[me], case.x[me] / 3)[: case.random.randint(0, 2) if is_deepep else 0]
    y, weight_sums = wait(buffer.combine(results, handle, weights, *([biases] if biases else []), **options))
    by_slot = expand and not buffer.allow_multiple_reduction
    sums = [expected_sum(case, token, biases, by_slot)[None] for token in range(case.counts[me])]
    same(y, torch.cat([case.x[me][:0], *sums]))
    if weighted:
        same(weight_sums, torch.where(case.ids[me] >= 0, case.weights[me], 0))
    buffer.barrier()
