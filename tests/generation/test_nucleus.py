import pytest
import torch
from transformers import TopPLogitsWarper

import lowvram
from lowvram.generation.nucleus import TopP


@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.9, 0.999])
@pytest.mark.parametrize(("spread", "least"), [(0.5, 1), (5, 1), (5, 4)])
def test_the_nucleus_is_transformers_whether_it_is_small_or_large(top_p, spread, least):
    scores = (torch.randn(3, 3000) * spread).index_fill(1, torch.arange(100), -torch.inf)
    ours, theirs = (kind(top_p, min_tokens_to_keep=least)(None, scores) for kind in (TopP, TopPLogitsWarper))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("top_p", [0.3, 0.9])
def test_as_many_equal_scores_are_dropped(top_p):
    scores = torch.randn(3, 3000).round()
    ours, theirs = (kind(top_p)(None, scores).sort().values for kind in (TopP, TopPLogitsWarper))
    assert torch.equal(ours, theirs)


def test_nan_is_not_hidden():
    assert TopP(0.9, min_tokens_to_keep=2)(None, torch.tensor([[1, torch.nan, 2, 0]])).isnan().any()


def test_generate_takes_it(saved, monkeypatch):
    calls, usual = [], TopP.__call__
    monkeypatch.setattr(TopP, "__call__", lambda *given: calls.append(1) or usual(*given))
    model = lowvram.load(saved("llama"), precision="int8")
    model.generate(torch.tensor([[5, 6]]), do_sample=True, top_p=0.9, max_new_tokens=3, min_new_tokens=3)
    assert len(calls) == 3
