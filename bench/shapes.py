#!/usr/bin/env python3
"""Time a config with dummy weights in each format, in turn, and print medians.

No checkpoint is needed, so this compares the published formats, and models too large to have at hand.
"""

import argparse
import json
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from moiety import LLM
from moiety.cli import benchmark


def _compressed(packing: str, kind: str) -> dict[str, Any]:
    weights = {"num_bits": 4, "type": kind, "strategy": "group", "group_size": 32}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": groups}


# A format's settings, and what the matrices that it leaves alone are rounded to.
FORMATS: dict[str, tuple[dict[str, Any] | None, str | None]] = {
    "bf16": (None, None),
    "int8": (None, "int8"),
    "int5": (None, "int5"),
    "int4": (None, "int4"),
    "int3": (None, "int3"),
    "fp8": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8"),
    "mxfp4": (_compressed("mxfp4-pack-quantized", "float"), "int4"),
    "nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "int4"),
    "w4a16": (_compressed("pack-quantized", "int"), "int4"),
}
PREFILL, DECODE = benchmark.Workload(512, 1, 1), benchmark.Workload(1, 24, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a config.json")
    parser.add_argument("--change", type=json.loads, default={}, help="a JSON object of other values for it")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    with ExitStack() as stack:
        engines = {}
        for name in args.formats:
            settings, quantization = FORMATS[name]
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            config = json.loads(args.config.read_text()) | args.change | {"quantization_config": settings}
            (folder / "config.json").write_text(json.dumps(config))
            options: dict[str, Any] = {
                "threads": args.threads,
                "quantization": quantization,
                "max_num_seqs": 1,
                "speculative_config": benchmark.NO_DRAFTS,
            }
            engines[name] = stack.enter_context(
                LLM(folder, load_format="dummy", max_model_len=1024, **options)
            ).engine
        speeds: dict[str, list[tuple[float, float]]] = {name: [] for name in engines}
        for number in range(args.rounds):
            for name, engine in engines.items():
                prefill, decode = (
                    benchmark.measure(engine, work, number, warm_up=number == 0) for work in (PREFILL, DECODE)
                )
                speeds[name].append((prefill.prefill_tokens_per_s, decode.decode_tokens_per_s))
    print("| Tokens/s | Prefill | Decode |\n|---|---|---|")
    for name, rounds in speeds.items():
        print(f"| {name} |", *(f"{statistics.median(each):.1f} |" for each in zip(*rounds, strict=True)))


if __name__ == "__main__":
    main()
