"""Expert-parallel dispatch and combine. `moiety.ep.mooncake` and `moiety.ep.deepep` have the buffers."""

from moiety.ep._aliases import install_aliases
from moiety.ep._events import EventHandle, EventOverlap
from moiety.ep._group import Rendezvous
from moiety.ep.raw import RawBuffer, permute, unpermute

__all__ = [
    "EventHandle",
    "EventOverlap",
    "RawBuffer",
    "Rendezvous",
    "install_aliases",
    "permute",
    "unpermute",
]
