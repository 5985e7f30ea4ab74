"""`moiety chat` on a pseudo-terminal, as an emulator of one shows it."""

import os
import sys
import time

import pexpect
import pyte
import pytest

import texts
from moiety import LLM, SamplingParams

UP, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x03", "\x04"
LETTERS = ["--temperature", "0", "--ignore-eos"]


class Terminal:
    def __init__(self, *arguments):
        command = ["-m", "moiety", "chat", *map(str, arguments)]
        self.process = pexpect.spawn(
            sys.executable, command, env=os.environ | {"TERM": "xterm"}, dimensions=(500, 200)
        )
        self.screen = pyte.Screen(200, 500)
        self.screen.write_process_input = self.process.send
        self._stream = pyte.ByteStream(self.screen)
        self.written = b""
        self.await_prompt()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.close(force=True)

    def read_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, self.text()
            self._stream.feed(data := self.process.read_nonblocking(1 << 16, 60))
            self.written += data

    def await_prompt(self):
        """Waits for the next prompt, by the code with which it turns bracketed paste on."""
        start = len(self.written)
        self.read_until(lambda: b"\x1b[?2004h" in self.written[start:] and self.screen.cursor.x == 2)

    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).strip()

    def enter(self, keys):
        """Returns what appears before the next prompt."""
        self.screen.reset()
        self.process.send(keys + "\r")
        self.await_prompt()
        return self.text()


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    template = "{# <think> #}{% for m in messages %}{{ m.content }};{% endfor %}"
    texts.write_reciter(
        folder, "<think>\nA thought.\n</think>\n\nAn answer.", template, ["<think>", "</think>"]
    )
    return folder


def test_editing_history_and_a_paste_make_the_turns(tmp_path):
    # Only letters are drawn, so that the screen shows each answer as it is.
    model = tmp_path / "letters"
    texts.write_byte_model(model)
    texts.keep_to_letters(model)
    with Terminal(model, *LETTERS, "--max-tokens", 30) as terminal, LLM(model) as llm:
        assert not any("Loading" in line and "moiety" in line for line in terminal.screen.display)
        messages = []
        for keys, text in [
            (f"ac{LEFT}b", "abc"),
            (f"{UP}d", "abcd"),
            ("\x1b[200~one\r\ntwo\rthree\x1b[201~", "one\ntwo\nthree"),
            ("/clear", None),
            ("x\x1b\ry", "x\ny"),
        ]:
            shown = terminal.enter(keys)
            if text is None:
                messages = []
                continue
            messages.append({"role": "user", "content": text})
            params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=30)
            answer = llm.chat(messages, params)[0].outputs[0].text
            assert f"\n{answer}\n[the answer has reached --max-tokens]" in shown
            messages.append({"role": "assistant", "content": answer})
        terminal.process.send(CTRL_D)
        terminal.process.expect(pexpect.EOF)
        assert terminal.process.wait() == 0


def test_ctrl_c_stops_the_answer_and_keeps_the_model(text_model):
    flags = ["--max-tokens", 150_000, "--hf-overrides", '{"max_position_embeddings": 200000}']
    with Terminal(text_model, *flags, "--ignore-eos", "--dp", 2) as terminal:
        for _ in range(2):
            terminal.process.send("Hi\r")
            start = len(terminal.written)
            terminal.read_until(lambda: len(terminal.written) > start + 1000)  # noqa: B023
            terminal.process.send(CTRL_C)
            terminal.await_prompt()
            assert "[stopped]" in terminal.text()
        terminal.process.send("half a line" + CTRL_C)
        terminal.await_prompt()
        assert b"warning" not in terminal.written
        assert terminal.process.isalive()


def test_reasoning_is_dim_and_a_full_context_is_survived(thinker):
    with Terminal(thinker, "--temperature", 0, "--max-model-len", 100) as terminal:
        assert "A thought.\n\nAn answer.\n[" in terminal.enter("x" * 40)
        assert b"\x1b[2mA" in terminal.written and b"<think>" not in terminal.written
        assert "does not fit in the context of 100 tokens" in terminal.enter("x" * 100)
        shown = terminal.enter("x" * 40)
        assert "the oldest 2 messages are forgotten" in shown and "An answer." in shown
        assert "the answer has filled the context" in terminal.enter("x" * 97)
