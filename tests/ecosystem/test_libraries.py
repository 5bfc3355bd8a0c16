"""The libraries around transformers, unchanged, on a quantized model."""

import json
import threading

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from transformers import TextIteratorStreamer, TextStreamer, pipeline

import lowvram
from tests.support.checks import ROOT
from tests.support.files import add_tokenizer


@pytest.fixture
def loaded(folder):
    tokenizer = add_tokenizer(folder)
    return lowvram.load(folder, precision="int4", batch=2), tokenizer


def answer(model, tokenizer, text, count):
    ids = tokenizer(text, return_tensors="pt").input_ids
    return tokenizer.decode(model.generate(ids, max_new_tokens=count)[0, ids.shape[1] :], skip_special_tokens=True)


def test_pipelines_take_chats_and_batches(loaded):
    model, tokenizer = loaded
    tokenizer.pad_token, tokenizer.padding_side = "<pad>", "left"
    generate = pipeline("text-generation", model, tokenizer=tokenizer)
    options = {"max_new_tokens": 4, "do_sample": False}
    texts = generate(["w20", "w21 w22 w23"], batch_size=2, return_full_text=False, **options)
    assert [one[0]["generated_text"].strip() for one in texts] == [
        answer(*loaded, text, 4) for text in ("w20", "w21 w22 w23")
    ]
    reply = generate([{"role": "user", "content": "w20"}], **options)[0]["generated_text"][-1]
    assert reply["content"].strip() == answer(model, tokenizer, "<turn> user w20<end> <turn> assistant", 4)


def test_streamers_get_the_whole_answer_also_from_another_thread(loaded, capsys):
    model, tokenizer = loaded
    ids, skipping = tokenizer("w20", return_tensors="pt").input_ids, {"skip_prompt": True, "skip_special_tokens": True}
    streamer = TextIteratorStreamer(tokenizer, timeout=120, **skipping)
    thread = threading.Thread(target=lambda: model.generate(ids, max_new_tokens=30, streamer=streamer))
    thread.start()
    streamed = "".join(streamer)
    thread.join()
    model.generate(ids, max_new_tokens=30, streamer=TextStreamer(tokenizer, **skipping))
    assert streamed == capsys.readouterr().out.removesuffix("\n") == answer(model, tokenizer, "w20", 30)


@pytest.mark.parametrize("batch_size", [2, "auto"])
@pytest.mark.filterwarnings("ignore:batch_size is taken as 1")
def test_lm_eval_gets_the_models_own_scores_and_answers(loaded, folder, batch_size):
    """Its command runs in the test of the docs."""
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    import lowvram.harness  # noqa: F401

    given = {"batch_size": batch_size, "device": "cuda:0"}
    harness = get_model("lowvram").create_from_arg_string(f"pretrained={folder},precision=int4", given)
    scores = harness.loglikelihood([Instance("loglikelihood", {}, (text, " w40"), 0) for text in ("w20", "w21 w22")])
    for (score, _), ids in zip(scores, ([20], [21, 22]), strict=True):
        assert score == pytest.approx(loaded[0](torch.tensor([ids])).logits[0, -1].log_softmax(0)[40].item(), abs=0.01)
    (said,) = harness.generate_until([Instance("generate_until", {}, ("w20", {"max_gen_toks": 4, "until": ["."]}), 0)])
    assert said == answer(*loaded, "w20", 4)
    assert harness.get_model_info()["lowvram_plan"].startswith("int4")
    assert get_model("hf").__name__ == "HFLM"


@pytest.mark.hub
def test_the_notebook_runs(monkeypatch):
    monkeypatch.setenv("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    notebook = nbformat.read(ROOT / "examples/two_v100s.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": ROOT}}).execute()
    shown = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert "V100" in shown
    assert " float16 activations" in shown
    assert "Paris" in shown
