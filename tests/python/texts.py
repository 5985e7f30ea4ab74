"""Small checkpoints with a tokenizer."""

import re

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

import checkpoints

_BYTES = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def _write_tokenizer(folder, vocabulary, template, special=()):
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(list(special))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


def write_byte_model(folder, name="mixtral", template=_TEMPLATE, changes=None):
    """One token per byte, so that most characters span several tokens."""
    checkpoints.write(name, folder, changes={"vocab_size": len(_BYTES), **(changes or {})})
    _write_tokenizer(folder, _BYTES, template)


def keep_to_letters(folder):
    """Makes a byte model's likeliest token a letter."""

    def edit(tensors):
        tensors["lm_head.weight"][[not (token.isascii() and token.isalpha()) for token in _BYTES]] = 0

    checkpoints.edit_tensors(folder, edit)


def write_reciter(folder, reply, template, special=()):
    """A model that answers any prompt with `reply`, in tokens of a few bytes that fall anywhere.

    Each token of the reply is a new one, and the weights only lead from each to the next. So a marker can be
    a special token only where it first occurs.
    """
    vocabulary, spelling = list(_BYTES), bytes_to_unicode()
    for part in re.split(f"({'|'.join(map(re.escape, special)) or '$^'})", reply):
        if part in special and part not in vocabulary:
            vocabulary.append(part)
            continue
        piece = ""
        for byte in part.encode():
            piece += spelling[byte]
            if len(piece) >= 3 and piece not in vocabulary:
                vocabulary.append(piece)
                piece = ""
        if piece and vocabulary[-1] not in special:
            vocabulary[-1] += piece
        elif piece:
            vocabulary.append(piece)
    assert len(set(vocabulary)) == len(vocabulary)
    checkpoints.write("mixtral", folder, changes={"vocab_size": len(vocabulary)})
    _write_tokenizer(folder, vocabulary, template, [marker for marker in special if marker in vocabulary])

    def edit(tensors):
        embeddings = tensors["model.embed_tokens.weight"]
        embeddings.copy_(torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0)))
        first = len(_BYTES)
        embeddings[:first] = embeddings[0].clone()
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "w2.weight", "lm_head.weight")):
                tensor.zero_()
        tensors["model.norm.weight"].fill_(1)
        tensors["lm_head.weight"][first:] = embeddings[first - 1 : -1]
        tensors["lm_head.weight"][1] = embeddings[-1]

    checkpoints.edit_tensors(folder, edit)
