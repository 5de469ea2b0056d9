"""Loads a saved model as its user will, and holds it to the one that was trained."""

import itertools
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoTokenizer

from htctune.data.sources import ModelSource
from htctune.errors import UserError
from htctune.log import log
from htctune.worker.loading import from_folder

ROWS, TOKENS = 3, 64  # few, since the saved model runs on the CPU
SENTENCE = "It's 3 o'clock, and Zoë has  two cafés."
# The mean Kullback-Leibler divergence between the two models' answers. Half precision alone gives about 0.001.
MAX_DIVERGENCE = 0.05


def verify_saved(folder: Path, model: Any, source: ModelSource, tokenizer: Any, task: Any, rows: Any) -> None:
    saved_tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    for what in (lambda each: each(SENTENCE)["input_ids"], lambda each: (each.chat_template, each.eos_token)):
        if what(saved_tokenizer) != what(tokenizer):
            raise _differs("its tokenizer reads text otherwise")

    is_adapter = not (folder / "config.json").exists()
    saved, _ = from_folder(source.folder if is_adapter else folder, task, dtype="auto")
    if not _is_built_alike(model, saved):
        log.warning("The script has changed the model's layers, so `pipeline` cannot load it. It was not checked.")
        return
    if is_adapter:
        saved = PeftModel.from_pretrained(saved, folder, torch_device="cpu")
    if saved.config.id2label != model.config.id2label:
        raise _differs("it has other labels")

    samples = [row["input_ids"] for row in itertools.islice(rows or [], ROWS)] or [tokenizer(SENTENCE)["input_ids"]]
    divergences = [_divergence(model, saved, _shortened(ids)) for ids in samples]
    if not (divergence := sum(divergences) / len(divergences)) <= MAX_DIVERGENCE:
        raise _differs(f"its answers diverge by {divergence:.2g}")
    log.info(f"The saved model was loaded again, and answers as the trained one does on {len(samples)} row(s).")


def _is_built_alike(model: Any, saved: Any) -> bool:
    def kinds(model: Any) -> dict[str, Any]:
        return {name: type(layer) for name, layer in model.named_modules()}

    if not isinstance(model, PeftModel):
        return kinds(model) == kinds(saved)
    return type(model.get_base_model()) is type(saved) and kinds(saved).keys() <= kinds(model.get_base_model()).keys()


def _shortened(ids: list[int]) -> list[int]:
    """A row's end holds its answer, or the token that a classifier reads."""
    return ids if len(ids) <= TOKENS else ids[:1] + ids[1 - TOKENS :]


def _divergence(trained: Any, saved: Any, ids: list[int]) -> float:
    def log_shares(model: Any) -> torch.Tensor:
        with torch.no_grad():
            logits = model.eval()(input_ids=torch.tensor([ids], device=model.device)).logits.float().cpu()
        if logits.shape[-1] == 1:  # a lone score needs a rival
            logits = torch.cat([logits, torch.zeros_like(logits)], -1)
        return logits.clamp(min=-1e30).log_softmax(-1)

    expected, found = log_shares(trained), log_shares(saved)
    return (expected.exp() * (expected - found)).sum(-1).mean().item()


def _differs(how: str) -> UserError:
    return UserError(
        f"The model that was saved is not the one that was trained: {how}. So it is not delivered. The training is "
        "kept in the last checkpoint. If the run has --merge_lora, submit it again without."
    )
