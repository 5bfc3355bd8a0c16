import json
import os

import pytest

import lowvram
from lowvram import LowVramError, LowVramWarning, benching, timing
from lowvram.planning import cpu_rates
from lowvram.replay.program import Program


@pytest.fixture(autouse=True)
def _small_reads(monkeypatch):
    monkeypatch.setattr(timing, "READ_BYTES", 2**22)
    monkeypatch.setattr(timing, "SECONDS", 1e-3)


@pytest.mark.parametrize("name", ["llama-tied", "mixtral", "t5"])
def test_a_config_alone_is_timed_with_random_weights(saved, tmp_path, monkeypatch, name):
    config = json.loads((saved(name) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | ({"pad_token_id": None} if name == "mixtral" else {})))
    rows, run = set(), Program.run
    monkeypatch.setattr(Program, "run", lambda one, *given, **how: rows.add(one.rows) or run(one, *given, **how))
    found = benching.bench(str(tmp_path), 40, 30, 1, precision="int4", random_weights=True)
    figures = json.loads(json.dumps(found.to_dict()))
    assert figures["prefill_tokens_per_second"] == pytest.approx(40 / figures["first_token_seconds"])
    assert 0 < figures["devices"][0]["read_bytes_per_second"] < figures["devices"][0]["limit_bytes_per_second"]
    assert "Decoding" in str(found)
    assert rows == {1}  # no drafts
    assert "LOWVRAM_DECODING" not in os.environ


def test_later_plans_estimate_from_the_rates_that_were_measured(saved, monkeypatch):
    def estimates():
        plan = lowvram.plan(saved("llama"), precision="int4")
        return plan.decode_tokens_per_second, plan.prefill_tokens_per_second

    usual, slow = estimates(), cpu_rates.CpuRates(*(rate / 1e4 for rate in cpu_rates.usual_rates()))
    monkeypatch.setattr(benching, "cpu_rates", lambda _: slow)
    found = benching.bench(str(saved("llama")), 8, 2, 1, precision="int4")
    shown = found.estimated_decode_tokens_per_second, found.estimated_prefill_tokens_per_second
    assert estimates() == pytest.approx(shown, rel=0.01)
    assert max(after / before for after, before in zip(shown, usual, strict=True)) < 0.1

    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(cpu_rates.platform, "node", lambda: "another host")
        assert estimates() == usual
    (file,) = (cpu_rates.cache_folder() / "rates").iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.warns(LowVramWarning, match="usual rates"):
        assert estimates() == usual


def test_an_encoder_has_no_decoding(saved):
    found = benching.bench(str(saved("bert")), 9999, 8, 1)
    assert (found.decode_tokens_per_second, found.prompt_tokens) == (None, 511)
    assert "Decoding" not in str(found)


def test_a_bad_count_is_named(saved):
    with pytest.raises(LowVramError, match="rounds"):
        benching.bench(str(saved("llama")), 8, 8, 0)
