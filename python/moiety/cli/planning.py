"""`moiety plan`: showing the memory that a layout needs and the failures that it survives."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from moiety import _core
from moiety._core import CheckpointError
from moiety.cli.advice import cache_purpose
from moiety.engine import hub

_WIRE = ("dispatch", "combine", "all_reduce", "pipeline")
_DISK = ("expert_bytes", "expert_hit_rate", "disk_bytes_per_token", "kv_cache_dir_tokens")
_RANK = (
    "rank",
    "host",
    "first_layer",
    "last_layer",
    "expert_slices",
    "weight_bytes",
    "kv_cache_bytes",
    "working_bytes",
    "loss_is_survivable",
)


def is_config_file(model: str) -> bool:
    return os.path.isfile(model) and not hub.is_gguf(model)  # noqa: PTH113


@contextmanager
def folder_of(model: str, how: hub.Download = hub.USUAL) -> Iterator[Path]:
    """The model's folder or GGUF file, or a folder that stands in for it if `model` is a config file."""
    if not is_config_file(model):
        with hub.preview(model, how=how) as path:
            yield _checked(path, model)
    elif (path := Path(model).absolute()).name == "config.json":
        yield _checked(path.parent, str(path.parent))
    else:
        with tempfile.TemporaryDirectory(prefix="moiety-") as folder:
            Path(folder, "config.json").symlink_to(path)
            try:
                yield _checked(Path(folder), path.name)
            except CheckpointError as error:
                message = str(error).replace(f"{folder}/config.json", model).replace(folder, model)
                raise CheckpointError(message) from None


def _checked(folder: Path, name: str) -> Path:
    # Some NVFP4 checkpoints name their format only in a second file, and without it would be planned as BF16.
    if folder.is_dir() and "nvfp4" in Path(name).name.lower():
        config = folder / "config.json"
        if [*folder.iterdir()] == [config] and config.is_file() and b"fp4" not in config.read_bytes().lower():
            raise CheckpointError(
                f"{name} is NVFP4 by its name but not by its config, so a plan needs hf_quant_config.json"
            )
    return folder


def as_dict(plan: _core.ModelPlan) -> dict[str, Any]:
    def fields(struct: object, *names: str) -> dict[str, Any]:
        return {name: getattr(struct, name) for name in names}

    wire = {name: round(value) for name, value in fields(plan.wire_bytes_per_token, *_WIRE).items()}
    return {
        **fields(
            plan,
            "parameters",
            "active_parameters",
            "mapped_parameters",
            "expert_slices",
            "kv_cache_tokens",
            "sequences",
            "context",
        ),
        **fields(plan, *_DISK),
        "wire_bytes_per_token": wire | {"total": sum(wire.values())},
        "survives_loss_of_host": plan.survives_loss_of_host,
        "ranks": [
            fields(rank, *_RANK) | fields(rank.role, "stage", "replica", "slice") for rank in plan.ranks
        ],
    }


def _which(kind: str, survivable: list[bool]) -> str:
    if all(survivable):
        return f"any one {kind}"
    numbers = [str(number) for number, survives in enumerate(survivable) if survives]
    return f"{kind} {' or '.join(numbers)}" if numbers else f"no {kind}"


def _experts_advice(plan: _core.ModelPlan) -> str:
    experts = f"Routed experts: {decimal(plan.expert_bytes)}"
    if not plan.disk_bytes_per_token:
        return f"{experts}, all in memory. --expert-memory-bytes can leave some on disk"
    read = round(plan.disk_bytes_per_token)
    return (
        f"{experts}. With even routing, {plan.expert_hit_rate:.0%} of a token's experts are in memory\n"
        f"From disk, per token: {decimal(read)}, so each GB/s allows {1e9 / read:.2f} tokens/s"
    )


def show(plan: _core.ModelPlan) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in ("Rank", "Host", "Replica", "Slice", "Layers", "Experts", "Weights", "KV cache", "Total"):
        table.add_column(title, justify="right", no_wrap=True)
    for rank in plan.ranks:
        role = rank.role
        sizes = (
            rank.weight_bytes,
            rank.kv_cache_bytes,
            rank.weight_bytes + rank.kv_cache_bytes + rank.working_bytes,
        )
        table.add_row(
            *map(
                str,
                (rank.rank, rank.host, *(("-", "-") if role.replica is None else (role.replica, role.slice))),
            ),
            f"{rank.first_layer}-{rank.last_layer}",
            f"{rank.expert_slices / plan.expert_slices:g}",
            *map(decimal, sizes),
        )
    wire = as_dict(plan)["wire_bytes_per_token"]
    parts = [f"{name.replace('_', '-')} {decimal(wire[name])}" for name in _WIRE if wire[name]]
    losses = [_which("rank", [rank.loss_is_survivable for rank in plan.ranks])]
    if len(plan.survives_loss_of_host) > 1:
        losses.append(_which("host", plan.survives_loss_of_host))

    total, active = plan.parameters / 1e9, plan.active_parameters / 1e9
    print(f"{total:.2f} B parameters, of which a token uses {active:.2f} B")
    Console(highlight=False).print(table)
    print(f"Slices per expert: {plan.expert_slices}")
    if plan.mapped_parameters:
        print(f"Read from the files, in no rank's total: {plan.mapped_parameters / 1e9:.2f} B parameters")
    print(_experts_advice(plan))
    on_disk = f", and {plan.kv_cache_dir_tokens:,} on disk" if plan.kv_cache_dir_tokens else ""
    print(f"KV cache: {plan.kv_cache_tokens:,} tokens per replica, for {cache_purpose(plan)}{on_disk}")
    print(f"Between ranks, per token: {', '.join(parts) or 'nothing'}")
    print(f"Goes on without loading after the loss of: {', '.join(losses)}")
