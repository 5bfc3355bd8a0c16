import io
import signal

import pytest

from lowvram.cli import chat as command
from lowvram.serving.engine import Engine
from tests.cli.test_run import favour
from tests.support.files import add_tokenizer


@pytest.fixture
def chat(cli, folder, monkeypatch):
    add_tokenizer(folder)

    def chat(typed, *flags):
        requests, submit = [], Engine.submit
        monkeypatch.setattr(Engine, "submit", lambda self, one: submit(self, one) or requests.append(one))
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed)))
        done = cli("chat", folder, "--precision", "none", *flags)
        done.requests = requests
        return done

    return chat


def test_the_history_is_in_the_prompt_and_is_not_read_again(chat, folder):
    favour(folder, 50)
    done = chat(b"\xef\xbb\xbfw20\r\n\nw21\n/undo\nw22\n/clear\nw23\n/exit\nw24\n", "--max-new-tokens", 2)
    assert (done.status, done.out) == (0, "w50 w50\n" * 4)
    turn = [4, 5, 20, 3, 4, 6, 50, 50, 3]
    assert [one.prompt for one in done.requests[1:]] == [
        [*past, 4, 5, word, 3, 4, 6] for past, word in ((turn, 21), (turn, 22), ([], 23))
    ]
    assert done.requests[1].reused == 7


def test_ctrl_c_stops_the_answer_and_not_the_chat(chat, folder, monkeypatch):
    favour(folder, 50)
    written, write = [], command.write

    def interrupted(text):
        write(text)
        written.append(text)
        if len(written) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(command, "write", interrupted)
    done = chat(b"w20\nw21\n", "--max-new-tokens", 20)
    assert [len(line.split()) for line in done.out.splitlines()] == [3, 20]
    assert (done.status, "Stopped." in done.err, done.requests[1].prompt.count(50)) == (0, True, 3)


def test_a_full_context_is_said_and_the_chat_goes_on(chat, folder):
    favour(folder, 7)
    done = chat(b"w20\nw21\n\xff\n/clear\nw22\n", "--context", 8)
    assert done.out == "\\x1b[2Jwiped \\x1b[2Jwiped\n" * 2
    assert done.err.count("The context is full") == 3
    assert "15 tokens, and the context holds 8" in done.err
    assert "not valid UTF-8" in done.err


def test_a_model_without_a_template_is_refused(cli, folder):
    add_tokenizer(folder, None)
    assert "no chat template" in cli("chat", folder).err
