"""Top-p sampling that sorts values alone, with numpy. torch's sort, with indices, takes a CPU 4 ms or more a row."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TopPLogitsWarper


class TopP(TopPLogitsWarper):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not scores.is_cpu or scores.dtype != torch.float32:
            return super().__call__(input_ids, scores)
        given = scores.detach().numpy()
        rising, result = np.sort(given), np.empty_like(given)
        unlikely = (torch.from_numpy(rising).softmax(1).cumsum(1) <= 1 - self.top_p).numpy()
        for row, values, dropped, out in zip(given, rising, unlikely, result, strict=True):
            count = np.count_nonzero(dropped[: -self.min_tokens_to_keep])
            out[:] = np.where(row < values[count], self.filter_value, row)
            out[np.flatnonzero(row == values[count])[: count - values.searchsorted(values[count])]] = self.filter_value
        return torch.from_numpy(result)


def quicker(processor: Any) -> Any:
    if type(processor) is not TopPLogitsWarper:
        return processor
    return TopP(processor.top_p, processor.filter_value, processor.min_tokens_to_keep)
