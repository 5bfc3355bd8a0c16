import torch

import lowvram
from lowvram.serving.request import Sampling
from lowvram.serving.sampling import Sampler


def test_tokens_are_drawn_as_often_as_their_shares_say(saved):
    model, shares = lowvram.load(saved("llama"), precision="none"), torch.tensor([0.0, 0.6, 0.3, 0.0, 0.09, 0.01])
    sampler = Sampler(model, Sampling(temperature=1, seed=-5), [1], 5000)
    counts = torch.tensor([sampler.choose(shares.log()) for _ in range(5000)]).bincount(minlength=6)
    assert ((counts - 5000 * shares).abs() <= 4 * (5000 * shares * (1 - shares)).sqrt()).all()
