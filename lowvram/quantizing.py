"""What `lowvram quantize` does: a load that may use the disk for what RAM cannot hold, and a save."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch

from lowvram.api import load
from lowvram.errors import LowVramWarning, OptionError
from lowvram.planning.devices import size_text
from lowvram.planning.hardware import detect
from lowvram.planning.options import parse_options, parse_size
from lowvram.quality.calibration import SEQUENCE_TOKENS
from lowvram.saved import folder, writing
from lowvram.survey import survey


@dataclass(frozen=True)
class Written:
    folder: str
    precision: str
    bits_per_weight: float
    bytes: int
    shards: int

    def to_dict(self) -> dict[str, Any]:
        return vars(self)

    def __str__(self) -> str:
        return (
            f"{self.folder}: {self.precision} ({self.bits_per_weight:.2f} bits a weight in the layers), "
            f"{size_text(self.bytes)} in {self.shards} {'file' if self.shards == 1 else 'files'}"
        )


def quantize_to(model_id: str, out: str, max_shard_size: str, **options: Any) -> Written:
    """`options` are `load`'s. All that can be refused is refused before the first weight is read."""
    target, most = writing.target_folder(out), parse_size("--max-shard-size", max_shard_size)
    if (precision := parse_options(precision=options["precision"]).precision) == "none":
        raise OptionError("precision is 'none', so there is nothing to quantize. Choose int8, mixed or int4.")
    with folder.staging(target) as stage:
        beside = not options["offload_folder"]
        options = options | {"offload_folder": options["offload_folder"] or stage.parent}
        found = survey(model_id, options)
        if precision and not found.options.context:  # no choice depends on it then, and its cache would take room
            options["context"] = min(SEQUENCE_TOKENS, found.footprint.usual_context)
        elif not found.plan(detect(found.options)).formats:
            options["precision"] = "int8"
        found = survey(model_id, options)
        plan = found.plan(detect(found.options))
        offloaded = sum(use.weights for use in plan.devices if use.device == "disk" and beside)
        size = sum(weight.nbytes(plan.formats.get(weight.name), torch.bfloat16) for weight in found.footprint.weights)
        folder.check_room(stage, target, size + offloaded)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Decoding is estimated", LowVramWarning)  # nothing will be decoded
            model = load(model_id, progress=True, **options)
        manifest = writing.write(model, stage, target, most, progress=True)
    plan, entries = model.lowvram_plan, manifest.tensors
    return Written(out, plan.precision, plan.bits_per_weight, sum(e.nbytes for e in entries), entries[-1].shard)
