"""Loads a model's configuration and tokenizer for a task, and refuses a model that does not suit it."""

from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

from htctune.data.preparation import Data, open_prepared
from htctune.data.tokenization import Tokenization
from htctune.errors import UserError, first_line
from htctune.log import log
from htctune.models import facts
from htctune.models.export.form import adapter_needs_its_base, merges_adapter
from htctune.models.source import ModelSource
from htctune.models.training_note import note_training, texts_of_base
from htctune.settings.prediction import PredictionSettings
from htctune.storage.migrations import NEW_RUN, Rules
from htctune.tasks.task import Task


class ModelTokenization(Tokenization):
    def __init__(self, model: ModelSource, task: Task, rules: Rules = NEW_RUN) -> None:
        self.model, self.task, self.rules = model, task, rules
        try:
            self.config = AutoConfig.from_pretrained(model.folder, trust_remote_code=False)
            tokenizer = AutoTokenizer.from_pretrained(model.tokenizer_folder, trust_remote_code=False)
        except Exception as error:  # for a damaged file, the tokenizers library raises just that
            raise UserError(f"Cannot load {model.name}: {first_line(error)}") from None
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise UserError(f"{model.name} has no tokenizer files. Save the tokenizer beside the model.")
        self._refuse_unfit_model()
        task.head.set_up_tokenizer(tokenizer, model.name)
        vocabulary = getattr(self.config.get_text_config(), "vocab_size", len(tokenizer))
        if tokenizer.pad_token is None or tokenizer.pad_token_id >= vocabulary:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token or tokenizer.convert_ids_to_tokens(0)
        super().__init__(tokenizer, task.settings, model.name, facts.length_limit(self.config, tokenizer), rules)
        self.missing_from = vocabulary if len(tokenizer) > vocabulary else 0
        self.is_chat = isinstance(task.settings, PredictionSettings) and task.settings.is_chat

    def open_data(self, folder: Path) -> Data:
        """Opens prepared data, and gives the tokenizer the chat template and end token that it was made with."""
        task, settings = self.task, self.task.settings
        data = open_prepared(folder, task, self.config, self.rules, texts_of_base(self.model, self.config))
        self.tokenizer.chat_template = data.chat_template
        self.is_chat = bool(data.summary.get("end_token"))
        if self.is_chat:  # so that the delivered model stops where its answers do
            self.tokenizer.eos_token = data.summary["end_token"]
        note_training(self.tokenizer, settings, self.is_chat, self.model.pin)
        is_adapter = settings.lora_rank and not merges_adapter(settings, task.head, self.model)
        if is_adapter and task.generates and adapter_needs_its_base(self.model, self.tokenizer):
            data.summary["remarks"].append(
                "The chat template or the end token is not the base model's, and an adapter alone cannot tell "
                "`pipeline` so. The delivered folder will hold the base's weights too, and be as large as they are."
            )
        return data

    def class_names(self) -> list[str]:
        """Lists the classes that the model was trained on."""
        return self.task.head.classes_among([str(name) for _, name in sorted(self.config.id2label.items())])

    def _refuse_unfit_model(self) -> None:
        model, config, settings = self.model, self.config, self.task.settings
        if reason := self.task.head.why_unfit(config):
            raise UserError(f"Cannot use {model.name} for --task {settings.task}: {reason}. Choose another.")
        if self.task.generates and facts.has_lost_its_output_layer(config) and self.rules.refuses_lost_output_layer:
            raise UserError(
                f"{model.name} was saved as a classifier, without the output layer that it would need to generate. "
                "Name the model that it was trained from."
            )
        if settings.load_in_4bit:
            facts.refuse_unfit_for_4_bits(model, config, is_training=bool(settings.lora_rank))
        elif facts.is_adapter_for_4_bits(model) and not facts.is_saved_in_4_bits(model):
            log.warning(
                f"{model.name} was trained in 4 bits. On its unquantized base, it predicts a little differently."
            )
        if settings.fsdp:
            facts.refuse_unfit_for_sharding(model, config)
