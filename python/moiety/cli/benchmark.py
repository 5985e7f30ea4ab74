"""`moiety bench`: measuring prefill and decode speed."""

import time
from dataclasses import dataclass, replace

import numpy as np

from moiety import _core
from moiety._core import InvalidArgumentError
from moiety.engine import client, convert

NO_DRAFTS = {"num_speculative_tokens": 0}
"""The `speculative_config` of benchmarks. With drafts, a step's time and yield would depend on the text."""

_WARM_UP_OUTPUT_TOKENS = 4


@dataclass(frozen=True)
class Workload:
    """A batch of random prompts of one length, all submitted at once."""

    prompt_tokens: int
    output_tokens: int
    concurrency: int


@dataclass(frozen=True)
class Speeds:
    """The results of a benchmark, summed over the streams."""

    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    experts_touched_per_step: float
    """Experts that get a token in a decode step, summed over the layers."""


def measure(engine: _core.Engine, workload: Workload, seed: int = 0, warm_up: bool = True) -> Speeds:
    """Run the workload. The warm-up keeps the first touch of memory out of the timing."""
    if workload.prompt_tokens + workload.output_tokens >= engine.max_model_len:
        raise InvalidArgumentError(
            f"{workload.prompt_tokens} + {workload.output_tokens} tokens leave no room in max_model_len, "
            f"which is {engine.max_model_len}"
        )
    rng = np.random.default_rng(seed)
    if warm_up:
        _run(
            engine, replace(workload, output_tokens=min(workload.output_tokens, _WARM_UP_OUTPUT_TOKENS)), rng
        )
    return _run(engine, workload, rng)


def _run(engine: _core.Engine, workload: Workload, rng: np.random.Generator) -> Speeds:
    """Time prefill until every stream has a token, and decode from then on, with all streams running."""
    prompts = rng.integers(engine.vocab_size, size=(workload.concurrency, workload.prompt_tokens)).tolist()
    # Tokens are sampled, since with random weights a greedy stream can repeat one token and so keep its
    # experts in cache.
    requests = [
        _core.Request(
            prompt,
            convert.fill(
                _core.SamplingParams(), seed=int(rng.integers(2**32)), max_tokens=None, ignore_eos=True
            ),
        )
        for prompt in prompts
    ]
    start, before = time.perf_counter(), engine.stats()
    ids = engine.submit(requests)
    with client.Requests(engine, ids) as running:
        outputs = iter(running)
        unstarted = set(ids)
        while unstarted:
            output = next(outputs)
            unstarted.discard(output.id)
            if unstarted and (output.finish_reason or engine.stats().preemptions > before.preemptions):
                raise InvalidArgumentError(
                    f"the engine's limits do not let {len(ids)} such streams run at once"
                )
        prefilled, middle = time.perf_counter(), engine.stats()
        end, after = prefilled, middle
        for _ in outputs:
            end, after = time.perf_counter(), engine.stats()
            if after.generated_tokens - middle.generated_tokens >= len(ids) * workload.output_tokens:
                break
    if after.preemptions > before.preemptions:
        raise InvalidArgumentError(f"the KV cache does not hold {len(ids)} such streams at once")
    if after.steps == middle.steps:
        raise InvalidArgumentError("the streams ended before decode could be timed; raise max_model_len")
    return Speeds(
        prefill_tokens_per_s=len(ids) * workload.prompt_tokens / (prefilled - start),
        decode_tokens_per_s=(after.generated_tokens - middle.generated_tokens) / (end - prefilled),
        experts_touched_per_step=(after.experts_touched - middle.experts_touched)
        / (after.steps - middle.steps),
    )
