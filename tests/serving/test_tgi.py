"""Through huggingface_hub's `InferenceClient`."""

import json
import re

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.support.talking import dictate, post


@pytest.fixture
def hub(url):
    return InferenceClient(url, token="none")


def test_text_generation_is_generates_whole_or_streamed(hub, speller):
    model, tokenizer = speller
    tokens = model.generate(**tokenizer("Once", return_tensors="pt"), max_new_tokens=9)[0, 4:].tolist()
    whole = hub.text_generation("Once", max_new_tokens=9, details=True, decoder_input_details=True, top_n_tokens=2)
    events = list(hub.text_generation("Once", max_new_tokens=9, details=True, stream=True))
    assert [token.id for token in whole.details.tokens] == [event.token.id for event in events] == tokens
    assert whole.generated_text == events[-1].generated_text == tokenizer.decode(tokens, skip_special_tokens=True)
    assert (whole.details.finish_reason, events[-1].details.input_length) == ("length", 4)
    assert [(one.text, one.logprob is None) for one in whole.details.prefill[:2]] == [("O", True), ("n", False)]
    assert [top[0]["id"] for top in whole.details.top_tokens] == tokens


def test_a_stop_sequence_stays_in_the_text_as_in_tgi(url, speller, monkeypatch):
    dictate(monkeypatch, speller[1], " two. three")
    body = {"inputs": "one", "parameters": {"stop": ["o."], "return_full_text": True, "details": True}}
    answer = json.loads(post(url, "/generate", body)[1])
    assert (answer["generated_text"], answer["details"]["finish_reason"]) == ("one two.", "stop_sequence")
    last = post(url, "/generate_stream", {"inputs": "one"})[1].strip().rpartition("data:")[2]
    assert json.loads(last)["generated_text"] == " two. three"


def test_the_reported_seed_repeats_a_sample(hub):
    first = hub.text_generation("Once", do_sample=True, details=True, max_new_tokens=20)
    again = hub.text_generation("Once", do_sample=True, seed=first.details.seed, max_new_tokens=20)
    assert first.generated_text == again != hub.text_generation("Once", max_new_tokens=20)


def test_grammars_and_chat(hub):
    assert re.fullmatch(
        r"\d\d/\d\d", hub.text_generation("When?", grammar={"type": "regex", "value": r"[0-9]{2}/[0-9]{2}"})
    )
    assert hub.text_generation("Is it?", grammar={"type": "json", "value": {"type": "boolean"}}) in ("true", "false")
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes"]}}}
    chunks = hub.chat_completion([{"role": "user", "content": "Well?"}], response_format=wanted, stream=True)
    assert json.loads("".join(chunk.choices[0].delta.content or "" for chunk in chunks)) == "yes"


def test_a_long_prompt_is_cut_only_when_that_is_asked_for(hub):
    with pytest.raises(ValidationError, match="3,002 tokens, and the context holds 1,024"):
        hub.text_generation("a" * 3000 + "bc")
    cut = hub.text_generation("a" * 3000 + "bc", truncate=3, details=True, decoder_input_details=True, max_new_tokens=1)
    assert [token.text for token in cut.details.prefill] == ["a", "b", "c"]


@pytest.mark.parametrize("field", [{"watermark": True}, {"best_of": 2}, {"adapter_id": "some/adapter"}])
def test_what_cannot_be_honoured_is_a_validation_error(hub, field):
    with pytest.raises(ValidationError, match=next(iter(field))):
        hub.text_generation("Once", **field)


def test_info_and_health(url):
    hub = InferenceClient(url, provider="hf-inference", token="none")
    info = hub.get_endpoint_info()
    assert (info["model_id"], info["max_total_tokens"], info["max_batch_total_tokens"]) == ("tiny/speller", 1024, 2048)
    assert hub.health_check()
