import pytest
import torch


@pytest.fixture
def trained(tmp_path):
    """Saves an adapter whose every tensor has moved. Returns PEFT's model and the folder."""
    peft = pytest.importorskip("peft")

    def train(base, folder=None, **settings):
        model, generator = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4} | settings)), torch.Generator()
        with torch.no_grad():
            for weight in (weight for weight in model.parameters() if weight.requires_grad):
                weight += 0.03 * torch.randn(weight.shape, generator=generator)
        model.save_pretrained(folder := folder or tmp_path / "adapter")
        return model.eval(), folder

    return train
