"""Top-p sampling that sorts only the likelier tokens' values. torch's sort takes a CPU 4 ms or more for each row."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TopPLogitsWarper


class TopP(TopPLogitsWarper):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not scores.is_cpu or scores.dtype != torch.float32 or not scores.amax(1).isfinite().all():
            return super().__call__(input_ids, scores)
        result = np.full(scores.shape, self.filter_value, np.float32)
        for row, shares, out in zip(scores.detach().numpy(), scores.detach().softmax(1).numpy(), result, strict=True):
            kept = self._kept(row, shares)
            out[kept] = row[kept]
        return torch.from_numpy(result)

    def _kept(self, row: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """The tokens with less than an even part of the share that is dropped are surely among it."""
        likely = np.flatnonzero(shares > (1 - self.top_p) / len(row))
        likely = likely if len(likely) >= self.min_tokens_to_keep else np.arange(len(row))
        values = row[likely]
        falling = np.sort(values)[::-1]
        reached = np.cumsum(np.exp(falling - falling[0], dtype=np.float64) * shares.max())
        count = min(max(int(reached.searchsorted(self.top_p)) + 1, self.min_tokens_to_keep), len(likely))
        above = likely[values > falling[count - 1]]
        return np.concatenate([above, likely[values == falling[count - 1]][: count - len(above)]])


def quicker(processor: Any) -> Any:
    if type(processor) is not TopPLogitsWarper:
        return processor
    return TopP(processor.top_p, processor.filter_value, processor.min_tokens_to_keep)
