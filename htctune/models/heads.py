"""A head is the last part of a model, which turns its states into a task's outputs. Each task names its own."""

from typing import Any

from htctune.data.tokenization import target_limit
from htctune.errors import UserError
from htctune.models.facts import has_model, length_limit
from htctune.models.source import NOTE
from htctune.settings import Settings

LORA_TYPES = {  # peft's name for each kind of model
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
}
THRESHOLD = 0.5  # of several labels, each applies if its score is higher


class Head:
    """Loads a model with that class of transformers, and passes the options on to `from_pretrained`."""

    generates = False
    always_merges = True  # an adapter alone has no place for the labels' names, so `pipeline` could not use it
    merged_dtype = "auto"  # of a merged model; "auto" is that of its base

    def __init__(self, model_class: str, **options: Any) -> None:
        self.model_class, self.fixed_options = model_class, options
        self.lora_type = LORA_TYPES.get(model_class)

    def options(self, classes: list[str]) -> dict[str, Any]:
        return dict(self.fixed_options)

    def classes_among(self, outputs: list[str]) -> list[str]:
        """Finds, from the names of a model's outputs, the classes that `options` was given."""
        return []

    def model_class_for(self, config: Any) -> str:
        return self.model_class

    def why_unfit(self, config: Any) -> str | None:
        """Says why a model with this config cannot have this head, if it cannot."""
        if not has_model(self.model_class_for(config), config):
            return f"{self.model_class} has no model of the kind {config.model_type}"
        return None

    def is_in(self, config: dict[str, Any]) -> bool:
        """Tells from its config.json whether a model that the kit has not trained has this head."""
        return False

    def settings_implied_by(self, config: dict[str, Any]) -> dict[str, Any]:
        """Gives the settings that follow from the config.json of a model that the kit has not trained."""
        return {}

    def set_up_tokenizer(self, tokenizer: Any, model_name: str) -> None:
        tokenizer.padding_side = "right"  # as in training, so that the saved model predicts alike

    def set_up_model(self, model: Any, tokenizer: Any, settings: Settings) -> None:
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id  # how a decoder finds a row's end

    def usage(self, tokenizer: Any) -> str:
        """Writes the lines of the model card that use the model in `folder`."""
        return f"from transformers import {self.model_class}\n\nmodel = {self.model_class}.from_pretrained(folder)"


class OneLabelHead(Head):
    problem_type = "single_label_classification"

    def __init__(self) -> None:
        super().__init__("AutoModelForSequenceClassification")

    def options(self, classes: list[str]) -> dict[str, Any]:
        return named_outputs(classes) | {"problem_type": self.problem_type}

    def classes_among(self, outputs: list[str]) -> list[str]:
        return outputs

    def is_in(self, config: dict[str, Any]) -> bool:
        return _outputs_for_a_text(config) > 1 and config.get("problem_type") in (None, self.problem_type)

    def usage(self, tokenizer: Any) -> str:
        return (
            "from transformers import pipeline\n\n"
            'classify = pipeline("text-classification", model=folder)\n'
            f"print(classify({_example_input(tokenizer)}, truncation=True))"
        )


class LabelSetHead(OneLabelHead):
    problem_type = "multi_label_classification"

    def usage(self, tokenizer: Any) -> str:
        return (
            "from transformers import pipeline\n\n"
            'classify = pipeline("text-classification", model=folder)\n'
            f"(scores,) = classify([{_example_input(tokenizer)}], truncation=True, top_k=None)\n"
            f'print([each["label"] for each in scores if each["score"] > {THRESHOLD}])'
        )


class NumberHead(Head):
    merged_dtype = "float32"  # bf16 cannot tell 2001 from 2003

    def __init__(self) -> None:
        super().__init__("AutoModelForSequenceClassification")

    def options(self, classes: list[str]) -> dict[str, Any]:
        return named_outputs(["number"]) | {"problem_type": "regression"}

    def is_in(self, config: dict[str, Any]) -> bool:
        return _outputs_for_a_text(config) == 1

    def usage(self, tokenizer: Any) -> str:
        return (
            "from transformers import pipeline\n\n"
            'rate = pipeline("text-classification", model=folder)\n'
            f'print(rate([{_example_input(tokenizer)}], truncation=True)[0]["score"])  # in the units of your data'
        )


class CausalHead(Head):
    generates = True
    always_merges = False

    def __init__(self) -> None:
        super().__init__("AutoModelForCausalLM")

    def model_class_for(self, config: Any) -> str:
        """Picks the class. Some models that also see images, such as Mistral 3, have none for text alone."""
        sees_images = not has_model(self.model_class, config) and has_model(self.model_class, config.get_text_config())
        return "AutoModelForImageTextToText" if sees_images else self.model_class

    def why_unfit(self, config: Any) -> str | None:
        if config.is_encoder_decoder:
            return "it has an encoder and a decoder, which is for --task seq2seq"
        if reason := super().why_unfit(config):
            return reason
        if has_model("AutoModelForMaskedLM", config) and not getattr(config, "is_decoder", False):
            return "it is an encoder, which sees the tokens that it should predict"
        return None

    def is_in(self, config: dict[str, Any]) -> bool:
        generates = is_built_for(config, "ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
        return generates and not config.get("is_encoder_decoder")

    def set_up_tokenizer(self, tokenizer: Any, model_name: str) -> None:
        if tokenizer.eos_token is None:
            raise UserError(f"{model_name} has no end token, so it is no language model. Choose another.")

    def set_up_model(self, model: Any, tokenizer: Any, settings: Settings) -> None:
        """Leaves the padding token as the model's makers set it."""

    def usage(self, tokenizer: Any) -> str:
        prompt = '[{"role": "user", "content": "Your question"}]' if tokenizer.chat_template else '"Your opening words"'
        return (
            "from transformers import pipeline\n\n"
            'generate = pipeline("text-generation", model=folder, tokenizer=folder)\n'
            f"print(generate({prompt}, return_full_text=False, clean_up_tokenization_spaces=False))"
        )


class Seq2SeqHead(Head):
    """It is always merged too, since an adapter has no place for the limit on the generated length."""

    generates = True

    def __init__(self) -> None:
        super().__init__("AutoModelForSeq2SeqLM")

    def why_unfit(self, config: Any) -> str | None:
        if not config.is_encoder_decoder:
            return "it does not have both an encoder and a decoder. A decoder alone is for --task causal"
        return super().why_unfit(config)

    def is_in(self, config: dict[str, Any]) -> bool:
        return is_built_for(config, "ForConditionalGeneration", "MTModel") and bool(config.get("is_encoder_decoder"))

    def set_up_tokenizer(self, tokenizer: Any, model_name: str) -> None:
        if hasattr(tokenizer, "src_lang"):
            raise UserError(
                f"{model_name} has to be told its languages, which the kit cannot do. Choose mT5 or the like."
            )
        if tokenizer.eos_token is None:
            raise UserError(f"{model_name} has no end token, so its answers could not stop. Choose another.")

    def set_up_model(self, model: Any, tokenizer: Any, settings: Settings) -> None:
        """Replaces the base's limits on what it generates. A summarizer, for one, is not allowed to be brief."""
        generation = model.generation_config
        longest = target_limit(settings, length_limit(model.config, tokenizer))
        generation.max_length = longest + 1  # with the decoder's start token
        generation.max_new_tokens = generation.min_length = generation.min_new_tokens = None
        generation.no_repeat_ngram_size = generation.encoder_no_repeat_ngram_size = None

    def usage(self, tokenizer: Any) -> str:
        return (
            "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer\n\n"
            "tokenizer = AutoTokenizer.from_pretrained(folder)\n"
            "model = AutoModelForSeq2SeqLM.from_pretrained(folder)\n"
            'answer = model.generate(**tokenizer("Your text", truncation=True, return_tensors="pt"))\n'
            "print(tokenizer.decode(answer[0], skip_special_tokens=True, clean_up_tokenization_spaces=False))"
        )


def named_outputs(names: list[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}


def is_built_for(config: dict[str, Any], *endings: str) -> bool:
    return any(name.endswith(endings) for name in config.get("architectures") or [])


def _outputs_for_a_text(config: dict[str, Any]) -> int:
    return len(config.get("id2label") or "01") if is_built_for(config, "ForSequenceClassification") else 0


def _example_input(tokenizer: Any) -> str:
    takes_pairs = tokenizer.init_kwargs.get(NOTE, {}).get("text_pair_column")
    return '{"text": "Your text", "text_pair": "Its pair"}' if takes_pairs else '"Your text"'
