"""What a load runs for its statistics, and keeping them for the next."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch

from lowvram.cache import cache_folder, cache_key, read_checked, write_checked
from lowvram.errors import first_line, warn
from lowvram.generation.prompts import encode_passage
from lowvram.planning.footprint import Footprint
from lowvram.planning.plan import Plan
from lowvram.planning.tensors import Weight
from lowvram.quality.statistics import Importance, gather
from lowvram.weights.formats import FITTED
from lowvram.weights.selection import Role

SEQUENCE_TOKENS = 256
HEAD_TOKENS = 64  # enough to find the few inputs that dwarf the rest, which is all that int8 asks
FEW_TOKENS = 100
SAMPLES, SAMPLE_BYTES = 256, 4096  # of each file of weights, for the key


def is_coarse(format: str | None) -> bool:
    return format in FITTED


@dataclass(frozen=True)
class Calibration:
    weights: tuple[Weight, ...]  # that are fitted by importance
    sequences: tuple[list[int], ...]
    chunked: bool

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    def run(self, model: Any, done: Callable[[int], None]) -> Importance | None:
        try:
            return gather(model, self.weights, self.sequences, self.chunked, done)
        except Exception as error:  # a model may need more than tokens, and can raise anything
            warn(f"The model cannot run the calibration text ({first_line(error)}), so the fit is unweighted.")
            return None


def prepare(
    footprint: Footprint, plan: Plan, tokenizer: Any, passages: Sequence[str], reads_text: bool
) -> Calibration | None:
    """None if there is nothing to run."""
    packed = [
        weight for weight in footprint.weights if weight.name in plan.formats and weight.role is not Role.EMBEDDING
    ]
    weights = tuple(w for w in packed if is_coarse(plan.formats[w.name]) or w.role is Role.HEAD)
    coarse = any(is_coarse(plan.formats[weight.name]) for weight in weights)
    if not weights or not passages:
        return None
    if tokenizer is None or not reads_text:
        if coarse:
            cause = "has no tokenizer" if reads_text else "does not read text"
            warn(f"{plan.model} {cause}, so it is not calibrated: all inputs count alike in the fit, which loses more.")
        return None
    length = min(SEQUENCE_TOKENS if coarse else HEAD_TOKENS, plan.context)
    sequences = (encode_passage(tokenizer, passage)[:length] for passage in (passages if coarse else passages[:1]))
    found = Calibration(weights, tuple(filter(None, sequences)), footprint.chunked)
    if coarse and found.tokens < FEW_TOKENS:
        warn(f"The calibration text gives only {found.tokens} tokens. The built-in text would serve better.")
    return found


def _fingerprint(path: Path) -> tuple:
    """A folder has no revision, and hashing all of it would take as long as calibrating."""
    facts, digest = path.stat(), hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for sample in range(SAMPLES):
            file.seek(facts.st_size * sample // SAMPLES)
            digest.update(file.read(SAMPLE_BYTES))
    return facts.st_size, facts.st_mtime_ns, digest.digest()


def cache_file(calibration: Calibration, files: Sequence[Path], config: Any, plan: Plan) -> Path:
    first_pass = sorted((name, is_coarse(format)) for name, format in plan.formats.items())
    facts = calibration.sequences, [*map(_fingerprint, files)], config.to_json_string(), first_pass, plan.dtype
    return cache_folder() / "calibration" / cache_key(Path(__file__).parent, *facts)


def read(file: Path) -> Importance | None:
    body = read_checked(file, "the model is calibrated again")
    return None if body is None else safetensors.torch.load(body)


def write(file: Path, importance: Importance) -> None:
    write_checked(file, safetensors.torch.save(importance), "the next load will calibrate again")
