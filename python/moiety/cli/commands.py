"""The subcommands of `moiety`. Answers go to standard output, and everything else to standard error."""

import json
import os
import re
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any

import typer
from typer import Argument, Option

from moiety import _core
from moiety._core import Error, InvalidArgumentError
from moiety.cli import benchmark, planning
from moiety.cli.flags import engine_flags, sampling_flags, server_flags
from moiety.engine import client, hub
from moiety.engine.args import engine_options
from moiety.llm import LLM, Prompt
from moiety.sampling_params import SamplingParams
from moiety.server.options import ServerOptions

app = typer.Typer(
    help="Run Mixture-of-Experts models from their published checkpoints.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Model = Annotated[
    str, Argument(help="A folder, a GGUF file, or a hub id: owner/name, or owner/name:Q4_K_M for GGUF.")
]
Flags = dict[str, Any]

# A model's text must not be able to steer the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _print_answer(llm: LLM, prompt: Prompt, params: SamplingParams) -> str:
    """Stream the answer, then report its speed."""
    text, tokens, first_tokens = "", 0, 0
    before = llm.stats()
    start = first = time.perf_counter()
    for chunk in llm.stream(prompt, params):
        if not tokens:
            first, first_tokens = time.perf_counter(), len(chunk.token_ids)
        tokens += len(chunk.token_ids)
        text += chunk.text
        print(
            _CONTROL_CHARACTERS.sub("", chunk.text) if sys.stdout.isatty() else chunk.text, end="", flush=True
        )
    report = f"{tokens} tokens, the first after {first - start:.2f} s"
    if tokens > first_tokens:
        report += f", then {(tokens - first_tokens) / (time.perf_counter() - first):.1f} tokens/s"
    after = llm.stats()
    if drafted := after.draft_tokens - before.draft_tokens:
        report += f"; {after.accepted_tokens - before.accepted_tokens} of {drafted} draft tokens accepted"
    print(flush=True)
    print(f"[{report}]", file=sys.stderr)
    return text


@app.command()
@sampling_flags
@engine_flags
def generate(
    model: Model,
    *,
    prompt: Annotated[str, Option(help="The text to continue.")],
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message.")] = False,
    engine: Flags,
    sampling: Flags,
) -> None:
    """Continue a prompt."""
    if not prompt:
        raise InvalidArgumentError("the prompt is empty")
    params = SamplingParams(**sampling)
    with LLM(model, **engine) as llm:
        if chat and llm.tokenizer and not llm.tokenizer.has_chat_template:
            print("[this model has no chat template, so it continues the prompt]", file=sys.stderr)
            chat = False
        _print_answer(llm, llm.chat_prompt([{"role": "user", "content": prompt}]) if chat else prompt, params)


def _user_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        if text := line.decode("utf-8-sig", errors="replace").strip():
            yield text


@app.command()
@sampling_flags
@engine_flags
def chat(
    model: Model,
    *,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    engine: Flags,
    sampling: Flags,
) -> None:
    """Talk to a model, a line at a time. Ctrl-D ends."""
    messages = [{"role": "system", "content": system}] if system else []
    with LLM(model, **engine) as llm:
        for line in _user_lines():
            messages.append({"role": "user", "content": line})
            answer = _print_answer(llm, llm.chat_prompt(messages), SamplingParams(**sampling))
            messages.append({"role": "assistant", "content": answer})


# vLLM's switches for what moiety always does.
_ALWAYS_ON = Option(
    "--enable-auto-tool-choice",
    "--enable-chunked-prefill",
    "--enable-expert-parallel",
    "--enable-fault-tolerance",
    "--enable-prompt-tokens-details",
    hidden=True,
)


@app.command()
@engine_flags
@server_flags
def serve(
    model: Model, *, always_on: Annotated[bool, _ALWAYS_ON] = False, server: Flags, engine: Flags
) -> None:
    """Serve the OpenAI API, metrics and a status page."""
    from moiety.server import run

    run.serve(model, ServerOptions(**server), engine)


@app.command()
@engine_flags
def bench(
    model: Model,
    *,
    prompt_tokens: Annotated[int, Option(min=1, help="Length of each random prompt.")] = 512,
    output_tokens: Annotated[int, Option(min=1, help="Decode steps to time.")] = 64,
    concurrency: Annotated[int, Option(min=1, max=4096, help="Streams at once.")] = 1,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    engine: Flags,
) -> None:
    """Measure prefill and decode speed, summed over the streams. Drafts are off unless asked for."""
    workload = benchmark.Workload(prompt_tokens, output_tokens, concurrency)
    engine["max_num_seqs"] = max(engine["max_num_seqs"], concurrency)
    if engine["speculative_config"] is None:
        engine["speculative_config"] = benchmark.NO_DRAFTS
    with LLM(model, skip_tokenizer_init=True, **engine) as llm:
        speeds = benchmark.measure(llm.engine, workload)
        ranks = llm.ranks()
    if as_json:
        setting = {"ranks": len(ranks), "threads": ranks[0].threads, "kernels": ranks[0].kernels}
        print(json.dumps(asdict(speeds) | asdict(workload) | setting))
    else:
        print(f"prefill  {speeds.prefill_tokens_per_s:9.1f} tokens/s")
        print(f"decode   {speeds.decode_tokens_per_s:9.1f} tokens/s")
        print(f"experts  {speeds.experts_touched_per_step:9.1f} touched per decode step")


@app.command()
@engine_flags
def plan(
    model: Model,
    *,
    hosts: Annotated[int, Option(min=1, max=1024, help="Hosts that share the ranks out, in order.")] = 1,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    engine: Flags,
) -> None:
    """Show a layout's memory, traffic and survivable failures, without reading a model's weights."""
    del engine["tokenizer"], engine["trust_remote_code"]  # A plan loads no tokenizer.
    options = engine_options(engine)
    with planning.folder_of(model) as options.model:
        result = _core.Engine.plan(options, hosts)
    if as_json:
        print(json.dumps(planning.as_dict(result)))
    else:
        planning.show(result)


@app.command()
def worker(
    model: Annotated[
        str | None, Argument(help="A folder, a GGUF file or a hub id. Default: the coordinator's path.")
    ] = None,
    *,
    master_addr: Annotated[str, Option(help="The coordinator's host.")] = "127.0.0.1",
    master_port: Annotated[int, Option()] = _core.DEFAULT_MASTER_PORT,
    expert_only: Annotated[bool, Option("--expert-only", help="Hold experts, and no attention.")] = False,
    threads: Annotated[
        int | None, Option(help="Default: the coordinator's, else a share of the cores.")
    ] = None,
    memory_bytes: Annotated[
        int | None, Option(help="The most to use. Default: a share of what is free.")
    ] = None,
    join_timeout: Annotated[
        float, Option(help="Seconds to wait for the coordinator.")
    ] = _core.DEFAULT_JOIN_TIMEOUT,
) -> None:
    """Be one rank of a coordinator on another host. MOIETY_CLUSTER_KEY must be the coordinator's."""
    values = {
        "--model": None if model is None else hub.find_weights(model),
        "--master-addr": master_addr,
        "--master-port": master_port,
        "--threads": threads,
        "--memory-bytes": memory_bytes,
        "--join-timeout": join_timeout,
    }
    words = [str(word) for pair in values.items() if pair[1] is not None for word in pair]
    os.execv(client.WORKER, [str(client.WORKER), *words, *(["--expert-only"] if expert_only else [])])


def _exit_at_once(signal_number: int, _frame: object) -> None:
    """Exit without unwinding, which would wait for the hub's download threads.

    The workers die with this process.
    """
    if sys.stderr.isatty():
        os.write(sys.stderr.fileno(), b"\x1b[?25h\n")  # A progress bar may have hidden the cursor.
    os._exit(128 + signal_number)


def main() -> None:
    signal.signal(signal.SIGINT, _exit_at_once)
    try:
        app(prog_name="moiety")
    except Error as error:
        sys.exit(f"error: {error}")
