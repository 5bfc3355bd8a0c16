"""What `lowvram eval` does: each precision against the unquantized model, on one text."""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lowvram.api import load
from lowvram.errors import DoesNotFitError, OptionError
from lowvram.loading.progress import progress_bar
from lowvram.loading.text_files import load_tokenizer
from lowvram.planning.devices import size_text
from lowvram.planning.hardware import detect
from lowvram.planning.options import PRECISIONS, one_of, whole_number
from lowvram.planning.search import LEAST_CHUNK
from lowvram.quality.metrics import WINDOW_TOKENS, Reference, Scores, cut_windows, predictions
from lowvram.quality.texts import built_in, read_text
from lowvram.quality.unquantized import streamed
from lowvram.survey import survey


@dataclass(frozen=True)
class Row:
    precision: str
    bytes: int
    scores: Scores | None  # None if it does not fit


@dataclass(frozen=True)
class Evaluation:
    model: str
    tokens: int
    windows: int
    perplexity: float  # of the unquantized model in float32
    rows: tuple[Row, ...]

    def to_dict(self) -> dict[str, Any]:
        results = [
            {"precision": row.precision, "bytes": row.bytes, "fits": bool(row.scores)}
            | (asdict(row.scores) if row.scores else {})
            for row in self.rows
        ]
        return {
            "model": self.model,
            "tokens": self.tokens,
            "windows": self.windows,
            "perplexity": self.perplexity,
            "results": results,
        }

    def __str__(self) -> str:
        lines = [
            f"{self.model}: {self.tokens:,} tokens in {self.windows} {'window' if self.windows == 1 else 'windows'}",
            "",
            f"{'Precision':<10}{'Weights':>11}{'KL divergence':>15}{'Same top token':>16}{'Perplexity':>12}",
            f"{'float32':<10}{'':>42}{self.perplexity:>12.3f}",
        ]
        for row in self.rows:
            figures = "  does not fit here"
            if scores := row.scores:
                figures = f"{scores.kl_divergence:>15.4f}{scores.top_token_agreement:>16.1%}{scores.perplexity:>12.3f}"
            lines.append(f"{row.precision:<10}{size_text(row.bytes):>11}{figures}")
        return "\n".join(lines)


def evaluate(model_id: str, precisions: Sequence[str], text: object, windows: int, **options: Any) -> Evaluation:
    """`options` are `load`'s. The context, 512 unless given, is the length of a window."""
    named = (name for given in precisions for name in given.split(","))
    precisions = list(dict.fromkeys(one_of("precision", name, ("auto", *PRECISIONS)) for name in named))
    content = built_in("evaluation") if text is None else read_text("text", text)
    options = options | {"text_only": True}
    found = survey(model_id, options)
    if not found.architecture.model_class.can_generate():
        raise OptionError(f"{model_id} is a {found.architecture.model_class.__name__}, which does not predict tokens.")
    length = max(3, found.options.context or min(WINDOW_TOKENS, found.footprint.usual_context))
    if length > (found.footprint.longest_context or length):
        raise OptionError(f"context is {length:,}, but the model reads at most {found.footprint.longest_context:,}.")
    tokenizer, gpus = load_tokenizer(found.source, found.architecture.config), detect(found.options).gpus
    cut = cut_windows(tokenizer, content, whole_number("windows", windows), length)

    with tempfile.TemporaryDirectory(prefix="lowvram-") as folder:
        reference, device = (
            Reference(cut, Path(folder)),
            torch.device(max(gpus, key=lambda gpu: gpu.budget).name if gpus else "cpu"),
        )
        with streamed(found, device) as model, progress_bar("Running the unquantized model", len(cut), True) as done:
            reference.record(model, done)
        del model
        rows = tuple(
            _measure(model_id, reference, options | {"precision": name, "context": length}) for name in precisions
        )
        return Evaluation(
            found.source.name, sum(map(torch.numel, cut)), len(cut), reference.score(None).perplexity, rows
        )


def _measure(model_id: str, reference: Reference, options: dict[str, Any]) -> Row:
    try:
        model = load(model_id, progress=True, **options)
    except DoesNotFitError:
        found = survey(model_id, options)
        return Row(options["precision"], sum(use.weights for use in found.plan(detect(found.options)).devices), None)
    with progress_bar("Measuring", len(reference.windows), True) as done:
        scores = reference.score(partial(logits_in_chunks, model), done)
    return Row(model.lowvram_plan.precision, model.get_memory_footprint(), scores)


@torch.no_grad()
def logits_in_chunks(model: Any, window: torch.Tensor) -> torch.Tensor:
    """Through the planned cache and chunks, as `generate` would run: so they are measured too, and it fits."""
    runtime, parts = model.lowvram_runtime, []
    if not runtime.chunked:
        return predictions(model, window)[0]
    cache = runtime.new_cache(model, window.shape[1])
    size = LEAST_CHUNK if model.lowvram_plan.split else model.lowvram_plan.chunk  # a card has no room for more logits
    for chunk in window[:, :-1].to(model.device).split(size, 1):
        parts.append(model(input_ids=chunk, use_cache=True, **cache).logits[0].cpu())
    return torch.cat(parts)
