"""Small seeded checkpoints with a head for multi-token prediction (MTP), and a reference for its logits.

transformers runs the heads of only a few families. Here a head is transformers' MTP layer, which joins the
two inputs, and then a model of one layer, which brings its family's masks, RoPE and final norm.
"""

import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch import nn
from transformers.modeling_layers import MtpLayer, MtpLayerHC

import checkpoints

_SPARSE = {"first_k_dense_replace": 0}
_FULL = {"layer_types": ["full_attention"]}
# By model, the settings that make a first layer the same as the head's block.
_BLOCKS = {
    "deepseek_v3": _SPARSE,
    "deepseek_v32": _SPARSE,
    "deepseek_v4": {"compress_ratios": [0], "mlp_layer_types": ["moe"]},
    "glm4_moe": _SPARSE,
    "glm4_moe_lite": {"mlp_layer_types": ["sparse"]},
    "glm5_next": {"layer_types": ["indexed_attention"], "mlp_layer_types": ["sparse"]},
    "glm_moe_dsa": {"indexer_types": ["full"], "mlp_layer_types": ["sparse"]},
    "qwen3_5_moe": _FULL,
    "qwen3_next": _FULL,
    "qwen4_exp": _FULL | {"ple_layer_ids": []},
    "qwen4_moe": _FULL,
}
MODELS = list(_BLOCKS)
# The model whose head has an embedding table and an LM head of its own.
WITH_COPIES = "glm4_moe_lite"

_QWEN_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
}


class _Skipped(nn.Identity):
    def forward(self, x, **_):
        return x


class _PlainResidual(nn.Module):
    """A stand-in for mHC that keeps equal streams equal, so that each is a plain residual."""

    def forward(self, streams):
        return torch.ones(streams.shape[:-1]), torch.eye(streams.shape[-2]), streams[..., 0, :]


def _build_join(name, decoder):
    config = decoder.config
    if name.startswith("qwen4"):
        return MtpLayerHC(config, _Skipped, type(decoder.hyper_connection_mixer.hc_norm), _Skipped, 0)
    norm = type(decoder.norm)
    if name != "deepseek_v4":
        return MtpLayer(config, _Skipped, norm, 0, use_post_norm=False)

    def norm_for_all_streams(size, eps, group_size=None):
        stream_norm = norm(group_size or size, eps)
        stream_norm.register_forward_pre_hook(lambda _, args: args[0].unflatten(-1, (-1, config.hidden_size)))
        stream_norm.register_forward_hook(lambda _, args, out: out.flatten(-2))
        return stream_norm

    sizes = SimpleNamespace(
        hidden_size=config.hidden_size, hc_count=config.hc_mult, rms_norm_eps=config.rms_norm_eps
    )
    return MtpLayerHC(sizes, _Skipped, norm_for_all_streams, _Skipped, 0)


class Reference:
    """`model` is the main model, and `block` the head after its `join`."""

    def __init__(self, name, model, block):
        self.model, self.block = model, block
        self.layers = model.config.get_text_config().num_hidden_layers
        self.has_copies = name == WITH_COPIES
        self.join = _build_join(name, block.get_decoder())
        if name == "glm5_next":
            layer = block.get_decoder().layers[0]
            layer.attn_hc = layer.ffn_hc = _PlainResidual()
        generator = torch.Generator().manual_seed(1)
        # The block was seeded as the main model was, so its values are shuffled to tell the two apart.
        for tensor in block.state_dict().values():
            tensor.copy_(
                tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)].view_as(tensor)
            )
        for tensor in self.join.state_dict().values():
            noise = torch.randn(tensor.shape, generator=generator)
            tensor.copy_(0.3 * noise + 1 if tensor.ndim == 1 else noise / tensor.shape[-1] ** 0.5)

    def _run(self, model, tokens, residual=None):
        """Returns the LM head's inputs, and the hidden states that an MTP head takes."""
        decoder, streams = model.get_decoder(), []

        def replace_residual(_, args):
            if residual is None:
                return args
            # One stream fills all that the layer has.
            fits = residual.numel() == args[0].numel()
            return residual.view_as(args[0]) if fits else residual[:, :, None].expand_as(args[0]), *args[1:]

        with (
            decoder.layers[0].register_forward_pre_hook(replace_residual),
            decoder.layers[-1].register_forward_hook(lambda _, args, out: streams.append(out)),
        ):
            normed = decoder(input_ids=torch.tensor([tokens]), use_cache=False).last_hidden_state
        return normed, streams[0].flatten(2) if isinstance(self.join, MtpLayerHC) else normed

    @torch.no_grad()
    def draft_logits(self, tokens, drafts=()):
        """Row i is for the token after `tokens + drafts[:i]`. The main model runs on `tokens[:-1]` alone."""
        owner = self.block if self.has_copies else self.model
        _, hidden = self._run(self.model, tokens[:-1])
        logits = []
        for count in range(len(drafts) + 1):
            following = [*tokens[1:], *drafts[:count]]
            embeddings = owner.get_input_embeddings()(torch.tensor([following]))
            residual = self.join(embeddings, hidden, None, None, None, None)
            normed, own_hidden = self._run(self.block, following, residual)
            logits.append(owner.lm_head(normed[0, -1]))
            hidden = torch.cat([hidden, own_hidden[:, -1:]], dim=1)
        return torch.stack(logits).numpy()


def block_settings(name):
    return _BLOCKS[name] | {"num_hidden_layers": 1}


def _published_name(name, layers, tensor):
    """The published name of a tensor of the join, or of one that the model of one layer has saved."""
    if name.startswith("qwen"):
        return "mtp." + re.sub(r"^\w+", lambda part: _QWEN_NAMES.get(part[0], part[0]), tensor)
    if name == "deepseek_v4":
        tensor = tensor.replace("hc_head.hc_", "hc_head_").replace("attn.norm.", "attn.kv_norm.")
        return "mtp.0." + tensor.removeprefix("layers.0.")
    tensor = re.sub(r"^(?:lm_)?(norm|head)\.", r"shared_head.\1.", tensor).removeprefix("layers.0.")
    return f"model.{'language_model.' if name == 'glm5_next' else ''}layers.{layers}.{tensor}"


def write(name, folder):
    """Writes `checkpoints.MODELS[name]` with a head, and returns its Reference."""
    settings = checkpoints.MODELS[name]
    changes = block_settings(name)
    if "text_config" in settings:
        changes = {"text_config": settings["text_config"] | changes}
    reference = Reference(name, checkpoints.write(name, folder), checkpoints.build(settings | changes))
    with tempfile.TemporaryDirectory() as saved:
        reference.block.save_pretrained(saved)
        tensors = load_file(Path(saved, "model.safetensors")) | reference.join.state_dict()
    head = {}
    for key, tensor in tensors.items():
        short = re.sub(r"^model\.(language_model\.)?", "", key)
        if "visual" not in key and (reference.has_copies or not re.match(r"embed|(lm_)?head\.", short)):
            head[_published_name(name, reference.layers, short)] = tensor
    checkpoints.edit_tensors(folder, lambda stored: stored.update(head))
    return reference
