import codecs
import os

import pytest
import torch
import transformers

import lowvram
from lowvram import LowVramError, LowVramWarning
from lowvram.planning.tensors import list_weights
from lowvram.quality import calibration, statistics, texts
from lowvram.weights import experts
from lowvram.weights.selection import Role
from tests.support import tiny
from tests.support.checks import error
from tests.support.files import tensors_of

TEXT = " ".join(f"w{9 + index * 37 % 190}" for index in range(150))


@pytest.fixture
def runs(monkeypatch):
    """Grows by one each time that statistics are gathered."""
    seen, gather = [], calibration.gather
    monkeypatch.setattr(calibration, "gather", lambda *given: seen.append(1) or gather(*given))
    return seen


def logits(folder, **options):
    return tiny.logits(lowvram.load(folder, **{"precision": "int4", "calibration": TEXT} | options))


def test_a_few_large_inputs_no_longer_spoil_the_result(speaking):
    folder = speaking("llama")
    with tensors_of(folder) as tensors:
        for name in [name for name in tensors if "layernorm" in name]:
            tensors[name][3::32] = 12
            tensors[name] /= 4
    exact = logits(folder, precision="none")
    assert error(logits(folder), exact) < 0.85 * error(logits(folder, calibration=False), exact)


@pytest.mark.parametrize("name", ["llama-tied", "gpt2", "gemma4", "qwen3.5", "gpt-oss", "deepseek-v3", "t5", "bert"])
def test_every_matrix_gets_statistics_and_a_later_load_is_the_same_in_one_pass(speaking, runs, tmp_path, name):
    folder = speaking(name)
    first = lowvram.load(folder, precision="int4", calibration=TEXT)
    (file,) = (tmp_path / "calibration").iterdir()
    assert calibration.read(file).keys() == first.lowvram_plan.formats.keys()
    assert torch.equal(logits(folder), tiny.logits(first))
    assert len(runs) == 1


def test_the_first_load_says_how_long_it_will_take_and_mixed_shares_its_statistics(speaking, runs, capsys, tmp_path):
    folder = speaking("llama")
    logits(folder)
    assert "takes about" in capsys.readouterr().err
    shared = logits(folder, precision="mixed")
    assert (len(runs), "takes about" in capsys.readouterr().err) == (1, False)
    next((tmp_path / "calibration").iterdir()).unlink()
    assert torch.equal(logits(folder, precision="mixed"), shared)


def test_other_weights_or_another_text_are_calibrated_afresh(speaking, runs):
    folder = speaking("llama")
    logits(folder)
    before = (folder / "model.safetensors").stat()
    with tensors_of(folder) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight"] *= 2
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    logits(folder)
    logits(folder, calibration=f"w50 {TEXT}")
    assert len(runs) == 3


def test_a_damaged_or_unwritable_cache_costs_only_time(speaking, tmp_path):
    folder = speaking("llama")
    expected, (file,) = logits(folder), (tmp_path / "calibration").iterdir()
    file.write_bytes(file.read_bytes()[:-4] + b"\0\0\x80\x7f")
    with pytest.warns(LowVramWarning, match="damaged"):
        assert torch.equal(logits(folder), expected)
    file.unlink(), file.parent.rmdir(), file.parent.touch()
    with pytest.warns(LowVramWarning, match="cannot be written"):
        assert torch.equal(logits(folder), expected)


def test_an_input_that_only_first_tokens_stir_gets_their_share():
    sums, weight = statistics._Sums(), next(w for w in list_weights(tiny.build("llama")) if w.role is Role.MATRIX)
    for _ in range(2):
        sums.begun.clear()
        sums.add(weight, torch.cat([0.1 * torch.eye(1, 2000), torch.ones(63, 2000)]))
        sums.add(weight, torch.cat([0.1 * torch.eye(2, 2000)[1:], torch.ones(63, 2000)]))  # a later chunk
    first, second, *others = sums.importance()[weight.name].tolist()
    assert first / others[0] == pytest.approx(1 + 2000 * statistics.FIRST_TOKENS_SHARE, rel=0.01)
    assert second == pytest.approx(others[0], rel=0.01)


def test_an_expert_that_no_token_reaches_borrows_its_layers_statistics():
    model = tiny.build("qwen3-moe")
    experts.use_kernels(model)
    stacks = [weight for weight in list_weights(model) if weight.role is Role.EXPERTS]
    found = statistics.gather(model, stacks, [[5]], True, lambda _: None)  # one token reaches two experts of six
    assert len(found) == 4
    for importance in found.values():
        assert importance.isfinite().all()
        assert (importance.sum(1) > 0).all()


def test_quantize_calibrates_with_the_tokenizer_beside_the_model_or_the_one_given(speaking, runs):
    folder, options = speaking("mixtral"), {"precision": "int4", "calibration": TEXT}
    found = lowvram.quantize(transformers.AutoModelForCausalLM.from_pretrained(folder).train(), **options)
    given = lowvram.quantize(
        tiny.build("mixtral"), tokenizer=transformers.AutoTokenizer.from_pretrained(folder), **options
    )
    assert found.training
    assert len(runs) == 2
    assert torch.equal(tiny.logits(found.eval()), tiny.logits(given))


def test_a_model_without_a_tokenizer_or_without_text_loads_and_says_so(saved, tmp_path):
    with pytest.warns(LowVramWarning, match="has no tokenizer"):
        assert logits(saved("llama")).isfinite().all()
    config = transformers.ViTConfig(hidden_size=120, intermediate_size=184, num_hidden_layers=1, num_attention_heads=4)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    with pytest.warns(LowVramWarning, match="does not read text"):
        assert lowvram.load(tmp_path, precision="int4")(torch.randn(1, 3, 224, 224)).logits.isfinite().all()


@pytest.mark.parametrize(
    "content", [b"One two.\nThree.\n", b"One two.\r\nThree.", codecs.BOM_UTF8 + b"One two.\nThree."]
)
def test_a_text_is_the_same_however_it_is_saved_or_given(tmp_path, content):
    (file := tmp_path / "my text").write_bytes(content)
    for given in (file, str(file), [file], "One two.\nThree.", ["One two.\nThree."]):
        assert texts.calibration_passages(given) == ("One two.\nThree.",)


@pytest.mark.parametrize("path", ["/my data/wiki", "./my text", "my data/calibration.jsonl", "notes", ["a b", "no.md"]])
def test_a_mistyped_path_is_not_taken_for_text(path):
    with pytest.raises(LowVramError, match="cannot be read"):
        texts.calibration_passages(path)
    assert texts.calibration_passages("今天早上下了一场大雨。") == ("今天早上下了一场大雨。",)


def test_a_long_text_is_sampled_from_end_to_end():
    passages = texts.calibration_passages("a b " * 100_000 + "y z " * 100_000)
    assert (len(passages), passages[0][0], passages[-1][0]) == (32, "a", "y")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot be read"), (b" \n", "empty"), ("é x".encode("utf-16"), "UTF-8"), (b"a\0b\0", "UTF-8")],
)
def test_a_wrong_text_is_refused_before_any_download(tmp_path, content, message):
    if content is not None:
        (tmp_path / "my text.txt").write_bytes(content)
    with pytest.raises(LowVramError, match=f"calibration.*{message}"):
        lowvram.load("no/such-model", calibration=str(tmp_path / "my text.txt"), local_files_only=True)


def test_the_two_built_in_texts_share_no_phrase():
    def phrases(name):
        words = texts.built_in(name).split()
        return {tuple(words[start : start + 6]) for start in range(len(words) - 5)}

    assert not phrases("calibration") & phrases("evaluation")
