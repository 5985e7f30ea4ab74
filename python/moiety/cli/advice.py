"""`moiety plan`'s answer: whether a model fits, the command that runs it, and how fast that will be."""

import contextlib
import inspect
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from moiety import _core
from moiety._core import InvalidArgumentError
from moiety.engine.args import engine_options
from moiety.llm import LLM

Flags = dict[str, Any]

_LAYOUT = ("data_parallel_size", "tensor_parallel_size", "pipeline_parallel_size", "expert_parallel_size")
# The keywords of LLM that the engine never sees.
_PYTHON_ONLY = ("tokenizer", "trust_remote_code", "revision", "download_dir")
_WORKER_FLAGS = ("revision", "download_dir", "master_addr", "master_port")
# The share of a step in which decode reads weights at the full bandwidth.
_EFFICIENCY = 0.85


def _words(flags: Flags) -> Iterator[str]:
    """A command's words for the flags that differ from their defaults."""
    parameters = inspect.signature(LLM).parameters
    for name, value in flags.items():
        if value != parameters[name].default:
            yield f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
            if not isinstance(value, bool):
                yield str(value)


@dataclass(frozen=True)
class Hosts:
    """Equal hosts. Their memory is None where the ranks use GPUs, of which a plan knows nothing."""

    count: int
    memory_bytes: int | None
    bandwidth: Callable[[int], float]
    """A host's bytes a second, for that many ranks on it."""


@dataclass(frozen=True)
class Proposal:
    """A way to run a model, and its plan."""

    flags: Flags
    plan: _core.ModelPlan

    @property
    def ranks_per_host(self) -> int:
        return sum(rank.host == 0 for rank in self.plan.ranks)


class Advisor:
    """The plans of one model on some hosts. `model` is its name, and `path` has its settings."""

    def __init__(self, model: str, path: Path, hosts: Hosts) -> None:
        self._model = model
        self._path = path
        self._hosts = hosts

    def propose(self, flags: Flags) -> Proposal:
        """The plan for these flags. If they leave the layout open, it has a rank on each of several hosts."""
        count = self._hosts.count
        if count == 1 or flags["expert_only_ranks"] or any(flags[name] for name in _LAYOUT):
            return self._plan(flags)
        # Stages send the least between hosts, and hold no weight twice. A model may have too few layers.
        with contextlib.suppress(InvalidArgumentError):
            return self._plan(flags | {"pipeline_parallel_size": count})
        return self._plan(flags | {"data_parallel_size": count})

    def _plan(self, flags: Flags) -> Proposal:
        options = engine_options({name: value for name, value in flags.items() if name not in _PYTHON_ONLY})
        options.model = self._path
        return Proposal(flags, _core.Engine.plan(options, self._hosts.count, self._hosts.memory_bytes))

    def remedies(self, short: Proposal) -> Iterator[tuple[str, Proposal]]:
        """Ways to run a model that does not fit, each with what it changes."""
        flags = short.flags
        if flags["max_model_len"] or flags["kv_cache_memory_bytes"]:
            shorter = self._plan(flags | {"max_model_len": None, "kv_cache_memory_bytes": None})
            if not shorter.plan.shortfall:
                yield "with a smaller KV cache", shorter
        for bits in () if flags["quantization"] else ("int8", "int4"):
            with contextlib.suppress(_core.Error):
                if not (smaller := self._plan(flags | {"quantization": bits})).plan.shortfall:
                    yield f"quantised to {bits}, which changes the results", smaller
                    break
        if advised := short.plan.advised_expert_memory_bytes:
            on_disk = self._plan(flags | {"expert_memory_bytes": advised})
            if not on_disk.plan.shortfall:
                yield "with some experts on disk", on_disk

    def tokens_per_s(self, proposal: Proposal) -> float | None:
        """One stream's decode, without drafts and with a disk that takes no time."""
        if self._hosts.memory_bytes is None:
            return None
        return (
            _EFFICIENCY
            * self._hosts.bandwidth(proposal.ranks_per_host)
            / proposal.plan.decode_bytes_per_token
        )

    def commands(self, proposal: Proposal) -> list[str]:
        """The server's command, and one for each kind of rank on the other hosts."""
        flags, ranks = proposal.flags, proposal.plan.ranks
        if self._hosts.count > 1:
            address = flags["master_addr"] or "FIRST_HOST"
            flags = flags | {"master_addr": address, "local_ranks": proposal.ranks_per_host}
        worker = ["worker", self._model, *_words({name: flags[name] for name in _WORKER_FLAGS})]
        kinds = dict.fromkeys(rank.role.replica is None for rank in ranks if rank.host > 0)
        workers = [[*worker, "--expert-only"] if is_expert_only else worker for is_expert_only in kinds]
        return [shlex.join(["moiety", *each]) for each in (["serve", self._model, *_words(flags)], *workers)]

    def verdict(self, proposal: Proposal) -> Flags:
        """The answer for `--json`."""
        plan, is_known = proposal.plan, self._hosts.memory_bytes is not None
        return {
            "fits": not plan.shortfall if is_known else None,
            "shortfall": self._shortfall(plan) or None,
            "host_memory_bytes": self._hosts.memory_bytes,
            "commands": self.commands(proposal),
            "decode_tokens_per_s": self.tokens_per_s(proposal),
            "remedies": [self.verdict(each) for _, each in self.remedies(proposal)] if plan.shortfall else [],
        }

    def _shortfall(self, plan: _core.ModelPlan) -> str:
        return plan.shortfall.replace(str(self._path.absolute()), self._model)

    def lines(self, proposal: Proposal) -> Iterator[str]:
        """The answer in words."""
        plan = proposal.plan
        if self._hosts.memory_bytes is None:
            yield "Compare each rank's total with a GPU's memory."
            yield from self._how_to_run(proposal)
        elif not plan.shortfall:
            yield f"It fits: {self._memory(plan)}."
            yield from self._how_to_run(proposal)
        else:
            yield f"It does not fit: it would take {self._memory(plan)}."
            remedies = list(self.remedies(proposal))
            for change, remedy in remedies:
                yield f"It fits {change}: {self._memory(remedy.plan)}."
                yield from self._how_to_run(remedy)
            if not remedies:
                yield self._shortfall(plan)

    def _memory(self, plan: _core.ModelPlan) -> str:
        count = self._hosts.count
        totals = [0] * count
        for rank in plan.ranks:
            totals[rank.host] += rank.weight_bytes + rank.kv_cache_bytes + rank.working_bytes
        where = "" if count == 1 else f" on the fullest of {count} hosts"
        share = f"{decimal(max(totals))} of {decimal(self._hosts.memory_bytes or 0)}"
        return f"{share}{where}, with {cache_purpose(plan)}"

    def _how_to_run(self, proposal: Proposal) -> Iterator[str]:
        serve, *workers = self.commands(proposal)
        yield f"    {serve}"
        for worker in workers:
            yield f"    {worker}  # on the other hosts, once for each rank; all need one MOIETY_CLUSTER_KEY"
        if speed := self.tokens_per_s(proposal):
            bandwidth = decimal(round(self._hosts.bandwidth(proposal.ranks_per_host)))
            line = f"    One stream decodes at about {speed:.1f} tokens/s, with {bandwidth}/s from memory"
            read = round(proposal.plan.disk_bytes_per_token)
            yield line + (
                f", unless the disk is slower: each token reads {decimal(read)} from it" if read else ""
            )


def cache_purpose(plan: _core.ModelPlan) -> str:
    return f"{plan.sequences} sequence{'' if plan.sequences == 1 else 's'} of {plan.context:,} tokens"
