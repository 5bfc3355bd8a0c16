"""From a surveyed model to one whose weights are deferred floats, whatever form its files hold them in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from lowvram.loading import merging
from lowvram.loading.architecture import leave_out_towers
from lowvram.loading.binding import bind
from lowvram.loading.checkpoint import open_checkpoint, weight_files
from lowvram.loading.deferred import Deferred
from lowvram.loading.drawn import drawn_tensors
from lowvram.planning.provenance import Provenance
from lowvram.planning.tensors import list_weights
from lowvram.saved.reading import MappedFile, Shards, open_saved
from lowvram.survey import Survey
from lowvram.weights.selection import Role


@dataclass(frozen=True)
class Opened:
    model: Any
    files: list[Path]  # all that its weights depend on
    mapped: list[MappedFile]  # which grows as the disk tier is filled
    provenance: Provenance  # as the tensors show it; a config can only suggest it


@contextmanager
def opened(found: Survey, dtype: torch.dtype) -> Iterator[Opened]:
    skeleton, shards = found.architecture.skeleton, Shards()
    with ExitStack() as held:
        if found.random_weights:
            tensors, files = drawn_tensors(skeleton), list[Path]()
        elif found.manifest:
            tensors, files = held.enter_context(open_saved(found.source, found.manifest, shards))
        else:
            files = weight_files(found.source)
            tensors = held.enter_context(open_checkpoint(files))
        if found.scheme:
            tensors = found.scheme.as_floats(tensors, skeleton)
        exact = dict(tensors) if found.manifest or found.random_weights else {}
        changes = [merging.Changes(one, held.enter_context(open_checkpoint([one.file]))) for one in found.adapters]
        for change in changes:
            tensors, exact = change.before_binding(tensors, exact, skeleton)
        model = bind(found.architecture, tensors, dtype, exact)
        if found.request.text_only:
            leave_out_towers(model)
        for change in changes:
            change.merge_into(model)
        packable = ((w.name, model.get_parameter(w.name)) for w in list_weights(model) if w.role is not Role.OTHER)
        priors = {name: t.coding.prior for name, t in packable if isinstance(t, Deferred) and t.coding.prior}
        files = [*files, *(file for one in found.adapters for file in (one.file, one.config_file))]
        yield Opened(model, files, shards.mapped, replace(found.footprint.provenance, priors=priors))
