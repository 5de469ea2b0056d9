"""Any model that the kit delivered starts a new run, with the weights that it was delivered with."""

import shutil

import peft
import pytest
import torch
import transformers

from htctune.errors import UserError
from htctune.models.pretrained import output_layer
from tests import tiny
from tests.cli.test_command import htctune
from tests.harness import Job
from tests.trainers import build

IDS = torch.arange(3, 20)[None]
SHORT = "--learning_rate 0.02 --max_steps 3 --bf16 false"


@pytest.fixture(scope="module")
def delivered(tmp_path_factory, bert, t5):
    """By kind: the model's folder, and the body as it was trained."""
    root = tmp_path_factory.mktemp("delivered")
    base = tiny.make_decoder(root / "base")
    runs = {
        "adapter": (base, "--task causal", "AutoModelForCausalLM"),
        "adapter with its base": (base, "--task causal --system_prompt Hello", "AutoModelForCausalLM"),
        "rater": (bert, "--task regression", None),
        "writer": (t5, "--task seq2seq", None),
    }
    found = {}
    for kind, (model, flags, model_class) in runs.items():
        job = Job(root / kind.replace(" ", "-"), f"{flags} --model_name_or_path {model} --lora_rank 2 {SHORT}")
        folder = job.finish().results / "model"
        if model_class:
            whole = getattr(transformers, model_class).from_pretrained(model)
            body = peft.PeftModel.from_pretrained(whole, folder).get_base_model().model
        else:
            body = transformers.AutoModel.from_pretrained(folder)
        found[kind] = folder, body.eval()
    found["rater's adapter"] = found["rater"][0] / "adapter", found["rater"][1]
    found["writer's adapter"] = found["writer"][0] / "adapter", found["writer"][1]
    return found


pytestmark = pytest.mark.xdist_group("delivered")


@pytest.mark.parametrize(
    ("kind", "task"),
    [
        ("adapter", "causal"),
        ("adapter", "classification"),
        ("adapter with its base", "causal"),
        ("adapter with its base", "multi_label"),
        ("rater", "regression"),
        ("rater", "token_classification"),
        ("rater's adapter", "classification"),
        ("writer", "seq2seq"),
        ("writer's adapter", "seq2seq"),
    ],
)
def test_the_new_run_begins_with_the_delivered_body(tmp_path, delivered, kind, task):
    folder, body = delivered[kind]
    model = build(tmp_path, folder, f"--task {task}")[0].model.eval()
    found, expected = (model.encoder, body.encoder) if task == "seq2seq" else (model.base_model, body)
    torch.testing.assert_close(found(IDS)[0], expected(IDS)[0], atol=1e-4, rtol=1e-4)
    assert all(parameter.requires_grad for parameter in model.parameters()) and not hasattr(model, "peft_config")


@pytest.mark.parametrize("task", ["classification", "multi_label", "regression", "token_classification"])
@pytest.mark.parametrize("model", ["bert", "decoder"])
def test_an_adapter_trains_the_head_of_an_earlier_model_whole(tmp_path, request, model, task):
    flags = f"--task {task}"
    earlier, _ = build(tmp_path, request.getfixturevalue(model), flags)
    earlier.save_model(tmp_path / "earlier")
    trainer, rows = build(tmp_path, tmp_path / "earlier", f"{flags} --lora_rank 2")
    trainer.training_step(trainer.model, {"rows": rows})
    name, head = output_layer(trainer.model)
    assert "lora_" not in name and head.weight.grad.any()


@pytest.mark.parametrize(
    ("model", "task", "changes"),
    [
        ("decoder", "causal", {"tie_word_embeddings": False}),
        ("t5", "seq2seq", {"feed_forward_proj": "gated-gelu", "is_gated_act": True}),
    ],
)
def test_a_classifier_that_has_lost_its_output_layer_cannot_write_again(tmp_path, request, model, task, changes):
    base = request.getfixturevalue(model)
    config = transformers.AutoConfig.from_pretrained(base, **changes)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "classifier")
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "classifier")
    with pytest.raises(UserError, match="without the output layer"):
        build(tmp_path, tmp_path / "classifier", f"--task {task}")


def test_a_new_adapter_on_an_old_one_resumes_and_comes_home_whole(tmp_path, delivered):
    flags = f"--task causal --model_name_or_path {delivered['adapter'][0]} --lora_rank 2 {SHORT}"
    job = Job(tmp_path / "evicted", flags)
    job.evict_at(1)
    last = job.finish()
    assert last.outcome == Job(tmp_path / "whole", flags).finish().outcome
    assert (
        "predicts as the trained one does" in last.output and not (last.results / "model/adapter_config.json").exists()
    )
    with pytest.raises(UserError, match="Name the merged model"):
        build(tmp_path, last.results / "model/adapter", "--task causal")


def test_an_adapters_base_has_to_travel_and_a_pack_holds_both(tmp_path, kit, decoder):
    shutil.copytree(decoder, kit / "base")
    job = Job(tmp_path / "first", f"--task causal --model_name_or_path base --lora_rank 2 {SHORT}")
    first = job.finish(prepare=lambda folder: shutil.copytree(decoder, folder / "base"))
    shutil.copytree(first.results / "model", kit / "first")
    flags = ["--model_name_or_path", "first", "--train_file", "data/sample.csv"]
    assert "base would not reach the job" in htctune(kit, "check", *flags, "inputs=first", "image=run.sh", code=2)

    htctune(kit, "pack", *flags)
    (pack,) = kit.glob("htctune-pack-*.tar")

    def run(name, *inputs):
        def send(folder):
            for path in inputs:
                (folder / path.name).symlink_to(path)

        return Job(tmp_path / name, f"{' '.join(flags)} {SHORT}", HF_HOME=str(tmp_path / "hf")).finish(prepare=send)

    direct, packed = run("direct", kit / "first", kit / "base"), run("packed", pack)
    assert (packed.outcome, packed.record["identity"]) == (direct.outcome, direct.record["identity"])
