import json
import os

import pytest

from lowvram import LowVramError, benching, timing
from lowvram.replay.program import Program


@pytest.fixture(autouse=True)
def _small_reads(monkeypatch):
    monkeypatch.setattr(timing, "READ_BYTES", 2**22)


@pytest.mark.parametrize("name", ["llama-tied", "mixtral", "t5"])
def test_a_config_alone_is_timed_with_random_weights(saved, tmp_path, monkeypatch, name):
    config = json.loads((saved(name) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | ({"pad_token_id": None} if name == "mixtral" else {})))
    rows, run = set(), Program.run
    monkeypatch.setattr(Program, "run", lambda program, *given: rows.add(program.rows) or run(program, *given))
    found = benching.bench(str(tmp_path), 40, 30, 1, precision="int4", random_weights=True)
    figures = json.loads(json.dumps(found.to_dict()))
    assert figures["prefill_tokens_per_second"] == pytest.approx(40 / figures["first_token_seconds"])
    assert 0 < figures["devices"][0]["read_bytes_per_second"] < figures["devices"][0]["limit_bytes_per_second"]
    assert "Decoding" in str(found)
    assert rows == {1}  # no drafts
    assert "LOWVRAM_DECODING" not in os.environ


def test_an_encoder_has_no_decoding(saved):
    found = benching.bench(str(saved("bert")), 9999, 8, 1)
    assert (found.decode_tokens_per_second, found.prompt_tokens) == (None, 511)
    assert "Decoding" not in str(found)


def test_a_bad_count_is_named(saved):
    with pytest.raises(LowVramError, match="rounds"):
        benching.bench(str(saved("llama")), 8, 8, 0)
