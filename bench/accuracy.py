#!/usr/bin/env python3
"""Print how far each way of rounding moves a real model's predictions from those of transformers in float32.

GGUF files of the same model are run in float32, so that only their weights' rounding counts.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moiety import LLM

MODES: list[dict[str, Any]] = [
    {},
    {"quantization": "int8"},
    {"quantization": "int5"},
    {"quantization": "int4"},
    {"quantization": "int3"},
    {"quantization": "fp8"},
    {"quantization": "fp8", "activation_dtype": "fp8"},
    {"dispatch_dtype": "int8"},
    {"dispatch_dtype": "fp8"},
    {"kv_cache_dtype": "fp8"},
]
# Chapters of Python's language reference, which comes with Python.
TEXTS = ["assignment", "comparisons", "execmodel", "formatstrings", "function", "import", "try", "types"]
TOKENS_PER_TEXT = 512


class Result(NamedTuple):
    name: str
    megabytes: float
    divergence: float


def predictions(name: str, texts: list[list[int]]) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return torch.cat([model(torch.tensor([text])).logits[0].log_softmax(1) for text in texts])


def draw(series: dict[str, list[Result]], path: Path) -> None:
    from matplotlib import pyplot

    figure, panel = pyplot.subplots(figsize=(6, 3.6), layout="constrained")
    for (label, results), colour, shift in zip(series.items(), ["#1f6f8b", "#888888"], [-1, 1], strict=True):
        results = sorted(results, key=lambda result: result.megabytes)
        points = [(result.megabytes, result.divergence) for result in results]
        panel.semilogy(*zip(*points, strict=True), "o-", label=label, color=colour)
        for result, point in zip(results, points, strict=True):
            place = {"xytext": (5 * shift, 7 * shift - 3), "ha": "left" if shift > 0 else "right"}
            panel.annotate(result.name, point, textcoords="offset points", fontsize=8, color=colour, **place)
    panel.set(xlabel="Weights, MB", ylabel="KL divergence")
    panel.margins(0.12)
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--gguf", nargs="+", type=Path, default=[], help="files named MODEL-TYPE.gguf")
    parser.add_argument("--chart", type=Path, help="a picture of loss against size, which needs matplotlib")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = [tokenizer.encode(" ".join(topics[topic].split()))[:TOKENS_PER_TEXT] for topic in TEXTS]
    expected = predictions(args.model, texts)

    def measure(name: str, model: str | Path, options: dict[str, Any]) -> Result:
        with LLM(model, **options) as llm:
            logits = [torch.from_numpy(llm.logits(text)) for text in texts]
            size = model.stat().st_size if isinstance(model, Path) else llm.ranks()[0].weight_bytes
        actual = torch.cat(logits).log_softmax(1)
        agreement = (actual.argmax(1) == expected.argmax(1)).float().mean()
        divergences = torch.nn.functional.kl_div(actual, expected, log_target=True, reduction="none").sum(1)
        # As llama-perplexity does, the main figure leaves out the positions that have little context.
        later = float(divergences.view(len(texts), -1)[:, TOKENS_PER_TEXT // 2 :].mean())
        figures = f"{size / 1e6:,.0f} | {agreement:.1%} | {later:.4f} | {divergences.mean():.4f}"
        print(f"| {name} | {figures} |", flush=True)
        return Result(name.strip("`").split()[-1], size / 1e6, later)

    def flags_of(mode: dict[str, Any]) -> str:
        flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in mode.items())
        return f"`{flags}`" if mode else "Default"

    print("| Mode | MB | Same top token | KL, second halves | KL, all |\n|---|---|---|---|---|")
    ours = [measure(flags_of(mode), args.model, mode) for mode in MODES]
    files = [measure(path.stem.rpartition("-")[2], path, {"dtype": "float32"}) for path in args.gguf]
    if args.chart:
        narrow = [result for result in ours if result.name in ("int3", "int4", "int5")]
        draw({"moiety's --quantization": narrow, "GGUF files": files}, args.chart)


if __name__ == "__main__":
    main()
