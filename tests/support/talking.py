"""Tiny models that talk, and a server on one of them."""

import json
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from lowvram.serving.address import bind, url_of
from lowvram.serving.engine import Engine
from lowvram.serving.request import Request, Sampling
from lowvram.serving.sampling import Sampler
from tests.support.tiny import GROUPED

# As strict as real ones: `items` fails on arguments that are a string.
TOOL_TEMPLATE = (
    "{% if tools %}<turn>tools {{ tools | map(attribute='function.name') | join(' ') }}<end>{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}{% for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}"
    "{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)


def save_speller(folder, template=TOOL_TEMPLATE):
    """A random Llama with one token a byte, so that it can write any text, and parts of characters."""
    words = ["<pad>", "<s>", "</s>", "<end>", "<turn>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(words[:5])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=template)
    tokenizer.save_pretrained(folder)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        sizes = {"vocab_size": len(words), "max_position_embeddings": 4096, "initializer_range": 0.1}
        LlamaForCausalLM(LlamaConfig(**GROUPED | sizes)).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2}))
    return tokenizer


def dictate(monkeypatch, tokenizer, text):
    """Has every answer be this text, as a model that is far larger would write it."""
    tokens = [*tokenizer(text, add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    monkeypatch.setattr(Sampler, "choose", lambda self, _: next(vars(self).setdefault("script", iter(tokens))))


def ask(engine: Engine, prompt, limit=6, sampling=None, **fields):
    """Submits a request, whose pieces gather in its `pieces`."""
    request = Request(list(prompt), limit, sampling or Sampling(temperature=0), **{"endless": True} | fields)
    request.pieces = []
    request.listener = request.pieces.append
    engine.submit(request)
    return request


def tokens_of(request):
    return [piece.token for piece in request.pieces]


@contextmanager
def serving(engine, key=None, most_requests=64):
    from lowvram.serving.server import Server

    server, ready = Server(engine, "tiny/speller", key, not key, most_requests), threading.Event()
    with bind("127.0.0.1", 0, key, False) as listener:
        thread = threading.Thread(target=server.answer_on, args=(listener, ready.set))
        thread.start()
        try:
            assert ready.wait(30)
            yield url_of(listener)
        finally:
            server.should_exit = True
            thread.join()


def connect(url, path, body=None, **headers):
    """Sends a request, and returns the connection. A body that is no dict goes as it is."""
    connection = HTTPConnection(url.removeprefix("http://"), timeout=60)
    connection.request(
        "GET" if body is None else "POST", path, json.dumps(body) if isinstance(body, dict) else body, headers
    )
    return connection


def post(url, path, body=None, **headers):
    with closing(connect(url, path, body, **headers)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def until(holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.005)
