#!/usr/bin/env python3
"""Print how far each way of rounding moves a real model's predictions from those of transformers in float32.

The last rows are transformers with only its weights rounded, as llama.cpp's Q8_0 and Q4_0 round them.
"""

import argparse
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moiety import LLM

MODES: list[dict[str, Any]] = [
    {},
    {"quantization": "int8"},
    {"quantization": "int4"},
    {"quantization": "fp8"},
    {"quantization": "fp8", "activation_dtype": "fp8"},
    {"dispatch_dtype": "int8"},
    {"dispatch_dtype": "fp8"},
    {"kv_cache_dtype": "fp8"},
]
# Chapters of Python's language reference, which comes with Python.
TEXTS = ["assignment", "comparisons", "execmodel", "formatstrings", "function", "import", "try", "types"]
TOKENS_PER_TEXT = 512


def as_q8_0(groups: torch.Tensor) -> torch.Tensor:
    scale = groups.abs().amax(1, keepdim=True) / 127
    return (groups / scale).nan_to_num().round() * scale.half()


def as_q4_0(groups: torch.Tensor) -> torch.Tensor:
    scale = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    return ((groups / scale).nan_to_num() + 0.5).floor().clamp(-8, 7) * scale.half()


def predictions(
    name: str, texts: list[list[int]], rounded: Callable[[torch.Tensor], torch.Tensor] | None = None
) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for key, weight in model.named_parameters():
        if rounded and weight.ndim > 1 and "router" not in key and not key.endswith("gate.weight"):
            weight.copy_(rounded(weight.reshape(-1, 32)).view_as(weight))
    return torch.cat([model(torch.tensor([text])).logits[0].log_softmax(1) for text in texts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    name = parser.parse_args().model
    torch.set_grad_enabled(False)
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = [tokenizer.encode(" ".join(topics[topic].split()))[:TOKENS_PER_TEXT] for topic in TEXTS]
    expected = predictions(name, texts)

    def report(mode: str, actual: torch.Tensor) -> None:
        agreement = (actual.argmax(1) == expected.argmax(1)).float().mean()
        divergence = torch.nn.functional.kl_div(actual, expected, log_target=True, reduction="batchmean")
        print(f"| {mode} | {agreement:.1%} | {divergence:.4f} |", flush=True)

    print("| Mode | Same top token | KL divergence |\n|---|---|---|")
    for mode in MODES:
        with LLM(name, **mode) as llm:
            logits = [torch.from_numpy(llm.logits(text, prompt_len=len(text) // 2)) for text in texts]
        flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in mode.items())
        report(f"`{flags}`" if mode else "Default", torch.cat(logits).log_softmax(1))
    report("Q8_0's weights alone", predictions(name, texts, as_q8_0))
    report("Q4_0's weights alone", predictions(name, texts, as_q4_0))


if __name__ == "__main__":
    main()
