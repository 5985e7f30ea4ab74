"""A step's control cost: its time for a tiny model with one dense layer, so that nothing else counts."""

import json
import statistics
import tempfile
import time
from pathlib import Path

from moiety import LLM, SamplingParams
from moiety.cli.benchmark import NO_DRAFTS

STEPS = 500
WIDTHS = [
    "hidden_size",
    "intermediate_size",
    "moe_intermediate_size",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
    "vocab_size",
]
COUNTS = [
    "num_hidden_layers",
    "first_k_dense_replace",
    "num_attention_heads",
    "n_routed_experts",
    "num_experts_per_tok",
]
CONFIG = (
    {"model_type": "deepseek_v2", "max_position_embeddings": 1024}
    | dict.fromkeys(WIDTHS, 16)
    | dict.fromkeys(COUNTS, 1)
)


def step_time(llm: LLM, streams: int) -> float:
    start = time.perf_counter()
    llm.generate([{"prompt_token_ids": [1]}] * streams, SamplingParams(max_tokens=STEPS, ignore_eos=True))
    return (time.perf_counter() - start) / STEPS


def main() -> None:
    print("ranks  us a step  us a rank  (with a stream on each)")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        for ranks in (2, 8, 32):
            with LLM(
                folder, load_format="dummy", data_parallel_size=ranks, threads=1, speculative_config=NO_DRAFTS
            ) as llm:
                micros = 1e6 * statistics.median(step_time(llm, ranks) for _ in range(5))
            print(f"{ranks:5} {micros:10.0f} {micros / ranks:10.1f}")


if __name__ == "__main__":
    main()
