"""The engine's health and load, for /health, /metrics and the status page."""

import time
from typing import Any, Literal, NamedTuple

from moiety import _core

_WINDOW_SECONDS = 30
_DISK_STATS = (
    *("expert_hits", "expert_misses", "expert_bytes_read"),
    *("weight_cache_hits", "weight_cache_misses", "weight_cache_bytes_read"),
    *("restored_tokens", "kv_bytes_read", "kv_bytes_written", "kv_bytes_on_disk"),
)


class _Rows(NamedTuple):
    """A snapshot of the expert rows that each rank has computed."""

    time: float
    by_rank: dict[int, int]


class Status:
    """The source of the health and status reports."""

    def __init__(self, engine: _core.Engine, model_name: str) -> None:
        self.engine = engine
        self.model_name = model_name
        self._older = self._newer = _Rows(time.monotonic(), {})

    def health(self) -> dict[str, Any]:
        health, ranks = self.engine.health(), self.engine.ranks()
        up = sum(rank.state == "up" for rank in ranks)
        state: Literal["ok", "degraded", "down"]
        state = "down" if not health.serving else "ok" if up == len(ranks) else "degraded"
        return {
            "status": state,
            "ranks": len(ranks),
            "ranks_up": up,
            "uncovered_experts": health.uncovered_experts,
        }

    def imbalance(self) -> float:
        """The busiest rank's expert rows over the mean, since a snapshot at least half a minute old."""
        now = _Rows(time.monotonic(), {r.rank: r.expert_rows for r in self.engine.ranks() if r.state == "up"})
        if now.time - self._newer.time > _WINDOW_SECONDS:
            self._older, self._newer = self._newer, now
        rows = [count - self._older.by_rank.get(rank, 0) for rank, count in now.by_rank.items()]
        return max(rows) * len(rows) / sum(rows) if sum(rows) else 1.0

    def report(self) -> dict[str, Any]:
        stats = self.engine.stats()
        totals = ("computed_tokens", "generated_tokens", "prompt_tokens", "cached_tokens", "failovers")
        drafts = ("drafts", "draft_tokens", "accepted_tokens")
        gauges = ("running_requests", "waiting_requests", "kv_cache_usage")
        return {
            "model": self.model_name,
            "clock": time.monotonic(),
            "health": self.health(),
            "imbalance": self.imbalance(),
            "stats": _fields(stats, *totals, *drafts, *gauges, *_DISK_STATS),
            "ranks": [
                _fields(
                    rank, "rank", "state", "host", "pid", "threads", "kernels", "weight_bytes", "expert_rows"
                )
                | _fields(rank.role, "stage", "replica", "slice")
                for rank in self.engine.ranks()
            ],
            "failures": [
                _fields(failure, "time", "rank", "reason") for failure in self.engine.health().failures
            ],
            "expert_load": self.engine.expert_load(),
        }


def _fields(struct: object, *names: str) -> dict[str, Any]:
    return {name: getattr(struct, name) for name in names}
