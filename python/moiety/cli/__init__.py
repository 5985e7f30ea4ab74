"""The `moiety` command line."""

from moiety.cli.commands import Flags, Model, app, bench, chat, generate, main, plan, serve, worker

__all__ = ["Flags", "Model", "app", "bench", "chat", "generate", "main", "plan", "serve", "worker"]
