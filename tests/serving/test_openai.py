"""Through the `openai` client."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import torch

from lowvram.errors import LowVramWarning
from lowvram.serving.conversation import Conversation
from tests.support.files import TEMPLATE
from tests.support.talking import dictate

MODEL = "tiny/speller"
HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"properties": {"city": {"$ref": "#/$defs/city"}}, "$defs": {"city": {"enum": ["Oslo", "Köln"]}}}
CITY |= {"type": "object", "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'


def chat(client, **fields):
    return client.chat.completions.create(**{"model": MODEL, "messages": HELLO, "max_tokens": 12} | fields)


def streamed(client, **fields):
    with client.chat.completions.stream(**{"model": MODEL, "messages": HELLO, "max_tokens": 300} | fields) as stream:
        return stream.get_final_completion()


def test_an_answer_is_generates_whole_or_streamed_with_usage(client, speller):
    model, tokenizer = speller
    given = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    length = given["input_ids"].shape[1]
    expected = tokenizer.decode(model.generate(**given, max_new_tokens=12)[0, length:], skip_special_tokens=True)
    whole, chunks = chat(client), list(chat(client, stream=True, stream_options={"include_usage": True}))
    assert whole.choices[0].message.content == expected
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == expected
    assert whole.choices[0].finish_reason == chunks[-2].choices[0].finish_reason == "length"
    for usage in (whole.usage, chunks[-1].usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (length, 12, length + 12)
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == length
    assert [one.id for one in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]


def test_seeds_repeat_also_among_other_clients(client):
    def sample(seed):
        return [choice.message.content for choice in chat(client, seed=seed, temperature=1, n=2).choices]

    with ThreadPoolExecutor(6) as clients:
        samples = list(clients.map(sample, [1, 10, 1, 20, -30, 1]))
    assert samples[0] == samples[2] == samples[5] == sample(1)
    assert len({text for pair in samples for text in pair}) == 8


def test_a_stop_string_is_never_sent_in_part(client, speller, monkeypatch):
    dictate(monkeypatch, speller[1], "né EN END more")
    chunks = [chunk.choices[0] for chunk in chat(client, stream=True, stop="END", max_tokens=50)]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == "né EN "
    assert chunks[-1].finish_reason == "stop"


def test_logprobs_are_the_models_and_their_bytes_spell_the_answer(client, speller, monkeypatch):
    model, tokenizer = speller
    dictate(monkeypatch, tokenizer, "é!")
    entries = chat(client, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    given = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    expected = model(**given).logits[0, -1].log_softmax(-1)
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "é!"
    assert entries[0].logprob == pytest.approx(expected[tokenizer("é").input_ids[0]].item(), abs=1e-4)
    assert [one.logprob for one in entries[0].top_logprobs] == pytest.approx(expected.topk(3)[0].tolist(), abs=1e-4)


def test_completions_take_several_prompts_and_score_them(client, speller):
    model, tokenizer = speller
    prompts = ["Once upon a time " * 20, "B"]
    answer = client.completions.create(model=MODEL, prompt=prompts, max_tokens=0, echo=True, logprobs=1)
    ids = torch.tensor(tokenizer(prompts[0]).input_ids)
    expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()
    scores = answer.choices[0].logprobs
    assert [choice.text for choice in answer.choices] == prompts
    assert scores.token_logprobs == [None, *(pytest.approx(value, abs=1e-3) for value in expected)]
    assert (scores.text_offset, "".join(scores.tokens)) == (list(range(len(ids))), prompts[0])
    by_text, by_ids = (client.completions.create(model=MODEL, prompt=one) for one in (prompts[0], ids.tolist()))
    assert (by_text.choices[0].text, by_text.usage.completion_tokens) == (by_ids.choices[0].text, 16)


def test_even_a_random_model_keeps_to_a_response_format(client, speller):
    class Trip(pydantic.BaseModel):
        city: Literal["Oslo", "Köln"]
        by_train: bool

    options = {"model": MODEL, "messages": HELLO, "temperature": 1, "seed": 0, "n": 3}
    choices = client.chat.completions.parse(response_format=Trip, **options).choices
    assert [type(choice.message.parsed) for choice in choices] == [Trip] * 3
    closing = {str(speller[1]("}").input_ids[0]): 100}
    text = chat(client, response_format={"type": "json_object"}, logit_bias=closing).choices[0].message.content
    assert json.loads(text) == {}


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_required_call_keeps_to_its_tools_schema(client, choice):
    for one in chat(client, tools=TOOLS, tool_choice=choice, max_tokens=99, temperature=1, seed=0, n=4).choices:
        (call,) = one.message.tool_calls
        allowed = [
            ("weather", {"city": "Oslo"}),
            ("weather", {"city": "Köln"}),
            *[("time", {})] * (choice == "required"),
        ]
        assert (call.function.name, json.loads(call.function.arguments)) in allowed
        assert (one.finish_reason, one.message.content) == ("tool_calls", None)


@pytest.mark.parametrize(
    ("written", "content", "calls"),
    [
        (f"I will look.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "I will look.", 2),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", None, 2),
        (CALL.replace("arguments", "parameters"), None, 1),
        ('Take {"name": "Ann"} as it is', 'Take {"name": "Ann"} as it is', 0),
        ('<tool_call>{"name": "rm"}</tool_call>', '<tool_call>{"name": "rm"}</tool_call>', 0),
        ("<tool_call>{broken</tool_call> and on", "<tool_call>{broken</tool_call> and on", 0),
    ],
)
def test_calls_are_parsed_and_what_is_none_stays_text(client, speller, monkeypatch, written, content, calls):
    dictate(monkeypatch, speller[1], written)
    for choice in (chat(client, tools=TOOLS, max_tokens=300).choices[0], streamed(client, tools=TOOLS).choices[0]):
        found = [(one.function.name, json.loads(one.function.arguments)) for one in choice.message.tool_calls or ()]
        assert (choice.message.content or None, found) == (content, [("weather", {"city": "Oslo"})] * calls)
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
    single = chat(client, tools=TOOLS, max_tokens=300, parallel_tool_calls=False).choices[0].message
    assert len(single.tool_calls or ()) == min(calls, 1)


def test_a_call_goes_back_with_its_arguments_as_a_string(client, speller):
    called = chat(client, tools=TOOLS[:1], tool_choice="required", max_tokens=99).choices[0].message
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": [{"type": "text", "text": "rain"}]}
    messages = [*HELLO, called.model_dump(), result]
    city = json.loads(called.tool_calls[0].function.arguments)["city"]
    conversation = Conversation(speller[1], messages, TOOLS)
    assert f"weather city={city}<end><turn>tool\nrain" in conversation.text
    assert chat(client, messages=messages, tools=TOOLS).usage.prompt_tokens == len(conversation.tokens(None))


def test_tools_are_described_to_a_template_that_has_no_place_for_them(speller, monkeypatch):
    monkeypatch.setattr(speller[1], "chat_template", TEMPLATE)
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "time", "arguments": "{}"}}]}
    with pytest.warns(LowVramWarning, match="no place for tools"):
        text = Conversation(speller[1], [*HELLO, called, {"role": "tool", "content": "noon"}], TOOLS).text
    assert '{"name": "time"}' in text
    assert '<tool_call>{"name": "time", "arguments": {}}</tool_call><end>\n<turn> user <tool_response>noon' in text


@pytest.mark.parametrize(("written", "thinking"), [("<think>Hm.</think>\n\nYes.", False), ("Hm.</think>Yes.", True)])
def test_reasoning_comes_apart_also_where_the_template_opens_it(client, speller, monkeypatch, written, thinking):
    dictate(monkeypatch, speller[1], written)
    fields = {"max_tokens": 99, "extra_body": {"chat_template_kwargs": {"enable_thinking": thinking}}}
    for answer in (chat(client, **fields), streamed(client, **fields)):
        assert (answer.choices[0].message.reasoning_content, answer.choices[0].message.content) == ("Hm.", "Yes.")


def test_transformers_knows_a_familys_own_form(speller, engine, monkeypatch):
    from lowvram.serving.replies import Replies

    monkeypatch.setattr(engine.model.config, "model_type", "gemma4")
    reply = Replies(engine).free(Conversation(speller[1], HELLO), TOOLS)
    deltas = list(reply.feed('<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>', last=True))
    assert deltas[-1]["tool_calls"][0]["function"] == {"name": "weather", "arguments": '{"city": "Oslo"}'}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": [{"role": "user", "content": "a" * 2000}]}, "2,018 tokens, and the context holds 1,024"),
        ({"messages": [{"role": "user", "content": "a" * 900_000}]}, "about 899,"),
        ({"max_tokens": 1020}, "23 tokens and 1,020 more are asked for, and the context holds 1,024"),
        ({"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "has only tiny/speller"),
        ({"prediction": {"type": "content", "content": "a"}}, "prediction: this field is not supported"),
        ({"store": True}, "store"),
        ({"temperature": -1}, "temperature"),
        ({"n": 1000}, "n: "),
        ({"stop": [""]}, "stop.0"),
        ({"logit_bias": {"9999": 1}}, "no token 9999"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"reasoning_effort": "high"}, "no setting reasoning_effort"),
        ({"chat_template_kwargs": {"tools": []}}, "no setting tools"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "no setting chat_template"),
        ({"messages": []}, "at least one"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages[0]"),
        ({"tool_choice": "required"}, "no such function"),
        ({"tools": [{"type": "function", "function": {"name": "a", "strict": True}}]}, "strict"),
        ({"tools": TOOLS, "response_format": {"type": "json_object"}}, "cannot be combined"),
        ({"response_format": {"type": "json_schema"}}, "needs a schema"),
        ({"response_format": {"type": "json_object", "value": {"uniqueItems": True}}}, "uniqueItems"),
    ],
)
def test_what_cannot_be_honoured_gets_a_400(client, fields, message):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, stream=True, extra_body=fields)
    assert message in refusal.value.body["message"]
