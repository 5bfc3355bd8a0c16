"""Starting a server on this machine, and streaming from it with little work, for the server's benchmarks."""

import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection

import psutil


@contextmanager
def started(command: list[str]) -> Iterator[tuple[int, psutil.Popen]]:
    """Adds --host and --port to the command, and gives the port once /health answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        server = psutil.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=subprocess.STDOUT
        )
        try:
            while get(port, "/health") is None:
                if server.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} has ended:\n{log.read()[-3000:]}")
                time.sleep(0.5)
            yield port, server
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*server.children(recursive=True), server]:
                    process.kill()


def get(port: int, path: str) -> bytes | None:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.read() if response.status == 200 else None
    return None


@dataclass
class Exchange:
    status: int
    first_token: float | None = None  # seconds
    tokens: int = 0
    finished: bool = False


def chat(port: int, body: dict, leave_after: int | None = None) -> Exchange:
    """Streams an answer, and hangs up after `leave_after` chunks."""
    began, body = time.perf_counter(), body | {"stream": True, "stream_options": {"include_usage": True}}
    with closing(HTTPConnection("127.0.0.1", port, timeout=900)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            exchange = Exchange(response.status)
            for count, line in enumerate(line for line in response if line.startswith(b"data: {")):
                chunk = json.loads(line[6:])
                exchange.tokens = (chunk.get("usage") or {}).get("completion_tokens", exchange.tokens)
                for choice in chunk.get("choices", ()):
                    exchange.finished |= bool(choice.get("finish_reason"))
                    if exchange.first_token is None and choice["delta"].get("content"):
                        exchange.first_token = time.perf_counter() - began
                if count == leave_after:
                    break
    return exchange
