import io
import multiprocessing.connection
import os
import pty
import signal
import subprocess
import sys
import threading
import unicodedata

from ascend_ray.cli.main import main
from tests.measure.mock_server import Refusal, chunk, dead_url, mock_server, reply


def contents(body):
    return [(message["role"], message["content"]) for message in body["messages"]]


def test_quick_prints_only_the_answer(capsys):
    def thoughtful(body):
        return [chunk(body, None, reasoning="Hmm."), *reply(body)]

    with mock_server(thoughtful, api_key="key") as server:
        assert main(["chat", "--url", server.url, "--api-key", "key", "--model-name", "second", "-q", "Hi"]) == 0
    assert capsys.readouterr() == ("Hello there\n", "Hmm.")
    assert server.bodies == [{"model": "second", "messages": [{"role": "user", "content": "Hi"}], "stream": True}]


def test_piped_lines_are_one_conversation(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffOne\r\n\r\nTwo"))
    with mock_server() as server:
        assert main(["chat", "--url", f"{server.url}/v1", "--system-prompt", "Be brief"]) == 0
    assert capsys.readouterr().out == "Hello there\n" * 2
    assert server.bodies[-1]["model"] == "first"
    expected = [("system", "Be brief"), ("user", "One"), ("assistant", "Hello there"), ("user", "Two")]
    assert contents(server.bodies[-1]) == expected


def test_model_text_cannot_drive_the_terminal(capsys):
    pieces = ["\x1b", "]0;title\x07 你好", *map(chr, range(256))]
    with mock_server(lambda body: reply(body, pieces)) as server:
        assert main(["chat", "--url", server.url, "-q", "Hi"]) == 0
    output = capsys.readouterr().out
    assert output.startswith(r"\x1b]0;title\x07 你好")
    assert {character for character in output if unicodedata.category(character) == "Cc"} == {"\t", "\n"}


def test_no_server(capsys):
    with dead_url() as url:
        assert main(["chat", "--url", url, "-q", "Hi"]) == 2
    assert f"no server answers at {url}/v1" in capsys.readouterr().err


def test_a_terminal_session_outlives_an_interruption_and_a_refusal():
    release = threading.Event()

    def stalling(body):
        yield chunk(body, "Once upon")
        release.wait(60)

    def scripted(body):
        message = body["messages"][-1]["content"]
        if message == "Bad":
            raise Refusal(400, "too long")
        return stalling(body) if message == "Story" else reply(body)

    def expect(*texts):
        screen = b""
        while not all(text in screen for text in texts):
            assert multiprocessing.connection.wait([keyboard], 30), screen  # select fails on high descriptors
            screen += os.read(keyboard, 4096)

    keyboard, terminal = pty.openpty()
    with mock_server(scripted) as server:
        command = [sys.executable, "-m", "ascend_ray.cli", "chat", "--url", server.url]
        chat = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal)
        try:
            expect(b"> ")
            os.write(keyboard, b"Story\n")
            expect(b"Once upon")
            chat.send_signal(signal.SIGINT)
            expect(b"[interrupted]", b"> ")
            os.write(keyboard, b"Bad\n")
            expect(b"too long", b"> ")
            os.write(keyboard, b"Thanks\n")
            expect(b"Hello there", b"> ")
            os.write(keyboard, b"\x04")
            assert chat.wait(30) == 0
        finally:
            release.set()
            chat.kill()
            os.close(keyboard)
            os.close(terminal)
    assert contents(server.bodies[-1]) == [("user", "Story"), ("assistant", "Once upon"), ("user", "Thanks")]
