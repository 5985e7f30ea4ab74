"""Kills the rank that is writing an answer, in mid-sentence, and compares with an undisturbed answer."""

import os
import signal
import sys
import time
from itertools import pairwise

from moiety import LLM, SamplingParams

MODEL = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = [{"role": "user", "content": "In one sentence, why is the sky blue?"}]
PARAMS = SamplingParams(temperature=0.8, seed=1, max_tokens=48)

with LLM(MODEL, data_parallel_size=2, expert_copies=2, quantization="int8") as llm:
    undisturbed = llm.chat(QUESTION, PARAMS)[0].outputs[0].token_ids
    tokens: list[int] = []
    times, killed = [], False
    for chunk in llm.stream(llm.chat_prompt(QUESTION), PARAMS):
        tokens += chunk.token_ids
        times.append(time.perf_counter())
        print(chunk.text, end="", flush=True)
        if len(tokens) >= 10 and not killed:
            os.kill(llm.ranks()[0].pid, signal.SIGKILL)  # An idle engine gives a request to rank 0.
            print(" [SIGKILL]", end="", flush=True)
            killed = True
    pause = max(later - earlier for earlier, later in pairwise(times))
    print(f"\nRanks lost: {llm.stats().failovers}. Longest pause: {pause:.2f} s.", end=" ")
    print(f"The same {len(tokens)} tokens as without the kill: {tokens == undisturbed}")
    sys.exit(tokens != undisturbed)
