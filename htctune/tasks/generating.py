"""What the two tasks that generate text share."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from htctune.data.chats.conversations import PREFERENCES, has_preferences
from htctune.data.examples import Example
from htctune.data.rows import Encoded
from htctune.tasks.metrics.texts import Texts
from htctune.tasks.task import Task
from htctune.trainer.task_loss import Autocast, Backward, Scored

if TYPE_CHECKING:
    from torch import Tensor

    from htctune.trainer.output_head import OutputHead

GENERATING_SETTINGS = (
    "prompt_column",
    "completion_column",
    "label_smoothing_factor",
    "max_new_tokens",
    "answer_pattern",
)


class Generating(Task):
    """Generating takes long, so only the test does it. Validation gives the loss and the perplexity."""

    generates = True
    metrics = Texts
    output_head: "OutputHead"

    @classmethod
    def directions(cls) -> dict[str, bool]:
        return {"loss": False, "perplexity": False}

    @classmethod
    def main_metric(cls) -> str:
        return "loss"

    def advice_for(self, columns: Sequence[str]) -> str:
        return PREFERENCES if has_preferences(columns) else super().advice_for(columns)

    def true_label(self, example: Example) -> str:
        return example.completion

    def attach(self, model: Any, tokenizer: Any, autocast: Autocast = nullcontext) -> None:
        from htctune.trainer.output_head import OutputHead

        super().attach(model, tokenizer, autocast)
        self.output_head = OutputHead(model, autocast)

    def loss(self, micro_batch: list[Encoded], backward: Backward | None) -> "Tensor":
        raise NotImplementedError

    def evaluate(self, micro_batch: list[Encoded]) -> tuple["Tensor", Scored]:
        return self.loss(micro_batch, None), []

    def validation_metrics(self, loss: float, scored: Scored) -> dict[str, float]:
        return {"loss": loss, "perplexity": math.exp(min(loss, 700))}
