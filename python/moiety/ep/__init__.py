"""Expert-parallel dispatch and combine. `moiety.ep.mooncake` and `moiety.ep.deepep` have the two Buffers."""

from moiety.ep._events import EventHandle, EventOverlap
from moiety.ep._group import Rendezvous
from moiety.ep.raw import RawBuffer, permute, unpermute

__all__ = ["EventHandle", "EventOverlap", "RawBuffer", "Rendezvous", "permute", "unpermute"]
