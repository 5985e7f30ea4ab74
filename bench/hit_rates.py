#!/usr/bin/env python3
"""Print how many of the experts that decode wants are in memory, over the prompts of draft_prompts.toml."""

import argparse

from drafts import read_cases
from moiety import LLM, SamplingParams, _core
from moiety.cli.benchmark import NO_DRAFTS
from moiety.engine.convert import fill


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a GGUF file")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.5, 0.25], help="of the experts' bytes")
    parser.add_argument("--tokens", type=int, default=32, help="for each prompt")
    args = parser.parse_args()
    expert_bytes = _core.Engine.plan(fill(_core.EngineOptions(), model=args.model), 1).expert_bytes

    for share in args.shares:
        hits = misses = 0
        with LLM(
            args.model, expert_memory_bytes=int(share * expert_bytes), speculative_config=NO_DRAFTS
        ) as llm:
            for case in read_cases():
                prompt = llm.chat_prompt([{"role": "user", "content": case.text.strip()}])
                # The first token comes from the prefill.
                first, *_, last = (
                    llm.stats()
                    for _ in llm.stream(prompt, SamplingParams(max_tokens=args.tokens, temperature=0))
                )
                hits += last.expert_hits - first.expert_hits
                misses += last.expert_misses - first.expert_misses
        print(f"{share:.0%} of the experts in memory: {hits / (hits + misses):.1%} hits", flush=True)


if __name__ == "__main__":
    main()
