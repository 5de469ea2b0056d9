"""The model that is trained is the one that was named, or the run is refused."""

import csv
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from htctune.errors import UserError
from htctune.models.pretrained import old_places
from tests import tiny
from tests.cli.test_command import htctune
from tests.harness import KIT, Job, ask_pipeline
from tests.trainers import build

with (KIT / "data/sample.csv").open() as file:
    TEXTS = [row["text"] for row in csv.DictReader(file)][:16]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rename_weights(folder, rename):
    weights = {rename(name): tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])


def compiled(folder):
    rename_weights(folder, "_orig_mod.{}".format)


@pytest.mark.parametrize(("model", "flags"), [("bert", ""), ("decoder", "--task causal")])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (cut_short, "model.safetensors is cut short"),
        (compiled, "begin with '_orig_mod.'"),
        (lambda folder: rename_weights(folder, "mine.{}".format), "would start at random"),
        (lambda folder: edit_json(folder / "config.json", num_hidden_layers=3), "would start at random"),
        (lambda folder: edit_json(folder / "config.json", intermediate_size=48), "in another shape"),
        (lambda folder: edit_json(folder / "config.json", num_hidden_layers=1), "more layers than"),
    ],
)
def test_weights_that_do_not_belong_are_refused(tmp_path, request, model, flags, spoil, message):
    spoil(folder := shutil.copytree(request.getfixturevalue(model), tmp_path / "model"))
    with pytest.raises(UserError, match=message):
        build(tmp_path, folder, flags)


@pytest.mark.parametrize(("spoil", "message"), [(cut_short, "is cut short"), (compiled, "none would be loaded")])
def test_check_finds_what_the_files_show(kit, spoil, message):
    spoil(kit / "data/model")
    assert message in htctune(kit, "check", "image=run.sh", "--model_name_or_path", "data/model", code=2)


@pytest.mark.parametrize(("family", "message"), [("Roberta", "it is an encoder"), ("Bart", "--task seq2seq")])
def test_a_model_that_is_no_language_model_is_refused(tmp_path, decoder, family, message):
    getattr(transformers, f"{family}Config")().save_pretrained(shutil.copytree(decoder, tmp_path / "model"))
    with pytest.raises(UserError, match=message):
        build(tmp_path, tmp_path / "model", "--task causal")


@pytest.mark.parametrize(
    ("old", "new", "places"),
    [
        (["positive", "negative"], ["negative", "positive"], [1, 0]),
        (["POSITIVE", "NEGATIVE"], ["negative", "positive"], [1, 0]),
        (["LABEL_0", "LABEL_1"], ["0", "1"], [0, 1]),
        (["a", "A"], ["A", "a"], [1, 0]),
        (["LABEL_0", "LABEL_1"], ["negative", "positive"], None),
        (["LABEL_0", "LABEL_1"], ["1", "2"], None),
        (["a", "b", "c"], ["a", "b"], None),
    ],
)
def test_which_labels_count_as_the_same(old, new, places):
    assert old_places(old, new) == places


def classifier(folder, bert, labels):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(bert, id2label=dict(enumerate(labels)))
    model.classifier.weight.data *= 300
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("flags", ["", "--lora_rank 2"])
def test_a_head_keeps_the_meaning_of_its_labels(tmp_path, bert, flags):
    model = classifier(tmp_path / "model", bert, ["storage", "account", "queue", "hardware"])
    process = Job(tmp_path / "job", f"--model_name_or_path {model} --learning_rate 0 --max_steps 1 {flags}")
    process = process.finish("--bf16 false")
    assert "head, for storage, account, queue, hardware, is kept" in process.output
    before, after = (ask_pipeline("text-classification", each, TEXTS) for each in (model, process.results / "model"))
    assert after == [answer | {"score": pytest.approx(answer["score"], abs=1e-4)} for answer in before]


@pytest.mark.parametrize("labels", ["abcd", "ab"])
def test_a_head_for_other_labels_is_replaced(tmp_path, bert, labels):
    model = classifier(tmp_path / "model", bert, labels)
    process = Job(tmp_path / "job", f"--model_name_or_path {model} --learning_rate 0 --max_steps 1").finish(
        "--fit_head false"
    )
    assert "is replaced, since the data has other labels" in process.output
    assert load_file(process.results / "model/model.safetensors")["classifier.weight"].std() < 0.05


@pytest.mark.parametrize("flags", ["", "--lora_rank 2 --merge_lora"])
def test_generation_settings_that_transformers_would_not_save_come_home(tmp_path, flags):
    model = tiny.make_decoder(tmp_path / "model")
    edit_json(model / "generation_config.json", temperature=0.6, _from_model_config=False)
    process = Job(tmp_path / "job", f"--task causal --model_name_or_path {model} --max_steps 1 {flags}").finish()
    assert json.loads((process.results / "model/generation_config.json").read_text())["temperature"] == 0.6
    assert ask_pipeline("text-generation", process.results / "model", ["A slot"], max_new_tokens=2)
