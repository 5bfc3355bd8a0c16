"""What `lowvram run --input` does, in one process or in each of a launcher's."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lowvram.answering import Speaker
from lowvram.errors import LowVramError, OptionError, first_line, warn
from lowvram.generation.prompts import TooLongError
from lowvram.jobs import links
from lowvram.jobs.journal import Journal
from lowvram.jobs.ledger import JobError, Ledger
from lowvram.jobs.rows import Rows, prompt_of
from lowvram.jobs.worker import Answering, work
from lowvram.launch import job_place
from lowvram.loading.progress import progress_bar

USUAL_BATCH = 16
# These say where and how fast a job runs, so they may change when it resumes: a smaller batch, say, or more room.
_FREE = (
    "batch",
    "context",
    "max_memory",
    "offload_folder",
    "cache_dir",
    "local_files_only",
    "trust_remote_code",
    "token",
)


def _reason(error: BaseException, rank: int) -> str:
    if isinstance(error, JobError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return f"Process {rank} was told to stop, as a launcher does when another of its processes has died."
    return f"Process {rank} failed: {error if isinstance(error, LowVramError) else first_line(error)}"


def _deciding(model_id: str, how: Answering, options: dict[str, Any]) -> dict[str, Any]:
    chosen = {name: str(value) for name, value in options.items() if name not in _FREE and value is not None}
    return {"model": model_id.rstrip("/")} | asdict(how) | chosen


def run_job(
    model_id: str,
    source: Path,
    output: Path,
    how: Answering,
    overwrite: bool,
    tell: Callable[[str], None],
    options: dict[str, Any],
) -> None:
    rank, processes = job_place()
    if processes == 1 and "MASTER_ADDR" in os.environ and "WORLD_SIZE" not in os.environ:
        warn("The launcher started one process, which does the whole job. For several, use torchrun, or --multi_gpu.")
    with ExitStack() as stack:
        if processes > 1:
            stack.enter_context(links.joined(rank, processes))
        if rank:
            return _follow(rank, model_id, how, options)
        leader, ledger = links.Leader(processes), None
        try:
            deciding, output = _deciding(model_id, how, options), _checked(source, output)
            speaker = Speaker(model_id, options)
            rows = Rows(source, stack.enter_context(tempfile.TemporaryFile(dir=output.parent)))
            journal = stack.enter_context(closing(Journal(output, deciding | {"input": rows.digest}, overwrite)))
            if not journal.complete:
                ledger = Ledger(rows, journal, lambda line: _length(line, speaker, how))
            longest = ledger.longest + how.max_new_tokens if ledger and ledger.answered < len(rows) else 0
            leader.start({"longest": longest, "job": deciding}, ledger)
            if ledger and longest:
                _lead(speaker, how, ledger, len(rows), leader, longest)
            leader.wait(ledger)
            if ledger:
                journal.finish(ledger.lines(how.field))
            leader.finish()
        except BaseException as error:
            if ledger:
                ledger.fail(_reason(error, 0))
            leader.abandon(_reason(error, 0))
            if isinstance(error, OSError) and not isinstance(error, LowVramError):
                raise JobError(f"{error.filename or output} cannot be written: {error.strerror}.") from error
            if ledger and isinstance(error, JobError | KeyboardInterrupt):
                why = "The job was stopped." if processes == 1 else ledger.problem
                kept = f"{ledger.answered:,} of {len(rows):,} rows are kept in {journal.path}"
                raise JobError(f"{why} {kept}. Run the same command again to go on.") from error
            raise
    if ledger is None:
        return tell(f"{output} already holds this job's result. Pass --overwrite to run it again.")
    failed, cut = ledger.counts["error"], ledger.counts["cut"]
    notes = [f" Rows with an `error`: {failed:,}."] * bool(failed)
    notes += [f" Answers cut short at --max-new-tokens or the context's end: {cut:,}."] * bool(cut)
    return tell(f"Wrote {len(rows):,} {'row' if len(rows) == 1 else 'rows'} to {output}.{''.join(notes)}")


def _checked(source: Path, output: Path) -> Path:
    if str(output) == "-" or (output.exists() and not output.is_file()):
        raise OptionError(f"--output is {output}, but must be a file, beside which the job's progress is kept.")
    if output.exists() and source.exists() and output.samefile(source):
        raise OptionError("--output is the same file as --input.")
    output = output.resolve() if output.is_symlink() else output
    output.parent.mkdir(parents=True, exist_ok=True)
    return output


def _length(line: str, speaker: Speaker, how: Answering) -> int:
    context = speaker.asked or speaker.limit
    if (length := len(prompt_of(line, speaker.tokenizer, context, how.field))) >= context:
        raise TooLongError(length, context)
    return length


def _lead(speaker: Speaker, how: Answering, ledger: Ledger, total: int, leader: links.Leader, longest: int) -> None:
    engine = speaker.engine(min(USUAL_BATCH, total), longest)
    done = ledger.answered
    label = f"Answering {total:,} rows" + f" in {leader.processes} processes" * (leader.processes > 1)
    label += f", of which {done:,} are done" * bool(done)
    with progress_bar(label, total - done, True) as advance:
        ledger.advance = advance
        work(engine, how, ledger.exchange)
        leader.wait(ledger)


def _follow(rank: int, model_id: str, how: Answering, options: dict[str, Any]) -> None:
    link = links.Follower()
    try:
        settings, ours = link.start(), _deciding(model_id, how, options)
        # The model may lie under another path on another machine.
        if odd := [
            name for name in ours | settings["job"] if name != "model" and ours.get(name) != settings["job"].get(name)
        ]:
            raise OptionError(f"its {odd[0]} differs from the first process's. Start all with the same command.")
        if settings["longest"]:
            work(
                Speaker(model_id, options).engine(USUAL_BATCH, settings["longest"], progress=False), how, link.exchange
            )
        link.finish()
    except JobError as error:
        raise JobError(f"The job has stopped. {error} What was answered is kept: run it again to go on.") from error
    except BaseException as error:
        links.tell_problem(0, _reason(error, rank))
        if isinstance(error, KeyboardInterrupt | LowVramError):
            raise JobError(_reason(error, rank)) from error
        raise
