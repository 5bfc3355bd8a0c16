"""`lowvram run --input`, in one process."""

import json

import pytest

from lowvram.jobs import rows as rows_module
from lowvram.jobs.journal import Journal
from lowvram.serving.engine import Engine
from tests.support.files import add_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:The answer was cut short")

ROWS = [{"id": index, "prompt": f"w{20 + index} " * (1 + index * 7 % 5)} for index in range(24)]
TEXT = "".join(f"{json.dumps(row)}\n" for row in ROWS)


@pytest.fixture
def job(cli, folder, tmp_path):
    add_tokenizer(folder)

    def job(data, *flags, output="out.jsonl"):
        (tmp_path / "in.jsonl").write_bytes(data if isinstance(data, bytes) else data.encode())
        files = "--input", tmp_path / "in.jsonl", "--output", tmp_path / output
        done = cli("run", folder, *files, "--precision", "none", "--max-new-tokens", 4, *flags)
        done.text = (tmp_path / output).read_text() if (tmp_path / output).exists() else ""
        done.rows = [json.loads(line) for line in done.text.split("\n")[:-1]]
        return done

    return job


def test_rows_keep_their_fields_and_order_and_are_read_by_length(job, cli, folder, monkeypatch):
    lengths, submit = [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda self, one: lengths.append(len(one.prompt)) or submit(self, one))
    exact = '{"price": 0.10000000000000000001, "messages": [{"role": "user", "content": "w21 w21 w21"}], "é": "ü"'
    done = job(f"{TEXT}{exact}}}")
    assert [{"id": row["id"], "prompt": row["prompt"]} for row in done.rows[:-1]] == ROWS
    alone = cli("run", folder, ROWS[1]["prompt"], "--precision", "none", "--max-new-tokens", 4).out.strip()
    assert done.rows[1]["text"] == done.rows[-1]["text"] == alone
    assert done.text.splitlines()[-1] == f'{exact}, "text": "{alone}"}}'
    assert lengths == sorted(lengths, reverse=True)
    assert (done.status, done.out) == (0, "")
    assert "Wrote 25 rows" in done.err
    assert "100%" in done.err.partition("Answering 25 rows")[2]


def test_files_work_as_people_save_them(job):
    clean = '{"prompt": "w20", "note": "é\u2028"}\n{"prompt": "w21"}\n'
    forms = [clean.replace("\n", "\r\n").encode("utf-8-sig"), clean.encode("utf-16"), clean.replace("\n", "\r")]
    forms += ["\n \n" + clean.replace("\n", " \n\n\ufeff"), clean.strip()]
    expected = job(clean).text
    assert [job(form, output=f"{index}.jsonl").text for index, form in enumerate(forms)] == [expected] * len(forms)


def test_a_bad_row_gets_an_error_and_the_rest_go_on(job, monkeypatch):
    monkeypatch.setattr(rows_module, "LONGEST_LINE", 5000)
    bad = {
        b"{broken": "not JSON", b"[1]": "not a JSON object", b"{}": "needs `messages`", b'{"prompt": 5}': "is text",
        b'{"prompt": " "}': "empty", b'{"prompt": "\xe9"}': "UTF-8", b'{"messages": [{"role": "user"}]}': "no content",
        b'{"prompt": "w9", "text": "mine"}': "--output-field", b'{"prompt": "%s"}' % (b"w9 " * 600): "605 tokens",
        b"[" * 4000: "not JSON", b" " * 20_000 + b"x": "longer than",
    }  # fmt: skip
    done = job(b"\n".join([*bad, b'{"prompt": "w20"}']))
    for row, message in zip(done.rows, bad.values(), strict=False):
        assert message in row["error"]
    assert (done.rows[0]["line"], done.rows[0]["input"], done.rows[7]["text"]) == (1, "{broken", "mine")
    assert [list(row) for row in done.rows[len(bad) :]] == [["prompt", "text"]]
    assert (done.status, f"`error`: {len(bad)}" in done.err) == (0, True)


def test_a_stopped_job_resumes_with_no_row_lost_or_doubled(job, tmp_path, monkeypatch):
    sampled, added, add = ("--temperature", 1, "--seed", 3), [], Journal.add
    expected = job(TEXT, *sampled, output="whole.jsonl").text

    def dying(self, record):
        added.append(record["row"])
        if len(added) == 10:
            raise KeyboardInterrupt
        add(self, record)

    monkeypatch.setattr(Journal, "add", dying)
    stopped = job(TEXT, *sampled)
    assert (stopped.status, stopped.text, "9 of 24 rows are kept" in stopped.err) == (1, "", True)
    with (tmp_path / "out.jsonl.progress").open("a") as journal:
        journal.write('{"row": 23, "text": "half a li')
    assert "differs in: seed" in job(TEXT, "--temperature", 1, "--seed", 4).err
    assert "differs in: input" in job(TEXT + TEXT, *sampled).err
    assert job(TEXT, *sampled, "--batch", 2).text == expected
    assert sorted(added[:9] + added[10:]) == list(range(24))
    assert not (tmp_path / "out.jsonl.progress").exists()


def test_a_result_is_replaced_only_when_that_is_asked_for(job):
    first, again, other = job(TEXT), job(TEXT), job(TEXT, "--output-field", "answer")
    assert (again.status, "already holds" in again.err, other.status, other.text) == (0, True, 1, first.text)
    assert "answer" in job(TEXT, "--output-field", "answer", "--overwrite").rows[0]
    assert "same file" in job(TEXT, "--overwrite", output="in.jsonl").err


def test_two_jobs_cannot_write_one_file(job, tmp_path):
    other = Journal(tmp_path / "out.jsonl", {}, False)
    assert "Another job" in job(TEXT).err
    other.close()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("\n", "no rows"),
        ("id,prompt\n1,w9", "Line 1: The line is not JSON (Expecting value: column 1)"),
        ('[\n{"prompt": "w9"},\n{"prompt": "w9"}\n]', "a JSON array"),
    ],
)
def test_a_file_of_another_kind_is_refused_before_the_load(job, tmp_path, data, message):
    done = job(data)
    assert (done.status, message in done.err, "100%" in done.err) == (1, True, False)
    assert not list(tmp_path.glob("*out*"))


def test_the_files_must_be_given_and_be_there(cli, folder, tmp_path):
    add_tokenizer(folder)
    assert cli("run", folder).status == cli("run", folder, "w9", "--input", "a", "--output", "b").status == 2
    assert "cannot be read" in cli("run", folder, "--input", tmp_path / "none", "--output", tmp_path / "out").err
