"""Reading vLLM's and llama-server's command lines: their words become moiety's own before typer sees them."""

import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from typer.core import TyperCommand, TyperOption

from moiety._core import InvalidArgumentError
from moiety.engine import convert, vllm_options
from moiety.sampling_params import MODEL_PARAMS

# A dot leads into a JSON object, as it does in vLLM.
_ALIASES = {
    "-cc": "--compilation-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-O": "--optimization-level",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
    "--rope-scaling": "--hf-overrides.rope_scaling",
    "--rope-theta": "--hf-overrides.rope_theta",
    # llama-server's.
    **dict.fromkeys(["-m", "-hf", "--hf-repo"], "--model"),
    **dict.fromkeys(["-a", "--alias"], "--served-model-name"),
    **dict.fromkeys(["-c", "--ctx-size"], "--max-model-len"),
    **dict.fromkeys(["-np", "--parallel"], "--max-num-seqs"),
    **dict.fromkeys(["-ub", "--ubatch-size"], "--max-num-batched-tokens"),
    "-t": "--threads",
    "--chat-template-file": "--chat-template",
    "--chat-template-kwargs": "--default-chat-template-kwargs",
    "--repeat-penalty": "--repetition-penalty",
    "--temp": "--temperature",
}
# llama-server's switches that cannot change a result.
_LLAMA_SWITCHES = ("--jinja", "--metrics", "--mlock", "--no-mmap", "--no-webui", "-cb", "--cont-batching")
# Ignored flags that take any number of values, each with the pattern of a value.
_IGNORED_WITH_VALUES = {
    **dict.fromkeys(["-b", "--batch-size", "-tb", "--threads-batch", "--cache-reuse"], r"\d+"),
    **dict.fromkeys(["-fa", "--flash-attn"], "on|off|auto|0|1"),
    "--numa": "distribute|isolate|numactl",
    **dict.fromkeys(["--cuda-graph-sizes", "--cudagraph-capture-sizes"], r"\d+"),  # These two are vLLM's.
}
_LLAMA_REFUSED = {
    **dict.fromkeys(
        ["-ngl", "--gpu-layers", "--n-gpu-layers"],
        "all layers run on CPUs, or with --device cuda all on GPUs",
    ),
    **dict.fromkeys(
        ["-ot", "--override-tensor", "-ncmoe", "--n-cpu-moe"], "--cpu-moe keeps the experts on CPUs"
    ),
    **dict.fromkeys(
        ["-ctk", "-ctv", "--cache-type-k", "--cache-type-v"], "--kv-cache-dtype fp8 halves the cache"
    ),
    **dict.fromkeys(["-md", "--model-draft"], "drafts need no second model; see --speculative-config"),
    **dict.fromkeys(
        ["-n", "--n-predict"], "give --max-tokens, or max_new_tokens in --override-generation-config"
    ),
    **dict.fromkeys(["--frequency-penalty", "--presence-penalty"], "send it with each request"),
    "--mmproj": "moiety runs only the text model",
    "--reasoning-format": "reasoning always comes apart from the content; see --reasoning-parser",
}
# The values with which vLLM and llama-server ask for a flag's default.
_DEFAULTS = {"--max-model-len": ("auto", "-1", "0"), "--threads": ("-1",)}
_FLAG = re.compile(r"--?[A-Za-z].*", re.DOTALL)

_Values = dict[TyperOption, list[tuple[str, str | None]]]
"""Each option's spellings and values, in order."""


def _read_config(path: str) -> list[str]:
    """The words that vLLM's YAML file of options stands for."""
    try:
        with Path(path).expanduser().open("rb") as file:
            options = yaml.safe_load(file)
    except (OSError, RuntimeError, yaml.YAMLError) as error:
        raise InvalidArgumentError(f"--config cannot be read: {' '.join(str(error).split())}") from None
    if not isinstance(options, dict | None) or "config" in (options or ()):
        raise InvalidArgumentError(f"--config {path} must map the names of other flags to their values")
    words = []
    for name, value in (options or {}).items():
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                text = json.dumps(item, default=str) if isinstance(item, dict | bool) else str(item)
                words.append(f"--{str(name).lstrip('-')}={text}")
    return words


def _json_value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text


def _set_member(values: _Values, option: TyperOption, path: list[str], value: str) -> None:
    flag = option.opts[0]
    inner = whole = convert.json_object(flag, values[option][-1][1]) if option in values else {}
    for key in path[:-1]:
        inner[key] = convert.json_object(f"{flag}.{key}", inner.get(key, {}))
        inner = inner[key]
    inner[path[-1].replace("-", "_")] = _json_value(value)
    values[option] = [(flag, json.dumps(whole))]


class _CommandLine:
    """A command's words, sorted into its options, its arguments and what is ignored."""

    def __init__(self, options: Mapping[str, TyperOption], words: Sequence[str]) -> None:
        self._options = options
        self._words = deque(words)
        self.values: _Values = {}
        self.members: list[tuple[TyperOption, list[str], str]] = []
        """Members of options that are JSON objects, each with its path."""
        self.arguments: list[str] = []
        self.unknown: list[str] = []
        self.ignored: list[str] = []
        self.configs: list[str] = []
        self._last_listed: tuple[TyperOption, int] | None = None
        while self._words:
            word = self._words.popleft()
            if word == "--":
                self.arguments += self._words
                break
            if _FLAG.fullmatch(word):
                self._read_flag(word)
            else:
                self.arguments.append(word)

    def take_model_from_list(self) -> None:
        """Read `--served-model-name NAME MODEL` so, where nothing else names a model."""
        if self._last_listed and not self.arguments:
            option, index = self._last_listed
            self.arguments.append(self.values[option].pop(index)[1] or "")

    def _read_flag(self, word: str) -> None:
        spelled, has_value, text = re.sub(r"^-O(\d)$", r"-O=\1", word).partition("=")
        inline = text if has_value else None
        first, *path = spelled.split(".")
        first = first.replace("_", "-")
        flag, *start = _ALIASES.get(first, first).split(".")
        name = flag.lstrip("-").replace("-", "_")
        if name in MODEL_PARAMS and flag not in self._options:  # A server has only defaults for sampling.
            flag, start = "--override-generation-config", [name]

        if option := self._options.get(flag):
            if option.is_flag:
                self._set_switch(option, flag, inline)
            elif start or path:
                self.members.append((option, [*start, *path], self._value(spelled, inline)))
            else:
                self._set(option, flag, self._value(spelled, inline))
        elif flag in ("--model", "--config"):
            (self.arguments if flag == "--model" else self.configs).append(self._value(spelled, inline))
        elif self._skip(flag, name, inline):
            self.ignored.append(first)
        else:
            self.unknown.append(spelled)

    def _value(self, flag: str, inline: str | None) -> str:
        if inline is None and not self._words:
            raise InvalidArgumentError(f"{flag} needs a value")
        return self._words.popleft() if inline is None else inline

    def _has_value(self) -> bool:
        return bool(self._words) and not self._words[0].startswith("-")

    def _set_switch(self, option: TyperOption, flag: str, inline: str | None) -> None:
        is_on = _json_value(inline or "true")
        if is_on not in (True, False):
            raise InvalidArgumentError(f"{flag} is {inline!r}, but it must be true or false")
        opposite = option.opts if flag in option.secondary_opts else option.secondary_opts
        self.values[option] = [(each, None) for each in ([flag] if is_on else opposite[:1])]

    def _set(self, option: TyperOption, flag: str, value: str) -> None:
        if value in _DEFAULTS.get(flag, ()):
            self.values[option] = []
            return
        values = self.values.setdefault(option, [])
        values.append((flag, value))
        while option.multiple and self._has_value():
            self._last_listed = option, len(values)
            values.append((flag, self._words.popleft()))

    def _skip(self, flag: str, name: str, inline: str | None) -> bool:
        """Pass over a flag of another server that cannot change a result. Raise for one that can."""
        if reason := _LLAMA_REFUSED.get(flag) or (inline != "false" and vllm_options.REFUSED.get(name)):
            raise InvalidArgumentError(f"{flag} is not supported: {reason}")
        if pattern := _IGNORED_WITH_VALUES.get(flag):
            while inline is None and self._words and re.fullmatch(pattern, self._words[0]):
                self._words.popleft()
            return True
        if name in vllm_options.IGNORED_VALUES or name in vllm_options.IGNORED_CHOICES:
            vllm_options.check_ignorable(name, self._value(flag, inline))
        return flag in _LLAMA_SWITCHES or name.removeprefix("no_") in vllm_options.KNOWN


def _options_of(command: TyperCommand, ctx: Any) -> list[TyperOption]:
    return [each for each in command.get_params(ctx) if isinstance(each, TyperOption)]


class ForgivingCommand(TyperCommand):
    """A command that also takes the spellings of vLLM and llama-server, and vLLM's --config FILE."""

    def ignored_options(self, ctx: Any) -> list[TyperOption]:
        """Another command's options, which this one passes over."""
        return []

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = _options_of(self, ctx)
        options = {
            word: option
            for option in [*self.ignored_options(ctx), *own]
            for word in [*option.opts, *option.secondary_opts]
        }
        given = _CommandLine(options, args)
        # The command line overrides the files.
        lines = [*(_CommandLine(options, _read_config(path)) for path in given.configs), given]
        if not any(line.arguments for line in lines):
            given.take_model_from_list()
        values: _Values = {}
        for line in lines:
            values |= line.values
            for member in line.members:
                _set_member(values, *member)
        words = [
            word for option in own for pair in values.get(option, ()) for word in pair if word is not None
        ]
        others = [option.opts[0] for option in values if option not in own]
        arguments = next((line.arguments for line in reversed(lines) if line.arguments), [])
        unknown = [word for line in lines for word in line.unknown]
        rest = super().parse_args(ctx, [*unknown, *words, "--", *arguments])
        vllm_options.report_ignored([*(flag for line in lines for flag in line.ignored), *others])
        return rest


class PlanCommand(ForgivingCommand):
    """A command that takes a whole line of `moiety serve`."""

    def ignored_options(self, ctx: Any) -> list[TyperOption]:
        return _options_of(ctx.parent.command.get_command(ctx, "serve"), ctx)
