"""Keys, limits, and clients that leave."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lowvram.errors import OptionError
from lowvram.generation import crowd
from lowvram.serving import address
from lowvram.serving.engine import Engine
from tests.support.talking import connect, post, serving, until

SHORT = {"prompt": "Once", "max_tokens": 2}
LONG = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True}


@pytest.mark.parametrize("stream", [True, False])
def test_work_ends_when_its_client_leaves(url, engine, stream):
    connection = connect(url, "/v1/completions", LONG | {"stream": stream})
    until(lambda: engine.running)
    request = engine.running[0].request
    connection.close()
    until(lambda: not engine.load)
    assert request.generated < 1000
    assert not engine.pool.lent


def test_a_crowd_gets_answers_or_429s_and_the_key_is_checked(speller, monkeypatch):
    go, step, key = threading.Event(), crowd.step, {"Authorization": "Bearer sesame"}
    monkeypatch.setattr(crowd, "step", lambda *given: go.wait(60) and step(*given))
    with serving(Engine(*speller), "sesame", most_requests=10) as url, ThreadPoolExecutor(30) as clients:
        answers = [clients.submit(post, url, "/v1/completions", SHORT, **key) for _ in range(30)]
        until(lambda: sum(answer.done() for answer in answers) == 20)
        go.set()
        assert sorted(answer.result()[0] for answer in answers) == [200] * 10 + [429] * 20
        assert post(url, "/v1/completions", SHORT, Host="models.example", **key)[0] == 200
        wrong = [
            post(url, "/generate", SHORT),
            post(url, "/info", Authorization="Bearer sésame"),
            post(url, "/v1/models"),
        ]
        assert [status for status, _ in wrong] == [401] * 3
        assert post(url, "/health")[0] == 200


def test_large_bodies_cannot_pile_up(url, monkeypatch):
    go, step, padded = threading.Event(), crowd.step, json.dumps(SHORT).ljust(10**6)
    monkeypatch.setattr(crowd, "step", lambda *given: go.wait(60) and step(*given))
    with ThreadPoolExecutor(9) as clients:
        answers = [clients.submit(post, url, "/v1/completions", padded) for _ in range(9)]
        until(lambda: sum(answer.done() for answer in answers) >= 3)
        go.set()
        assert {answer.result()[0] for answer in answers} == {200, 429}
    assert post(url, "/v1/completions", padded)[0] == 200


def test_a_web_page_cannot_use_a_server_that_has_no_key(url):
    for headers, status in (({"Origin": "https://example.com"}, 403), ({"Host": "example.com"}, 403)):
        assert post(url, "/v1/completions", SHORT, **headers)[0] == status
    assert post(url, "/v1/completions", SHORT, Origin="http://localhost:3000")[0] == 200


def test_an_oversized_body_is_refused_before_it_is_read(url):
    assert post(url, "/generate", b"", **{"Content-Length": str(2**40)})[0] == 413
    status, text = post(url, "/generate", iter([b" " * 2**20, b" "]))  # in chunks, with no length
    assert (status, "the limit is 1,048,576" in text) == (413, True)


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b"\xff", b"[" * 10**5, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}',
             b'{"prompt": []}', b'{"prompt": [-1]}', b'{"prompt": [[]]}', b'{"prompt": ""}'],
    ids=lambda body: str(body[:30]),
)  # fmt: skip
def test_a_broken_body_gets_a_400(url, body):
    status, text = post(url, "/v1/completions", body)
    assert (status, json.loads(text)["error"]["type"]) == (400, "invalid_request_error")


def test_a_body_may_have_a_byte_order_mark_and_nulls(url):
    assert post(url, "/v1/completions", json.dumps(SHORT | {"stop": None, "n": None}).encode("utf-8-sig"))[0] == 200


def test_no_url_is_fetched(url):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        link = f"{address.url_of(ours)}/a"
        image = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": link}}]}]}
        hello = {"messages": [{"role": "user", "content": "Hello"}]}
        for body in (
            image,
            hello | {"response_format": {"type": "json", "value": {"$ref": link}}},
            hello | {"model": link},
        ):
            assert post(url, "/v1/chat/completions", body)[0] == 400
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()


def test_a_failure_is_told_and_the_server_goes_on(url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(crowd, "step", lambda *_: 1 / 0)
        assert post(url, "/v1/completions", LONG)[0] == 500
        assert "division by zero" in post(url, "/v1/completions", LONG | {"stream": True})[1]
    assert post(url, "/v1/completions", SHORT)[0] == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1"])
def test_beyond_loopback_needs_a_key_or_the_flag(monkeypatch, host):
    bound = []
    unreal = type("Socket", (), {"setsockopt": lambda *_: None, "bind": lambda _, to: bound.append(to)})
    monkeypatch.setattr(socket, "socket", lambda *_: unreal())
    with pytest.raises(OptionError, match="--no-api-key"):
        address.bind(host, 8000, None, False)
    with pytest.raises(OptionError, match="not empty"):
        address.bind(host, 8000, "", False)
    assert not bound
    address.bind(host, 8000, "sesame", False)
    address.bind(host, 8000, None, True)
    assert len(bound) == 2


def test_a_port_that_is_taken_is_named(url):
    with pytest.raises(OptionError, match="another --port"):
        address.bind("127.0.0.1", int(url.rpartition(":")[2]), None, False)
