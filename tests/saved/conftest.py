import warnings

import pytest

import lowvram


@pytest.fixture(autouse=True)
def _without_tokenizers():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No tokenizer is at hand")
        yield


@pytest.fixture
def model(saved):
    return lowvram.load(saved("llama"), precision="int4")


@pytest.fixture
def out(model, tmp_path):
    """A folder that holds a save of `model`."""
    model.save_pretrained(tmp_path / "out")
    return tmp_path / "out"
