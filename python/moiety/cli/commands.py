"""The subcommands of `moiety`. Answers go to standard output, and everything else to standard error."""

import functools
import json
import os
import signal
import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer
from typer import Argument, Option

from moiety import _core
from moiety._core import Error, InvalidArgumentError
from moiety.cli import advice, answers, benchmark, planning
from moiety.cli.conversation import Conversation
from moiety.cli.flags import SIZE_OPTION, engine_flags, sampling_flags, server_flags
from moiety.cli.spellings import ForgivingCommand, PlanCommand
from moiety.engine import client, hub
from moiety.llm import LLM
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

_SPELLINGS = "vLLM's spellings and its --config FILE work too, as do llama-server's common flags."


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print(_core.VERSION)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", "-v", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(cls=ForgivingCommand, epilog=_SPELLINGS)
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
            answers.note("this model has no chat template, so it continues the prompt")
            chat = False
        text = llm.chat_prompt([{"role": "user", "content": prompt}]) if chat else prompt
        stopwatch = answers.Stopwatch(llm)
        for chunk in llm.stream(text, params):
            stopwatch.count(chunk)
            answers.write(chunk.text, sys.stdout)
        print(flush=True)
        answers.note(stopwatch.report())


@app.command(cls=ForgivingCommand, epilog=_SPELLINGS)
@sampling_flags
@engine_flags
def chat(
    model: Model,
    *,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    engine: Flags,
    sampling: Flags,
) -> None:
    """Talk to a model. From a pipe, each line is a turn."""
    with LLM(model, **engine) as llm:
        Conversation(llm, SamplingParams(**sampling), system).run()


@app.command(cls=ForgivingCommand, epilog=_SPELLINGS)
@engine_flags
@server_flags
def serve(model: Model, *, server: Flags, engine: Flags) -> None:
    """Serve OpenAI's and Anthropic's APIs, metrics and a status page."""
    from moiety.server import run

    run.serve(model, ServerOptions(**server), engine)


@app.command(cls=ForgivingCommand, epilog=_SPELLINGS)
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


@app.command(cls=PlanCommand, epilog=_SPELLINGS)
@engine_flags
def plan(
    model: Model,
    *,
    hosts: Annotated[int, Option(min=1, max=1024, help="Hosts that share the ranks out, in order.")] = 1,
    host_memory: Annotated[
        int | None,
        Option(help="Each host's memory. Default: what is free here.", **SIZE_OPTION),
    ] = None,
    memory_bandwidth: Annotated[
        int | None,
        Option(
            help="The bytes a second that each host reads. Default: measured here.",
            **SIZE_OPTION,
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    engine: Flags,
) -> None:
    """Say whether a model fits, how to run it and how fast it will be, without reading its weights."""
    for name, size in (("host_memory", host_memory), ("memory_bandwidth", memory_bandwidth)):
        if size is not None and not 0 < size <= 1 << 50:
            raise InvalidArgumentError(f"{name} is {size}, but it must be from 1 to 1024T")
    if host_memory is None and engine["device"] != "cuda":
        host_memory = _core.Engine.host_memory()

    @functools.cache
    def bandwidth(ranks: int) -> float:
        return memory_bandwidth or _core.Engine.measure_bandwidth(
            engine["threads"] and min(engine["threads"] * ranks, 1024)
        )

    with planning.folder_of(model, hub.Download(engine["revision"], engine["download_dir"])) as path:
        name = "MODEL" if planning.is_config_file(model) else model
        advisor = advice.Advisor(name, path, advice.Hosts(hosts, host_memory, bandwidth))
        proposal = advisor.propose(engine)
        if as_json:
            print(json.dumps(advisor.verdict(proposal) | planning.as_dict(proposal.plan)))
        else:
            print(*advisor.lines(proposal), "", sep="\n")
            planning.show(proposal.plan)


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
        int | None,
        Option(help="The most to use. Default: a share of what is free.", **SIZE_OPTION),
    ] = None,
    join_timeout: Annotated[
        float, Option(help="Seconds to wait for the coordinator.")
    ] = _core.DEFAULT_JOIN_TIMEOUT,
    revision: Annotated[str | None, Option(help="A branch, tag or commit of the model on the hub.")] = None,
    download_dir: Annotated[str | None, Option(help="The cache of downloads.")] = None,
) -> None:
    """Be one rank of a coordinator on another host. MOIETY_CLUSTER_KEY must be the coordinator's."""
    values = {
        "--model": None
        if model is None
        else hub.find_weights(model, how=hub.Download(revision, download_dir)),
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
