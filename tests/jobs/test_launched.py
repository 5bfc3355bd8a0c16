"""A job under torchrun on two hosts. The test of the docs runs those on one, and `accelerate launch`."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from tests.support.checks import ROOT
from tests.support.files import add_tokenizer
from tests.support.talking import until

ROWS = 300


@pytest.fixture
def start(folder, tmp_path):
    """Starts a launcher with the job's command, and at the end kills what is left of it."""
    add_tokenizer(folder)
    rows = (json.dumps({"id": index, "prompt": f"w{9 + index % 190} " * (1 + index % 7)}) for index in range(ROWS))
    (tmp_path / "in.jsonl").write_text("\n".join(rows))
    started = []

    def start(*launcher, files=tmp_path, **environment):
        job = "run", folder, "--input", files / "in.jsonl", "--output", files / "out.jsonl", "--precision", "none"
        command = [*map(str, (*launcher, "-m", "lowvram", *job, "--max-new-tokens", 8, "--batch", 2))]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | environment
        started.append(psutil.Popen(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for launcher in (one for one in started if one.poll() is None):
        for process in [*launcher.children(recursive=True), launcher]:
            process.kill()


@pytest.fixture
def hosts():
    """Two network namespaces on one wire, each held by a process: for each, what runs a command there."""
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    if (
        not tools
        or subprocess.run(["unshare", "--net", "ip", "link", "add", "type", "veth"], capture_output=True).returncode
    ):
        pytest.skip("needs the right to make network namespaces")
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holders = [
            stack.enter_context(subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; read _"], **pipes))
            for _ in range(2)
        ]
        assert all(holder.stdout.readline() for holder in holders)
        inside = [["nsenter", f"--target={holder.pid}", "--net"] for holder in holders]
        subprocess.run(
            [*inside[0], *f"ip link add wire type veth peer name wire netns {holders[1].pid}".split()], check=True
        )
        for index, enter in enumerate(inside):
            setup = f"address add 10.0.0.{index + 1}/24 dev wire\nlink set wire up\nlink set lo up\n"
            subprocess.run([*enter, "ip", "-batch", "-"], input=setup, text=True, check=True)
        yield inside


def check_output(tmp_path):
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [(row["id"], list(row)) for row in rows] == [(index, ["id", "prompt", "text"]) for index in range(ROWS)]
    assert len({row["text"] for row in rows}) > 20


def test_over_two_hosts_a_killed_worker_ends_the_job_and_it_resumes(start, hosts, tmp_path):
    def launch():
        torchrun = sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=10.0.0.1"
        places = zip(hosts, (tmp_path, tmp_path / "not on the second host"), strict=True)
        return [
            start(*enter, *torchrun, f"--node-rank={rank}", files=files, GLOO_SOCKET_IFNAME="wire")
            for rank, (enter, files) in enumerate(places)
        ]

    def records():
        lines = journal.read_text().split("\n")[1:-1] if journal.exists() else []
        return [json.loads(line) for line in lines]

    journal, (first, second) = tmp_path / "out.jsonl.progress", launch()
    until(lambda: {record["process"] for record in records()} == {0, 1} or first.poll() is not None, 240)
    second.children()[0].kill()
    told = first.communicate(timeout=60)[1]
    assert first.returncode
    assert second.wait(60)
    assert f"Error: Process 1 was killed, or can no longer be reached. {len(records())} of {ROWS} rows are kept" in told
    assert not (tmp_path / "out.jsonl").exists()
    kept = records()
    with journal.open() as resumed:  # which can still be read once the job has removed it
        for launcher in launch():
            told = launcher.communicate(timeout=240)[1]
            assert launcher.returncode == 0, told
        answered = [json.loads(line) for line in list(resumed)[1:]]
    assert answered[: len(kept)] == kept
    assert sorted(record["row"] for record in answered) == list(range(ROWS))
    check_output(tmp_path)
