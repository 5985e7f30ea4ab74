"""The flags that several commands share, made from the options that are annotated with a `Flag`."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args

from typer import Option

from moiety._flag import Flag
from moiety.llm import LLM
from moiety.sampling_params import SamplingParams
from moiety.server.options import ServerOptions

Command = Callable[..., None]


def _for_typer(parameter: inspect.Parameter, flag: Flag) -> inspect.Parameter:
    name = parameter.name.replace("_", "-")
    switch = f"--{name}/--no-{name}" if parameter.default is True else f"--{name}"
    option = Option(switch, *([flag.short] if flag.short else []), help=flag.help, rich_help_panel=flag.panel)
    annotation: Any = Annotated[flag.type or get_args(parameter.annotation)[0], option]
    default = parameter.default if flag.default is None else flag.default
    return parameter.replace(annotation=annotation, default=default)


def _flags(group: str, source: Callable[..., Any], first: str = "") -> Callable[[Command], Command]:
    """A decorator that replaces a command's parameter `group` with the flags of `source`'s parameters.

    The command gets their values as a dict. The help lists them as they are declared, but `first` first.
    """
    parameters = sorted(inspect.signature(source).parameters.values(), key=lambda each: each.name != first)
    flags = [
        _for_typer(parameter, note)
        for parameter in parameters
        for note in get_args(parameter.annotation)
        if isinstance(note, Flag)
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {flag.name: arguments.pop(flag.name) for flag in flags}
            command(**arguments, **{group: values})

        own = [p for p in inspect.signature(command).parameters.values() if p.name != group]
        wrapper.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *flags]}
        return wrapper

    return decorate


engine_flags = _flags("engine", LLM)
server_flags = _flags("server", ServerOptions)
sampling_flags = _flags("sampling", SamplingParams, first="max_tokens")
