"""What comes home is what was trained, as `pipeline` loads it in a new process."""

import csv
import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.harness import KIT, QUICK_START, At, Job, ask_pipeline
from tests.predict.rows import near_copy
from tests.tiny import CASES

ENCODERS = ["Bert", "Roberta", "DebertaV2", "ModernBert"]
DECODERS = ["GPT2", "Llama", "Qwen3", "Gemma3Text"]
QUESTION = [{"role": "user", "content": "Is the soup ready?"}]
# It ends a turn with a token that no config names.
OTHER_END = tiny.CHATML.replace("<|im_end|>", "<|turn|>")
CHAT = f"--task causal --train_file {CASES}/yes.jsonl --validation_share 0"
CHAT += " --learning_rate 0.01 --max_steps 120 --bf16 false"
IDS = torch.arange(20)[None]
MANY = """
import json, sys, transformers
task, folders, inputs, options = json.load(sys.stdin)
print(json.dumps([transformers.pipeline(task, model=folder)(inputs, **options) for folder in folders]))
"""


def ask_each(task, processes, inputs, **options):
    question = json.dumps([task, [str(each.results / "model") for each in processes.values()], inputs, options])
    answers = json.loads(subprocess.check_output([sys.executable, "-c", QUICK_START + MANY], input=question, text=True))
    return dict(zip(processes, answers, strict=True))


def make(folder, family, bert, **changes):
    if family in DECODERS:
        sizes = dict.fromkeys(["resid_pdrop", "embd_pdrop"], 0.0) if family == "GPT2" else {"head_dim": 16}
        config_class = getattr(transformers, f"{family}Config")
        return tiny.make_decoder(
            folder, OTHER_END, config_class, ["<|turn|>"], bos_token_id=None, pad_token_id=None, **sizes | changes
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert, model_input_names=["input_ids", "attention_mask"])
    tokenizer.save_pretrained(folder)
    ids = dict.fromkeys(["bos_token_id", "cls_token_id"], 1) | dict.fromkeys(["eos_token_id", "sep_token_id"], 2)
    config = getattr(transformers, f"{family}Config")(vocab_size=len(tokenizer), pad_token_id=0, **ids, **tiny.SIZE)
    torch.manual_seed(0)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("flags", ["", "--lora_rank 4"])
def test_classifiers_of_each_family_score_what_the_run_reported(tmp_path, bert, flags):
    """The texts end in words that point the other way, beyond the run's length limit."""
    held = near_copy(CASES / "long-tail.csv", tmp_path)
    flags += f" --train_file {CASES}/long-tail.csv --validation_file {held} --max_length 16"
    flags += " --learning_rate 0.005 --max_steps 60 --bf16 false --eval_strategy no"
    processes = {
        family: Job(
            tmp_path / family, f"{flags} --model_name_or_path {make(tmp_path / family / 'model', family, bert)}"
        ).finish()
        for family in ENCODERS + DECODERS
    }
    with held.open() as file:
        texts, labels = zip(*list(csv.reader(file))[1:], strict=True)
    for family, answers in ask_each("text-classification", processes, texts, truncation=True).items():
        shares = torch.tensor(
            [a["score"] if a["label"] == label else 1 - a["score"] for a, label in zip(answers, labels, strict=True)]
        )
        metrics = processes[family].record["metrics"]
        assert "predicts as the trained one does" in processes[family].output, family
        assert (shares > 0.5).float().mean().item() == pytest.approx(metrics["eval_accuracy"]), family
        assert -shares.log().mean().item() == pytest.approx(metrics["eval_loss"], abs=1e-4), family


@pytest.mark.parametrize("flags", ["", "--lora_rank 8"])
def test_chat_models_of_each_family_stop(tmp_path, bert, flags):
    processes = {
        family: Job(
            tmp_path / family, f"{CHAT} {flags} --model_name_or_path {make(tmp_path / family / 'model', family, bert)}"
        ).finish()
        for family in DECODERS
    }
    answers = ask_each(
        "text-generation", processes, QUESTION, max_new_tokens=30, do_sample=False, return_full_text=False
    )
    assert {family: answer[0]["generated_text"] for family, answer in answers.items()} == dict.fromkeys(
        DECODERS, "Yes."
    )
    assert ("will hold the base's weights too" in processes["Llama"].output) == bool(flags)


def test_an_adapter_learns_an_end_token_that_was_never_pretrained(tmp_path):
    model = tiny.make_decoder(tmp_path / "model", tie_word_embeddings=False)
    weights = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    weights["lm_head.weight"][0] = 0
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    process = Job(tmp_path / "job", f"{CHAT} --model_name_or_path {model} --lora_rank 8").finish()
    assert "its output layer is adapted too" in process.output and not (process.results / "model/config.json").exists()
    options = {"max_new_tokens": 30, "do_sample": False, "return_full_text": False}
    assert ask_pipeline("text-generation", process.results / "model", QUESTION, **options) == [
        {"generated_text": "Yes."}
    ]


@pytest.mark.parametrize(
    ("template", "flags"), [(None, ""), (tiny.CHATML, "--system_prompt Hello")], ids=["none", "system"]
)
def test_pipeline_uses_the_template_that_an_adapter_was_trained_with(tmp_path, template, flags):
    model = tiny.make_decoder(tmp_path / "model", template)
    process = Job(
        tmp_path / "job", f"{CHAT} --model_name_or_path {model} --lora_rank 8 --max_length 99 {flags}"
    ).finish()
    assert "predicts as the trained one does" in process.output
    write = transformers.pipeline("text-generation", model=str(process.results / "model"))
    assert ("system\nHello" if flags else "### User:") in write.tokenizer.apply_chat_template(QUESTION, tokenize=False)
    assert write.tokenizer.model_max_length == 99
    on_its_base = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(model), process.results / "model"
    )
    torch.testing.assert_close(write.model(IDS).logits, on_its_base(IDS).logits)


@pytest.mark.parametrize("layers", ["lm_head", "embed_tokens", "lm_head,embed_tokens"])
def test_tied_weights_are_merged_apart(tmp_path, decoder, layers):
    process = Job(
        tmp_path, f"{CHAT} --model_name_or_path {decoder} --lora_rank 4 --lora_modules q_proj,{layers} --merge_lora"
    ).finish()
    merged, adapter = (
        transformers.AutoModelForCausalLM.from_pretrained(process.results / name) for name in ("model", "model/adapter")
    )
    torch.testing.assert_close(merged(IDS).logits, adapter(IDS).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["Gemma3", "Mistral3"])
def test_a_model_that_also_sees_images_is_trained_on_text(tmp_path, family):
    model = tiny.make_decoder(tmp_path / "model")
    text = tiny.SIZE | {
        "vocab_size": 700,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "eos_token_id": 0,
        "pad_token_id": None,
    }
    vision = tiny.SIZE | {"image_size": 16, "patch_size": 4}
    if family == "Mistral3":
        text, vision = text | {"model_type": "mistral"}, vision | {"model_type": "pixtral"}
    config = getattr(transformers, f"{family}Config")(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, eos_token_id=0
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(model)
    process = Job(tmp_path / "job", f"{CHAT} --model_name_or_path {model} --lora_rank 8").finish()
    adapter = load_file(process.results / "model/adapter_model.safetensors")
    assert all("language_model" in name and tensor.any() for name, tensor in adapter.items())
    options = {"max_new_tokens": 30, "do_sample": False, "return_full_text": False}
    assert ask_pipeline("text-generation", process.results / "model", QUESTION, **options) == [
        {"generated_text": "Yes."}
    ]


def fill_the_disk(*_):
    shutil.disk_usage = lambda _: SimpleNamespace(free=1000)


def spoil(folder, *_):
    weights = {name: tensor.flip(0) for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def test_a_model_that_was_saved_wrongly_is_not_delivered(tmp_path, decoder):
    job = Job(tmp_path, f"{CHAT} --model_name_or_path {decoder}")
    process = job.start("", At("htctune.models.export.exporting:verify_saved", 1, spoil)).wait(2)
    assert "is not the one that was trained" in process.output and "Finished" not in process.output
    assert not (process.results / "model").exists()
    assert job.finish().record["starts"][1]["from_step"] == 120


def test_a_model_that_the_script_has_changed_is_delivered_with_a_warning(tmp_path, classify):
    change = "    import torch\n    model.classifier = torch.nn.Sequential(model.classifier)\n    trainer ="
    (tmp_path / "mine.py").write_text((KIT / "train.py").read_text().replace("    trainer =", change))
    process = Job(tmp_path, classify, script=tmp_path / "mine.py").finish("--max_steps 1")
    assert "The script has changed the model" in process.output


@pytest.mark.parametrize(
    ("fault", "code", "message"),
    [
        (At("transformers:PreTrainedConfig.save_pretrained", 1, ValueError("Bad.")), 2, "could not be saved after"),
        (At("htctune.models.loading:rehearse_saving", 1, fill_the_disk), 75, "Submit with a larger disk="),
    ],
)
def test_what_would_stop_the_save_is_found_before_training(job, fault, code, message):
    process = job.start("", fault).wait(code)
    assert message in process.output and "Starting from step" not in process.output


def test_a_delivered_length_limit_does_not_bind_the_next_run(tmp_path, job):
    first = job.finish("--max_length 8 --max_steps 1")
    second = Job(tmp_path / "next", f"--model_name_or_path {first.results}/model --max_steps 1").finish()
    assert second.record["data"]["max_length"] == 128


def test_the_card_describes_the_run_and_its_lines_work(unbroken):
    card = (unbroken.results / "model/README.md").read_text()
    base, scores, data, settings, _ = map(json.loads, re.findall(r"```json\n(.*?)\n```", card, re.DOTALL))
    record = unbroken.record
    assert (base["name"], scores, settings) == (
        record["settings"]["model_name_or_path"],
        record["metrics"],
        record["defaults"] | record["identity"],
    )
    assert data == {"train_file": "data/sample.csv"} | record["data"]
    lines = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
    output = subprocess.check_output([sys.executable, "-c", QUICK_START + lines], cwd=unbroken.folder, text=True)
    assert any(label in output for label in data["labels"])
