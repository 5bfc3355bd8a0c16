import io
import json

import pytest
import torch

import lowvram
from tests.support.checks import python
from tests.support.files import END_OF_TURN, TEMPLATE, add_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:The answer was cut short")


def favour(folder, token):
    (folder / "generation_config.json").write_text(json.dumps({"sequence_bias": [[[token], 99.0]]}))


@pytest.mark.parametrize(("template", "prompt"), [(TEMPLATE, [4, 5, 20, 3, 4, 6]), (None, [20])])
def test_the_answer_is_generates_for_the_templated_prompt(cli, folder, template, prompt):
    tokenizer = add_tokenizer(folder, template)
    expected = lowvram.load(folder, precision="int4").generate(torch.tensor([prompt]), max_new_tokens=6)[
        0, len(prompt) :
    ]
    done = cli("run", folder, "w20", "--precision", "int4", "--max-new-tokens", 6)
    assert (done.status, done.out) == (0, tokenizer.decode(expected, skip_special_tokens=True) + "\n")
    assert "100%" in done.err


def test_it_stops_at_the_end_of_the_turn(cli, folder, recwarn):
    add_tokenizer(folder)
    favour(folder, END_OF_TURN)
    assert cli("run", folder, "w20").out == "\n"
    assert not [warning for warning in recwarn if "cut short" in str(warning.message)]


def test_a_models_control_codes_do_not_reach_the_terminal(cli, folder):
    add_tokenizer(folder)
    favour(folder, 7)
    assert cli("run", folder, "w20", "--max-new-tokens", 1).out == "\\x1b[2Jwiped\n"


def test_a_seed_repeats_a_sample_and_stdin_is_a_prompt(cli, folder, monkeypatch):
    add_tokenizer(folder)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("w20".encode("utf-8-sig"))))
    first, piped, other = (
        cli("run", folder, prompt, "--temperature", 1, "--seed", seed, "--max-new-tokens", 8).out
        for prompt, seed in (("w20", 1), ("-", 1), ("w20", 2))
    )
    assert first == piped != other


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([" "], "empty"), (["w9 " * 600], "605 tokens"), (["w9", "--precision", "int5"], "int5"), (["\udcff"], "UTF-8")],
)
def test_a_users_error_is_one_message(cli, folder, arguments, message):
    add_tokenizer(folder)
    done = cli("run", folder, *arguments)
    assert (done.status, done.out) == (1, "")
    assert message in done.err


def test_a_model_that_cannot_answer_is_refused(cli, saved):
    assert "does not generate text" in cli("run", saved("bert"), "w9").err
    assert "tokenizer" in cli("run", saved("llama"), "w9").err


def test_help_imports_neither_torch_nor_transformers():
    done = python("-X", "importtime", "-m", "lowvram", "--help")
    assert "run" in done.stdout
    assert "torch" not in done.stderr
    assert "transformers" not in done.stderr


def test_help_is_not_cut_short_and_there_is_a_version(cli):
    assert "..." not in cli("--help").out.partition("Commands:")[2]
    assert (cli("--version").status, cli("--version").out.split()[0]) == (0, "lowvram")
