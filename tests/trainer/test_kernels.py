"""The quick kernels are right, and torch is left as it was found."""

import math
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers.integrations import sdpa_attention

from htctune.trainer.speed.cpu import quick_kernels
from htctune.trainer.speed.gpu import quick_attention
from tests import tiny
from tests.trainers import assert_is_the_plain_batch, build, uses_torchs_kernels


@pytest.mark.parametrize(
    ("capability", "is_half", "shares_keys"), [((7, 5), True, False), ((9, 0), False, False), ((9, 0), True, True)]
)
def test_attention_suits_a_simulated_card(tmp_path, capability, is_half, shares_keys):
    trainer, rows = build(tmp_path, tiny.make_decoder(tmp_path / "model", num_key_value_heads=1), "--task causal")
    before = sdpa_attention.use_gqa_in_sdpa, torch.backends.cuda.cudnn_sdp_enabled()
    watching = mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=scaled_dot_product_attention)
    with quick_attention(capability, is_half), watching as attend:
        trainer.training_step(trainer.model, {"rows": rows})
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert {call.kwargs.get("enable_gqa", False) for call in attend.call_args_list} == {shares_keys}
    assert (sdpa_attention.use_gqa_in_sdpa, torch.backends.cuda.cudnn_sdp_enabled()) == before


@quick_kernels()
def test_the_quick_dropout_is_fair_and_seeded():
    assert not uses_torchs_kernels()
    masks = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        masks.append(torch.nn.functional.dropout(torch.ones(999, 1001), 0.1) == 0)
    assert masks[0].float().mean().item() == pytest.approx(0.1, abs=0.002)
    assert torch.equal(masks[0], masks[1])
    assert (masks[0] & masks[2]).float().mean().item() == pytest.approx(0.01, abs=0.001)


@quick_kernels()
def test_the_quick_softmax_gives_zeros_for_a_masked_row_and_hides_no_nan():
    scores = torch.tensor([[-math.inf, 0.0, 0.0], [-math.inf] * 3, [0.0, math.nan, 0.0]])
    expected = torch.tensor([[0.0, 0.5, 0.5], [0.0] * 3, [math.nan] * 3])
    torch.testing.assert_close(torch._safe_softmax(scores, -1), expected, equal_nan=True)


@pytest.mark.parametrize(("model", "flags"), [("bert", ""), ("decoder", "--task causal")])
def test_attention_through_the_quick_softmax_gives_the_plain_batch(tmp_path, request, model, flags):
    with sdpa_kernel(SDPBackend.MATH):  # which dropout would choose; the fused kernel has its own softmax
        assert_is_the_plain_batch(*build(tmp_path, request.getfixturevalue(model), flags))
