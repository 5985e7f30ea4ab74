"""The flags that several commands share, made from the options that are annotated with a `Flag`."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_args

from typer import BadParameter, Option

from moiety._core import InvalidArgumentError
from moiety._flag import Flag
from moiety.engine import convert
from moiety.llm import LLM
from moiety.sampling_params import SamplingParams
from moiety.server.options import ServerOptions

Command = Callable[..., None]


def _parse_size(text: object) -> int:
    try:
        return convert.size("it", str(text))
    except InvalidArgumentError as error:
        raise BadParameter(str(error)) from None


SIZE_OPTION: dict[str, Any] = {"parser": _parse_size, "metavar": "<size>"}
"""The settings of an option that takes a size such as 32k."""


def _for_typer(parameter: inspect.Parameter, flag: Flag) -> inspect.Parameter:
    name = parameter.name.replace("_", "-")
    switch = f"--{name}/--no-{name}" if parameter.default is True else f"--{name}"
    spellings = [switch, *([flag.short] if flag.short else [])]
    option = Option(
        *spellings,
        help=flag.help,
        rich_help_panel=flag.panel,
        **(SIZE_OPTION if flag.is_size else {}),
    )
    annotation: Any = Annotated[
        int | None if flag.is_size else flag.type or get_args(parameter.annotation)[0], option
    ]
    default = parameter.default if flag.default is None else flag.default
    return parameter.replace(annotation=annotation, default=default)


def _flags(group: str, source: Callable[..., Any], first: str = "") -> Callable[[Command], Command]:
    """A decorator that replaces a command's parameter `group` with the flags of `source`'s parameters.

    The command gets their values as a dict. The help lists them as they are declared, but `first` first.
    A flag that the command has already, as --seed may be, goes to both.
    """
    parameters = sorted(inspect.signature(source).parameters.values(), key=lambda each: each.name != first)
    flags = [
        _for_typer(parameter, note)
        for parameter in parameters
        for note in get_args(parameter.annotation)
        if isinstance(note, Flag)
    ]

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.name != group]
        shared = {parameter.name for parameter in own}
        added = [flag for flag in flags if flag.name not in shared]

        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {flag.name: arguments[flag.name] for flag in flags}
            command(**{name: value for name, value in arguments.items() if name in shared}, **{group: values})

        wrapper.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *added]}
        return wrapper

    return decorate


engine_flags = _flags("engine", LLM)
server_flags = _flags("server", ServerOptions)
sampling_flags = _flags("sampling", SamplingParams, first="max_tokens")
