#!/usr/bin/env python3
"""Run a transformers model with moiety's MoE layers in place of its own.

Usage: transformers_layer.py [MODEL]
"""

import os
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moiety


class MoietyBlock(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, layer: moiety.MoE) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.layer(hidden)


def swap_moe_blocks(model: Any, checkpoint: str | os.PathLike[str], **options: Any) -> int:
    """Returns how many blocks were replaced."""
    swapped = 0
    for number, layer in enumerate(model.get_decoder().layers):
        for name, block in list(layer.named_children()):
            if hasattr(block, "experts"):
                setattr(layer, name, MoietyBlock(moiety.MoE.from_checkpoint(checkpoint, number, **options)))
                swapped += 1
    return swapped


def answer(model: Any, tokenizer: Any) -> None:
    messages = [{"role": "user", "content": "In one sentence, why is the sky blue?"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    start = time.perf_counter()
    tokens = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    speed = len(tokens) / (time.perf_counter() - start)
    print(f"{tokenizer.decode(tokens, skip_special_tokens=True)} ({speed:.1f} tokens/s)")


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    answer(model, tokenizer)
    print(f"With {swap_moe_blocks(model, name)} of moiety's layers:")
    answer(model, tokenizer)


if __name__ == "__main__":
    main()
