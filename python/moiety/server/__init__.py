"""The OpenAI-compatible server. Its web libraries are imported only with `moiety.server.run`."""
