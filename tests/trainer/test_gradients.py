import pytest
import torch

from htctune.trainer.gradients import clip_if_needed


def with_gradients(norm):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    model[0].bias.requires_grad = False
    model(torch.randn(5, 3)).sum().backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
    factor = norm / torch.nn.utils.get_total_norm(gradients)
    for gradient in gradients:
        gradient *= factor
    return model, gradients


@pytest.mark.parametrize("norm", [0, 0.5, 1 - 2e-6, 1 - 5e-7, 1, 1.5, 1e6, float("inf"), float("nan")])
def test_gradients_are_clipped_to_torchs_own_bits(norm):
    model, gradients = with_gradients(norm)
    stock_model, stock_gradients = with_gradients(norm)
    ours = clip_if_needed(model, 1.0)
    stock = torch.nn.utils.clip_grad_norm_(stock_model.parameters(), 1.0)
    torch.testing.assert_close([ours, *gradients], [stock, *stock_gradients], rtol=0, atol=0, equal_nan=True)
