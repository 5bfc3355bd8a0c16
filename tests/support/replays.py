"""Replayed steps beside the model's own code. CPU, interpreter and GPU tests share this."""

import os
import warnings
from contextlib import contextmanager
from unittest import mock

import torch

from lowvram import LowVramWarning
from lowvram.generation import decoding
from lowvram.replay import library
from tests.support.checks import error


def settings(steps=40):
    wanted = {"output_logits": True, "return_dict_in_generate": True}
    return {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False} | wanted


def prompt(batch, length=40, device="cpu"):
    """Rows after the first are mostly padding."""
    ids = torch.randint(3, 200, (batch, length), generator=torch.Generator().manual_seed(4))
    mask = torch.ones_like(ids)
    mask[1:, : length - 3] = 0
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


@contextmanager
def counted(mode="replayed"):
    """The rows of each step that is replayed, the rehearsals left out."""
    seen, run = [], library.Library.run

    def counting(self, learned, step, *given, **how):
        logits = run(self, learned, step, *given, **how)
        seen.extend([step.rows] * (len(logits) if how.get("onward") else 1))
        return logits

    with (
        mock.patch.object(library.Library, "run", counting),
        mock.patch.object(decoding, "REPLAY_FROM_STEPS", 2),
        mock.patch.dict(os.environ, LOWVRAM_DECODING=mode),
    ):
        yield seen


def eagerly(model, given, tokens, **environment):
    """The logits for the same tokens, from the model's own code."""
    start = 1 if model.config.is_encoder_decoder else given["input_ids"].shape[1]

    def forced(ids, scores):
        return torch.zeros_like(scores).scatter(1, tokens[:, ids.shape[1], None], 1.0)

    with mock.patch.dict(os.environ, LOWVRAM_DECODING="eager", **environment):
        return model.generate(**given, **settings(tokens.shape[1] - start), logits_processor=[forced]).logits


def errors(model, given, steps=40, **environment):
    """Of each step, in rising order. Every one must be replayed."""
    with counted() as seen, warnings.catch_warnings(action="error", category=LowVramWarning):
        output = model.generate(**given, **settings(steps))
    assert len(seen) == steps - 1
    return sorted(map(error, output.logits, eagerly(model, given, output.sequences, **environment)))
