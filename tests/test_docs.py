"""The manual's links lead somewhere, and its `sh` and `python` blocks run as they are written."""

import os
import re
import runpy
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks.http_clients import started
from lowvram.cli import app
from tests.support.checks import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SET_UP = ("python3 -m venv", "pip install", "scripts/")  # which CI has done to get here
GATED = {
    "meta-llama/Llama-3.1-70B": "llama-3.1-70b",
    "meta-llama/Llama-3.1-8B-Instruct": "llama-3.1-8b",
    "google/gemma-2-9b": "gemma-2-9b",
}
SHOWN = {
    "python.md": ["Paris"],
    "serving.md": ["Paris", "Rome"],
    "jobs.md": [
        "Wrote 3 rows to out",
        "in 2 processes",
        "Wrote 3 rows to launched",
        "process 1 of a",
        "Paris",
        "Tokyo",
    ],
    "libraries.md": [r"Paris.*capitals\W+Yaml\W+none\W+0\W+acc\W+1\b.*A5000.*Paris.*A10G", "=1,2,3,4"],
}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """A folder with the examples. In it, the names of gated models lead to their configs."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for name, config in GATED.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(ROOT / "tests/planning/configs" / config)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def run(command, monkeypatch):
    """In this process where that means the same, since importing transformers takes longer than most commands."""
    words = shlex.split(command, comments=True)
    if words[0] == "lowvram" and not {"|", ">"} & set(words):
        done = CliRunner().invoke(app, words[1:], "What is the capital of Italy?\n", catch_exceptions=False)
        assert done.exit_code == 0, done.output
        print(done.output)
    elif words[0] == "python" and words[1].endswith(".py"):
        monkeypatch.setattr(sys, "argv", words[1:])
        runpy.run_path(words[1], run_name="__main__")
    else:
        with socket.create_server(("127.0.0.1", 0)) as free:
            command = command.replace("launch ", f"launch --main_process_port {free.getsockname()[1]} ")
        done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=600)
        print(done.stdout, done.stderr)
        assert done.returncode == 0 or ("vanished" in command and done.returncode == 1)  # a problem, if there are cards


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not anchor or re.search(rf"^#+ {anchor.replace('-', ' ')}$", file.read_text(), re.I | re.M), anchor


@pytest.mark.hub
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name != "benchmarks.md" and {"sh", "python"} & dict(blocks(page)).keys()],
    ids=lambda page: page.name,
)
def test_the_commands_run(page, reader, monkeypatch, capsys):
    """The smallest model stands in for larger ones, and a server gets a port that is free."""
    names, port = {}, None
    with ExitStack() as servers:
        for kind, text in blocks(page):
            text = re.sub(r'HuggingFaceTB/SmolLM2-\w+-Instruct|(?<=load\(")meta-llama/[^"]+', SMALL, text)
            if kind == "python":
                exec(text.replace("127.0.0.1:8000", f"127.0.0.1:{port}"), names)
            for command in re.split(r"\n| && ", text.replace(".venv/bin/", "").strip()) if kind == "sh" else ():
                if command.startswith("lowvram serve"):
                    port, _ = servers.enter_context(started(shlex.split(command)))
                elif not command.startswith(SET_UP):
                    run(command, monkeypatch)
    shown = capsys.readouterr().out
    for pattern in SHOWN.get(page.name, ()):
        assert re.search(pattern, shown, re.S), shown


def test_the_readmes_plan_is_what_the_command_prints(reader):
    def outline(text):
        return re.sub(r"\[[#=+.]+\]|[\d.,]*\d( [MG]iB)?", "", text).split()

    command, _, picture = dict(blocks(PAGES[0]))["text"].removeprefix("$ lowvram").partition("\n")
    printed = CliRunner().invoke(app, shlex.split(command)).stdout
    assert outline(printed)[: len(outline(picture))] == outline(picture)


def test_the_benchmarks_named_exist_with_their_flags():
    """Running them takes an hour, and the peers' files."""
    commands = re.findall(r"python -m benchmarks\.(\w+)([^`\n]*)", (ROOT / "docs/benchmarks.md").read_text())
    assert commands
    for name, arguments in commands:
        source = (ROOT / "benchmarks" / f"{name}.py").read_text()
        assert [flag for flag in re.findall(r" (--[\w-]+)", arguments) if f'"{flag}"' not in source] == []
