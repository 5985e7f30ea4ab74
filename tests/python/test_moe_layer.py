"""`moiety.route` and `moiety.MoE`, against plain torch and transformers."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import formats
import moiety
from checkpoints import (
    MODELS,
    assert_matches,
    block_output,
    build,
    edit_config,
    edit_tensors,
    load_reference,
    moe_output,
)
from moiety import MoE, SimulatedRouting
from plain_moe import EXPERTS, HIDDEN, TOP_K, WIDTH, error, noise, plain_layer, plain_route, tensors


@given(st.data())
def test_route_matches_plain_torch(data):
    groups, size = data.draw(st.integers(1, 5)), data.draw(st.integers(2, 9))
    seed, kept = data.draw(st.integers(0, 999)), data.draw(st.integers(1, groups))
    top_k = data.draw(st.integers(1, kept * size))
    options = {
        "scoring": data.draw(st.sampled_from(["softmax", "sigmoid", "sqrtsoftplus"])),
        "renormalize": data.draw(st.booleans()),
        "num_groups": groups,
        "top_groups": kept,
        "bias": noise(seed + 1, groups * size) - 2 if data.draw(st.booleans()) else None,
        "scale": 2.5,
    }
    logits = noise(seed, 2, data.draw(st.integers(0, 4)), groups * size)
    logits = logits.to(data.draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16])))
    weights, ids = moiety.route(logits, top_k, **options)
    expected_weights, expected_ids = plain_route(logits.float(), top_k, **options)
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(weights, expected_weights)


def test_route_by_hash_on_numpy():
    logits, table = np.log([[1.0, 3, 4, 2], [5, 1, 1, 3]]), np.array([[0, 1], [3, 3], [2, 0]])
    weights, ids = moiety.route(logits, 2, token_ids=[2, 1], hash_table=table)
    assert (type(ids), ids.tolist()) == (np.ndarray, [[2, 0], [3, 3]])
    np.testing.assert_allclose(weights, [[0.4, 0.1], [0.3, 0.3]], rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "activation"),
    [
        ({"shared": False, "biases": False}, {}),
        ({}, {"alpha": 1.702, "limit": 1.5, "up_offset": 1.0}),
        ({}, {"activation": "gelu_tanh"}),
        ({"gated": False}, {"activation": "gelu"}),
    ],
    ids=str,
)
def test_a_layer_of_tensors_matches_plain_torch(kind, activation):
    given, x, residual = tensors(**kind), noise(1, 2, 11, HIDDEN), noise(2, 2, 11, HIDDEN)
    layer = MoE(**given, **activation, top_k=TOP_K, dtype="float32", max_tokens=8)
    expected = plain_layer(x, given, **activation)
    assert error(layer(x), expected) < 1e-5
    assert error(layer(x, residual=residual), expected + residual) < 1e-5
    assert layer(x[:0]).shape == (0, 11, HIDDEN)

    routing = noise(3, 2, 11, TOP_K), torch.arange(66).reshape(2, 11, TOP_K) ** 2 % (EXPERTS + 1) - 1
    without_router = MoE(
        **{name: value for name, value in given.items() if not name.startswith("router")},
        **activation,
        top_k=TOP_K,
        dtype="float32",
    )
    for each in (layer, without_router):
        assert error(each(x, routing=routing), plain_layer(x, given, routing, **activation)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_results_have_the_inputs_type_and_kind(dtype):
    given = {name: value.to(dtype) for name, value in tensors().items()}
    x = noise(1, HIDDEN, 9).to(dtype).T.requires_grad_()
    out = MoE(**given, top_k=TOP_K)(x)
    assert out.dtype == dtype
    assert (
        error(out, plain_layer(x.detach().float(), {name: value.float() for name, value in given.items()}))
        < 0.01
    )
    given["gate_up"] = torch.cat([given.pop("gate"), given.pop("up")], 1)
    given["gate_up_bias"] = torch.cat([given.pop("gate_bias"), given.pop("up_bias")], 1)
    assert torch.equal(MoE(**given, top_k=TOP_K, threads=3)(x[4]), out[4])
    if dtype != torch.bfloat16:
        on_numpy = MoE(**{name: value.numpy() for name, value in given.items()}, top_k=TOP_K)
        assert np.array_equal(on_numpy(x.detach().numpy()), out.numpy())


def test_two_batches_can_be_in_flight():
    first, second = MoE(**tensors(), top_k=TOP_K), MoE(**tensors(biases=False), top_k=TOP_K)
    x, y = noise(1, 5, HIDDEN), noise(2, 3, HIDDEN)
    expected = first(x), second(y)
    pending = first.begin(x), second.begin(y)
    x.zero_()
    with pytest.raises(moiety.InvalidArgumentError, match="in flight"):
        first(x)
    assert torch.equal(second.finish(pending[1]), expected[1])
    assert torch.equal(pending[0].finish(), expected[0])
    with pytest.raises(moiety.InvalidArgumentError, match="finished already"):
        pending[0].finish()
    for _ in range(3):
        first.begin(x)
    assert torch.equal(second(y), expected[1])


def test_a_layer_routes_as_its_call_does():
    given, x = tensors(), noise(1, 2, 11, HIDDEN)
    options = {
        "scoring": "sigmoid",
        "num_groups": 3,
        "top_groups": 2,
        "bias": noise(2, EXPERTS),
        "scale": 2.5,
    }
    layer = MoE(**given, **options, top_k=TOP_K, max_tokens=8)
    expected, pending = layer(x), [layer.begin(half) for half in x[0].split(8)]
    weights, ids = layer.route(x)
    assert torch.equal(torch.cat([each.finish() for each in pending]), expected[0])
    assert torch.equal(layer(x, routing=(weights, ids)), expected)
    logits = x @ given["router"].T + given["router_bias"]
    torch.testing.assert_close((weights, ids), plain_route(logits, TOP_K, **options))
    assert [each.shape for each in layer.route(x[:0])] == [(0, 11, TOP_K)] * 2

    table = np.array([[0, 1, 2], [5, 3, 4]])
    _, ids = MoE(**given, top_k=TOP_K, hash_table=table, max_tokens=2).route(x[0, :3].numpy(), [1, 1, 0])
    assert (type(ids), ids.tolist()) == (np.ndarray, table[[1, 1, 0]].tolist())


def test_out_is_filled_whatever_it_overlaps():
    layer = MoE(**tensors(), top_k=TOP_K, max_tokens=4)
    for dtype in (torch.float32, torch.bfloat16):
        x, residual = noise(1, 2, 10, HIDDEN).to(dtype)
        expected = layer(x, residual=residual)
        for first in (0, 3, 10, 13, 20):  # The input, across both, the residual, across its end, and apart.
            memory = torch.cat([x, residual, x])
            out = memory[first : first + 10]
            assert layer(memory[:10], residual=memory[10:20], out=out) is out
            assert torch.equal(out, expected), first
        wide = torch.zeros(10, HIDDEN, 2, dtype=dtype)
        layer(x, residual=residual, out=wide[..., 1])
        assert torch.equal(wide, torch.stack([0 * x, expected], -1))

    x = noise(1, 4, HIDDEN)
    for out in (np.zeros((4, HIDDEN), np.float32), np.zeros((HIDDEN, 4), np.float32).T):
        pending = layer.begin(x)
        with pytest.raises(moiety.InvalidArgumentError, match="out has shape"):
            pending.finish(out=out[1:])
        assert layer.finish(pending, out=out) is out
        assert np.array_equal(out, layer(x))


def without_a_router(experts, top_k):
    return MoE(up=torch.ones(experts, 1, 1), down=torch.ones(experts, 1, 1), top_k=top_k, max_tokens=16)


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (6, 6), (7, 3), (12, 8), (16, 4)])
def test_balanced_routing_is_even_after_every_token(experts, top_k):
    routing = SimulatedRouting("balanced", seed=2**64 - experts, first_token=2**62)
    weights, ids = without_a_router(experts, top_k).route(torch.ones(40, 1), routing=routing)
    chosen = torch.nn.functional.one_hot(ids, experts).sum(1)
    assert chosen.max() == 1
    assert (chosen.cumsum(0).amax(1) - chosen.cumsum(0).amin(1)).max() <= 1
    torch.testing.assert_close(weights, torch.full((40, top_k), 1 / top_k))


def test_random_routing_is_uniform_and_follows_its_seed():
    layer, x = without_a_router(6, 2), torch.ones(3000, 1)
    ids = [layer.route(x, routing=SimulatedRouting("random", seed))[1] for seed in (0, 1)]
    pairs = torch.bincount(ids[0] @ torch.tensor([6, 1]), minlength=36).view(6, 6)
    assert pairs.trace() == 0
    assert (pairs + 100 * torch.eye(6) - 100).abs().max() < 40  # Four standard deviations.
    assert torch.equal(layer.route(x, routing="random")[1], ids[0])
    assert all((ids[0][shift : shift + 99] == ids[1][:99]).float().mean() < 0.3 for shift in range(3))


@pytest.mark.parametrize("kind", ["balanced", "random"])
def test_a_simulated_call_matches_plain_torch(kind):
    given, x = tensors(), noise(1, 11, HIDDEN)
    layer, routing = MoE(**given, top_k=TOP_K, dtype="float32", max_tokens=8), SimulatedRouting(kind, seed=5)
    weights, ids = layer.route(x, routing=routing)
    assert torch.equal(weights, layer.route(x)[0])
    out = layer(x, routing=routing)
    assert error(out, plain_layer(x, given, (weights, ids))) < 1e-5
    assert torch.equal(layer.begin(x[5:], routing=SimulatedRouting(kind, 5, first_token=5)).finish(), out[5:])


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoints_layer_matches_transformers(name, written):
    folder, model = written(name)
    layer, x = model.get_decoder().layers[2], noise(1, 1, 30, 84)
    expected = moe_output(layer, x)
    ours = MoE.from_checkpoint(folder, 2, dtype="float32")
    assert error(ours(x), expected) < 1e-5
    assert torch.equal(ours(x, routing=ours.route(x)), ours(x))


@pytest.fixture(scope="module")
def deepseek_v4():
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "n_routed_experts": 8, "num_experts_per_tok": 3}
    attention = {
        "num_attention_heads": 2,
        "head_dim": 32,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 8,
        "index_n_heads": 2,
        "index_head_dim": 16,
    }
    return build(
        {"model_type": "deepseek_v4", **sizes, **attention, "mlp_layer_types": ["hash_moe", "moe", "moe"]}
    )


@pytest.mark.parametrize("form", ["published", "fused", "fp4", "fp4 unannounced"])
def test_deepseek_v4_layers_match_past_the_clamp(form, deepseek_v4, tmp_path):
    folder, model = tmp_path / "source", deepseek_v4
    model.save_pretrained(folder, save_original_format=form != "fused")
    if form.startswith("fp4"):
        blocks = formats.fp8((128, 128), "scale", torch.float8_e8m0fnu)
        writer = formats.by_module((r"\.experts\.", formats.deepseek_fp4), ("", blocks))
        settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
        folder, plain = formats.quantise_copy(
            folder, formats.by_writer(writer, settings, only="_?experts"), tmp_path
        )
        edit_config(folder, **({"expert_dtype": "fp4"} if form == "fp4" else {}))
        model = load_reference(plain)
    if form != "fused":

        def as_published(stored):
            stored.update({key.removeprefix("model."): stored.pop(key) for key in list(stored)})
            assert {
                "layers.0.ffn.gate.tid2eid",
                "layers.1.ffn.gate.bias",
                "layers.1.ffn.experts.7.w3.weight",
            } <= stored.keys()

        edit_tensors(folder, as_published)
        edit_config(folder, remove=["mlp_layer_types"], num_hash_layers=1)

    x, token_ids = 12 * noise(1, 1, 40, 128), torch.arange(40)[None] * 5
    for number in (0, 1):
        block = model.model.layers[number].mlp
        assert (x @ block.shared_experts.up_proj.weight.T).abs().gt(10).float().mean() > 0.3
        expected = block_output(block, x, token_ids)
        assert error(MoE.from_checkpoint(folder, number, dtype="float32")(x, token_ids), expected) < 1e-5
        assert error(MoE.from_checkpoint(folder, number)(x, token_ids), expected) < 0.05
    with pytest.raises(moiety.InvalidArgumentError, match="needs token_ids"):
        MoE.from_checkpoint(folder, 0)(x)
    with moiety.LLM(folder, dtype="float32") as llm:
        assert_matches(llm, model)


X = noise(1, 2, HIDDEN)


@pytest.mark.parametrize(
    ("changes", "call", "words"),
    [
        ({"down": None}, {}, "down is missing"),
        ({"shared_up": None}, {}, "shared_up is missing"),
        ({"gait": X}, {}, "'gait' has no place"),
        ({"up": noise(1, EXPERTS, HIDDEN, WIDTH)}, {}, r"up has shape \[6, 70, 90\].*\[6, 90, 70\]"),
        ({"down_bias": X}, {}, "down_bias has shape"),
        ({"router": X.long()}, {}, "router is int64"),
        ({"top_k": 7}, {}, "top_k is 7"),
        ({"top_k": "2"}, {}, "top_k is '2'"),
        ({"num_groups": 4}, {}, "num_groups is 4"),
        ({"scoring": "tanh"}, {}, "scoring is 'tanh'"),
        ({"activation": "relu"}, {}, "activation is 'relu'"),
        ({"limit": float("nan")}, {}, "limit is nan"),
        ({"bias": X[0]}, {}, "bias has shape"),
        ({"mode": "ring"}, {}, "mode is 'ring'"),
        ({"expert_parallel_size": 2}, {}, "expert_parallel_size is 2"),
        ({"timeout": -1}, {}, "timeout is -1"),
        ({"hash_table": torch.full((4, TOP_K), 6)}, {}, "hash_table holds 6"),
        ({"hash_table": torch.zeros(4, TOP_K).long()}, {"token_ids": [1, 4]}, "token_ids is 4"),
        ({"hash_table": torch.zeros(4, TOP_K).long()}, {"token_ids": [1, 2**32]}, "token_ids is 4294967296"),
        ({"router": None, "router_bias": None}, {}, "needs the routing"),
        ({}, {"hidden": X[:, 1:]}, r"hidden has shape \[2, 69\]"),
        ({}, {"hidden": X.tolist()}, "hidden must be a torch tensor"),
        ({}, {"residual": X[:1]}, "residual has shape"),
        ({}, {"routing": (X[:, :3], torch.full((2, 3), 6))}, "an expert of the routing is 6"),
        ({}, {"routing": (X[:1, :3], torch.zeros(2, 3).int())}, "size of the routing is 3"),
        ({}, {"routing": "even"}, "routing is 'even', but it must be balanced or random"),
        ({}, {"routing": SimulatedRouting(seed=-1)}, "seed is -1"),
        ({}, {"routing": SimulatedRouting(first_token=-1)}, "first_token is -1"),
        ({}, {"out": X.half()}, "out is float16, but it must be float32"),
        ({}, {"out": X[:1].clone().expand(2, -1)}, "out is broadcast"),
        ({}, {"out": X.clone().requires_grad_()}, "out requires gradients"),
        ({}, {"out": np.frombuffer(bytes(X.nbytes), np.float32).reshape(X.shape)}, "out is read-only"),
    ],
)
def test_bad_arguments_are_named(changes, call, words):
    with pytest.raises(moiety.InvalidArgumentError, match=words):
        MoE(**tensors() | {"top_k": TOP_K} | changes)(**{"hidden": X} | call)


@pytest.mark.parametrize(
    ("layer", "words"), [(0, "layer 0 is dense"), (3, "layer is 3"), ("1", "layer is '1'")]
)
def test_a_layer_without_experts_is_refused(layer, words, written):
    with pytest.raises(moiety.InvalidArgumentError, match=words):
        MoE.from_checkpoint(written("deepseek_v3")[0], layer)


def test_the_example_swaps_a_models_layers(text_model):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "transformers_layer.py"))
    model, tokens = load_reference(text_model), torch.arange(20)[None]
    with torch.no_grad():
        expected = model(tokens).logits
        assert example["swap_moe_blocks"](model, text_model, dtype="float32") == 3
        assert 0 < error(model(tokens).logits, expected) < 1e-5
