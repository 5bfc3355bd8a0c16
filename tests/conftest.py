import os
import uuid

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from lowvram.planning import cpu_rates
from lowvram.weights import operations
from tests.support import tiny

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:.*has no tokenizer, so it is not calibrated")  # the tiny models
    if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has one core
        torch.set_num_threads(1)
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # so that its subprocesses do not spin on the others'


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA card")


@pytest.fixture(autouse=True)
def _fresh_state(request, monkeypatch, tmp_path_factory):
    """Only GPU tests see a card, so that the others mean the same on every machine."""
    torch.manual_seed(0)
    operations.dequantized.clear()
    rates = tmp_path_factory.getbasetemp() / "rates" / uuid.uuid4().hex
    monkeypatch.setattr(cpu_rates, "cache_folder", lambda: rates)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny model, by its name. Tests that edit files take `folder`."""
    root = tmp_path_factory.mktemp("models")

    def save(name, layers=None, aligned=False):
        path = root / f"{name}{layers or ''}{'-aligned' * aligned}"
        if not path.exists():
            tiny.build(name, layers, aligned).save_pretrained(path)
        return path

    return save


@pytest.fixture
def folder(tmp_path):
    """A tiny Llama of the test's own."""
    tiny.build("llama").save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"
