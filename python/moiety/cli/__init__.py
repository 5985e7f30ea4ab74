"""The `moiety` command line."""

from moiety.cli.commands import app, bench, chat, generate, main, plan, serve, worker

__all__ = ["app", "bench", "chat", "generate", "main", "plan", "serve", "worker"]
