"""`headrace chat`, through pipes and through a pseudo-terminal."""

import ctypes.util
import os
import pty
import re
import select
import subprocess
import termios
import time
import tty

import pytest
from api import wait_until
from checkpoints import write_tiny

from server import Server, headrace_binary

FLAGS = ("--device", "cpu", "--dtype", "float32", "--seed", "3")
UP, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x03", "\x04"
HAS_LIBEDIT = ctypes.util.find_library("edit") is not None
SUMMARY = r"\d+ tokens, [\d.]+ tokens/s, [\d.]+ s to the first"

# A refusal is a way to see what the model would have been asked.
TEMPLATE = """{%- if messages[-1].content.startswith("?") %}
{{- raise_exception("asked %d: %s." % (messages | length, messages[-1].content | replace("\n", "/"))) }}{% endif %}
{#- <think> #}{%- for message in messages %}{{ message.content }}<|im_end|>{% endfor %}<think>"""


def pipe(model, text, *flags):
    command = [headrace_binary(), "chat", str(model), *FLAGS, *flags]
    return subprocess.run(command, input=text.encode(), capture_output=True, timeout=300, check=False)


class Terminal:
    def __init__(self, model, *flags):
        self._file, far_end = pty.openpty()
        termios.tcsetwinsize(far_end, (24, 80))
        command = ["setsid", "--ctty", headrace_binary(), "chat", str(model), *FLAGS, *flags]
        env = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
        self.process = subprocess.Popen(command, stdin=far_end, stdout=far_end, stderr=far_end, env=env)
        os.close(far_end)
        self._unread = b""

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._file)

    def type(self, keys):
        os.write(self._file, keys.encode())

    def expect(self, pattern):
        """All that is shown up to the end of the pattern."""
        deadline = time.monotonic() + 60
        while not (match := re.search(pattern.encode(), self._unread)):
            assert select.select([self._file], [], [], max(deadline - time.monotonic(), 0))[0], self._unread
            self._unread += os.read(self._file, 1 << 16)
        shown, self._unread = self._unread[: match.end()], self._unread[match.end() :]
        return shown.decode()

    def enter(self, keys, pattern):
        self.expect("> ")
        if HAS_LIBEDIT:  # It takes over the terminal only after it has shown the prompt.
            wait_until(lambda: not termios.tcgetattr(self._file)[tty.LFLAG] & termios.ICANON)
        self.type(keys)
        return self.expect(pattern)


@pytest.fixture
def terminal(tmp_path):
    write_tiny(tmp_path, "llama", max_position_embeddings=1 << 16)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    terminal = Terminal(tmp_path, "--temperature", "0")
    yield terminal
    terminal.close()


def test_piped_lines_get_the_replies_of_the_api_without_control_characters(tiny_checkpoint):
    messages, replies = [{"role": "system", "content": "Be brief."}], []
    with Server(tiny_checkpoint("llama"), *FLAGS) as server:
        for question in ("One?", "Two?", "Three?"):
            messages.append({"role": "user", "content": question})
            replies.append(server.chat(messages, max_tokens=300, temperature=50)["choices"][0]["message"]["content"])
            messages.append({"role": "assistant", "content": replies[-1]})
    assert "\x1b" in "".join(replies)
    shown = [re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", reply.replace("\r", "")) for reply in replies]

    flags = ("--system-prompt", "Be brief.", "--max-tokens", "300", "--temperature", "50")
    result = pipe(tiny_checkpoint("llama"), "One?\r\n\nTwo?\nThree?", *flags)
    assert (result.returncode, result.stdout.decode()) == (0, "".join(text.removesuffix("\n") + "\n" for text in shown))
    assert len(re.findall(SUMMARY, result.stderr.decode())) == 3
    assert b"\x1b" not in result.stderr


def test_a_refusal_ends_a_pipe(tiny_checkpoint):
    result = pipe(tiny_checkpoint("llama"), "~" * 100 + "\nHello\n", "--max-model-len", "64")
    assert (result.returncode, result.stdout) == (1, b"")
    assert b"too long" in result.stderr


def test_ctrl_c_stops_a_reply_and_ctrl_d_leaves(terminal):
    terminal.enter("Hello\n", r"Hello\r\n\x1b\[2m[^\x1b]+\x1b\[0m")
    terminal.type(CTRL_C)
    terminal.expect("; stopped")
    terminal.enter("?more\n", r"asked 3: \?more\.")
    terminal.enter("/clear\n", "\n")
    terminal.enter("?two\\\nlines\n", r"asked 1: \?two/lines\.")
    terminal.enter(CTRL_D, "\n")
    assert terminal.process.wait(20) == 0


@pytest.mark.skipif(not HAS_LIBEDIT, reason="needs libedit")
def test_lines_can_be_edited_recalled_and_dropped(terminal):
    terminal.enter(f"?müle{LEFT}{LEFT}h\n", r"asked 1: \?mühle\.")
    terminal.enter("dropped", "dropped")
    terminal.type(CTRL_C)
    terminal.enter(f"{UP}n\n", r"asked 1: \?mühlen\.")


def test_a_real_model_remembers_the_conversation(real_model):
    result = pipe(real_model, "My name is Ada.\nWhat is my name?\n", "--temperature", "0", "--max-tokens", "24")
    assert "Ada" in result.stdout.decode().splitlines()[-1]
