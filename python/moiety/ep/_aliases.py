"""The import names of DeepEP and Mooncake, for programs whose imports cannot be changed."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec

from moiety._core import Error
from moiety.ep import deepep, mooncake

_ALIASES = {
    "deep_ep": deepep,
    "mooncake.ep": mooncake,
    "mooncake.mooncake_ep_buffer": mooncake,
    "mooncake.mooncake_elastic_buffer": mooncake,
}


def install_aliases() -> None:
    """Make `deep_ep` and Mooncake's expert-parallel modules import as moiety's, in this process.

    The rest of an installed `mooncake`, such as its transfer engine, stays its own.
    """
    for name, module in _ALIASES.items():
        if sys.modules.get(name) not in (None, module):
            raise Error(f"{name} has been imported already: call install_aliases before that")
    if "mooncake" not in sys.modules and find_spec("mooncake") is None:
        sys.modules["mooncake"] = module_from_spec(ModuleSpec("mooncake", None, is_package=True))
    package = importlib.import_module("mooncake")
    sys.modules.update(_ALIASES)
    for name in _ALIASES:
        if name.startswith("mooncake."):
            setattr(package, name.removeprefix("mooncake."), mooncake)
