"""Serves a model from an installed moiety, and prints the tokens that examples/generate.cpp would."""

import importlib.util
import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

assert importlib.util.find_spec("torch") is None
command = [Path(sys.executable).with_name("moiety"), "serve", sys.argv[1], "--dp", "2", "--port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        for line in server.stderr:
            print(line, end="", file=sys.stderr)
            if found := re.search(r"serving on (\S+)", line):
                break

        def call(path, **fields):
            body = json.dumps(fields).encode() if fields else None
            with urllib.request.urlopen(found[1] + path, body, timeout=60) as response:
                return response.read()

        assert b"<canvas" in call("/")
        structure = {"type": "json_object", "schema": {"const": ["installed"]}}
        chat = call(
            "/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], response_format=structure
        )
        assert json.loads(json.loads(chat)["choices"][0]["message"]["content"]) == ["installed"]
        answer = call(
            "/v1/completions", prompt=[5, 6, 7], temperature=0, max_tokens=32, return_token_ids=True
        )
        print(*json.loads(answer)["choices"][0]["token_ids"], "")
    finally:
        server.terminate()
        print(server.stderr.read(), end="", file=sys.stderr)
assert server.returncode == 0
