#!/usr/bin/env python3
"""Time the chat prompts of draft_prompts.toml with drafts and without, and check that the tokens are equal.

Each engine answers each prompt once, since a second answer could be drafted from the first. Sampling is
greedy. Run nothing else meanwhile.
"""

import argparse
import json
import statistics
import sys
import time
import tomllib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from moiety import LLM, SamplingParams, StructuredOutputsParams
from moiety.cli.benchmark import NO_DRAFTS

PROSE_IN_THE_MIX = 7
PROSE_TOKENS, MAX_TOKENS = 256, 768


@dataclass(frozen=True)
class Case:
    """A prompt of draft_prompts.toml."""

    group: str
    name: str
    text: str
    tools: str = "[]"
    schema: str | None = None


@dataclass(frozen=True)
class Reply:
    """An answer's tokens and times."""

    tokens: list[int]
    seconds: float
    decode_tokens: int
    """Tokens after the first output."""
    decode_seconds: float


def read_cases() -> list[Case]:
    text = Path(__file__).with_name("draft_prompts.toml").read_text(encoding="utf-8")
    return [Case(**fields) for fields in tomllib.loads(text)["prompts"]]


def start(args: argparse.Namespace, drafts: bool) -> LLM:
    """An engine that has touched its weights and built its vocabulary for grammars."""
    llm = LLM(
        args.model,
        threads=args.threads,
        quantization=None if args.quantization == "none" else args.quantization,
        max_model_len=2048,
        max_num_seqs=args.streams,
        speculative_config=args.speculative_config if drafts else NO_DRAFTS,
    )
    digits = StructuredOutputsParams(regex="[0-9]+")
    warm_up = SamplingParams(temperature=0, max_tokens=4, structured_outputs=digits)
    llm.generate({"prompt_token_ids": list(range(256))}, warm_up)
    return llm


def answer(llm: LLM, case: Case) -> Reply:
    tools = [{"type": "function", "function": tool} for tool in json.loads(case.tools)]
    prompt = llm.chat_prompt([{"role": "user", "content": case.text.strip()}], tools=tools)
    params = SamplingParams(
        temperature=0,
        max_tokens=PROSE_TOKENS if case.group == "prose" else MAX_TOKENS,
        structured_outputs=StructuredOutputsParams(json=case.schema) if case.schema else None,
    )
    begin = time.perf_counter()
    outputs = [(time.perf_counter(), chunk.token_ids) for chunk in llm.stream(prompt, params)]
    tokens = [token for _, ids in outputs for token in ids]
    (first, first_ids), (last, _) = outputs[0], outputs[-1]
    return Reply(tokens, last - begin, len(tokens) - len(first_ids), last - first)


def check_equal(case: Case, plain: Reply, drafted: Reply) -> None:
    if plain.tokens != drafted.tokens:
        sys.exit(f"drafts changed the tokens of {case.name!r}:\n{plain.tokens}\n{drafted.tokens}")


def in_turn(number: int) -> tuple[bool, bool]:
    """Whether the first run has drafts, and whether the second has. It alternates, since machines drift."""
    return (True, False) if number % 2 else (False, True)


@dataclass(frozen=True)
class Comparison:
    """One prompt's reply from each engine."""

    case: Case
    plain: Reply
    drafted: Reply
    accepted_tokens: int
    draft_tokens: int


def decode_speed(replies: Sequence[Reply]) -> float:
    seconds = sum(reply.decode_seconds for reply in replies)
    return sum(reply.decode_tokens for reply in replies) / seconds if seconds else float("nan")


def decode_ratio(results: Sequence[Comparison]) -> float:
    return decode_speed([each.drafted for each in results]) / decode_speed([each.plain for each in results])


def print_row(title: str, results: Sequence[Comparison]) -> None:
    plain, drafted = [each.plain for each in results], [each.drafted for each in results]
    cells = [
        title,
        sum(len(reply.tokens) for reply in plain),
        f"{decode_speed(plain):.1f}",
        f"{decode_speed(drafted):.1f}",
        f"{decode_ratio(results):.2f}",
        f"{sum(each.accepted_tokens for each in results)} / {sum(each.draft_tokens for each in results)}",
        f"{sum(reply.seconds for reply in plain) / sum(reply.seconds for reply in drafted):.2f}",
    ]
    print("|", *(f"{cell} |" for cell in cells), flush=True)


def compare(args: argparse.Namespace, cases: list[Case], turn: int) -> Iterator[Comparison]:
    """Each prompt's replies from a pair of fresh engines."""
    with start(args, drafts=False) as plain, start(args, drafts=True) as drafting:
        for number, case in enumerate(cases, turn):
            before = drafting.stats()
            replies = {drafts: answer(drafting if drafts else plain, case) for drafts in in_turn(number)}
            after = drafting.stats()
            check_equal(case, replies[False], replies[True])
            counts = after.accepted_tokens - before.accepted_tokens, after.draft_tokens - before.draft_tokens
            yield Comparison(case, replies[False], replies[True], *counts)


def one_stream(args: argparse.Namespace, cases: list[Case]) -> None:
    results = [each for turn in range(args.rounds) for each in compare(args, cases, turn)]
    by_case = [[each for each in results if each.case == case] for case in cases]
    print("| Prompt | Tokens | Decode, tokens/s | With drafts | Ratio | Accepted | Ratio with prefill |")
    print("|---|---|---|---|---|---|---|")
    for case, rounds in zip(cases, by_case, strict=True):
        print_row(f"{case.group}, {case.name}", rounds)
    for group in dict.fromkeys(case.group for case in cases):
        print_row(f"**{group}**", [each for each in results if each.case.group == group])
    worst = min(by_case, key=decode_ratio)
    print(f"\nThe worst prompt is {worst[0].case.group}, {worst[0].case.name}: {decode_ratio(worst):.2f}")


def throughput(args: argparse.Namespace, cases: list[Case], drafts: bool) -> tuple[float, list[Reply]]:
    """Output tokens a second on a fresh engine, from the first submission to the last token."""
    with start(args, drafts) as llm, ThreadPoolExecutor(args.streams) as pool:
        begin = time.perf_counter()
        replies = list(pool.map(partial(answer, llm), cases))
        return sum(len(reply.tokens) for reply in replies) / (time.perf_counter() - begin), replies


def many_streams(args: argparse.Namespace, sets: dict[str, list[Case]]) -> None:
    print(f"| {args.streams} streams | Tokens/s | With drafts | Ratio |\n|---|---|---|---|")
    for turn, (name, cases) in enumerate(sets.items()):
        rounds = []
        for number in range(args.rounds):
            runs = {drafts: throughput(args, cases, drafts) for drafts in in_turn(turn + number)}
            for case, *replies in zip(cases, runs[False][1], runs[True][1], strict=True):
                check_equal(case, *replies)
            rounds.append((runs[False][0], runs[True][0]))
        plain, drafted = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {plain:.1f} | {drafted:.1f} | {drafted / plain:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization", default="int8", help="none keeps the weights as stored")
    parser.add_argument("--speculative-config", help="JSON, for the engine that drafts")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--streams", type=int, default=1, help="prompts in flight at a time")
    parser.add_argument("--rounds", type=int, default=1, help="pairs of fresh engines")
    args = parser.parse_args()

    cases = read_cases()
    prose = [case for case in cases if case.group == "prose"]
    mixed = [case for case in cases if case not in prose[PROSE_IN_THE_MIX:]]
    if args.streams == 1:
        one_stream(args, mixed)
    else:
        many_streams(args, {"mixed": mixed, "prose": prose})


if __name__ == "__main__":
    main()
