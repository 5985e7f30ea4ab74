"""The annotation that makes an option a command-line flag. It needs none of the command line's libraries."""

from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class Flag:
    """How an option appears on the command line: `name: Annotated[type, Flag(panel, help)]`."""

    panel: str
    help: str
    _: KW_ONLY
    short: str | None = None
    """A second spelling, such as "--dp"."""
    type: Any = None
    """The flag's type, where typer cannot read the option's own."""
    default: Any = None
    """The flag's default, where it is not the option's own."""
    is_size: bool = False
    """Whether the value may have a suffix, as in "32k"."""

    def __repr__(self) -> str:
        """Short, since `help` prints it for each parameter of a signature."""
        return "Flag(...)"
