"""The defaults follow from the data and the model, a flag beats them, and a run keeps those that it began with."""

import pytest
import torch
import transformers

from htctune.settings.defaults import defaults_for
from htctune.tasks import TASKS
from htctune.trainer.head_fit import fit_head
from tests import tiny
from tests.cli.test_command import htctune
from tests.flags import read_settings
from tests.harness import STEP, At, Job
from tests.predict.rows import ROWS, write_jsonl
from tests.trainer.test_hooks import edited
from tests.trainers import build

MINILM = transformers.BertConfig(hidden_size=384, num_hidden_layers=6)


def defaults(flags="", rows=500, config=MINILM):
    settings = read_settings(["run", *flags.split()])
    return settings.fill_in(defaults_for(TASKS[settings.task](settings), rows, config, has_new_head=True))


@pytest.mark.parametrize(
    ("flags", "rows", "epochs", "warmup"),
    [
        ("", 20, 20, 4),
        ("", 450, 6, 17),
        ("--batch_size 64", 450, 19, 15),
        ("", 9000, 3, 168),
        ("--task causal", 90, 3, 1),
        ("--num_train_epochs 1", 450, None, 2),
        ("--max_steps 5", 450, None, 0),
    ],
)
def test_few_rows_get_more_epochs(flags, rows, epochs, warmup):
    found = defaults(flags, rows)
    assert (found.get("num_train_epochs"), found["warmup_steps"]) == (epochs, warmup)


@pytest.mark.parametrize(
    ("config", "whole", "adapter"),
    [
        (MINILM, 2e-4, 1e-3),
        (transformers.DistilBertConfig(), 1e-4, 5e-4),
        (transformers.RobertaConfig(), 5e-5, 2.5e-4),
        (transformers.BertConfig(hidden_size=1024, num_hidden_layers=24), 2e-5, 2e-4),
        (transformers.LlamaConfig(), 1e-5, 2e-4),
        (transformers.T5Config(), 1e-3, 1e-3),
    ],
)
def test_a_larger_model_gets_a_lower_rate(config, whole, adapter):
    assert [defaults(flags, config=config)["learning_rate"] for flags in ("", "--lora_rank 8")] == [whole, adapter]


def test_a_flag_wins_even_if_it_is_trainers_own_default():
    flags = "--num_train_epochs 3 --learning_rate 5e-5 --warmup_steps 0 --fit_head false"
    assert defaults(flags) == {}
    added = read_settings(["run", *flags.split()]).identity().items() - read_settings(["run"]).identity().items()
    assert len(added) == 4


def test_a_run_says_its_defaults_and_keeps_them(bert, tmp_path):
    flags = f"--model_name_or_path {bert} --batch_size 64 --eval_strategy no"
    job, other_rules = Job(tmp_path / "job", flags), At("htctune.api.training:defaults_for", 1, _change_the_rules)
    first = job.evict_at(3)
    assert "--learning_rate 0.0002 --num_train_epochs 20 --warmup_steps 4 --fit_head true" in first.output
    assert "num_train_epochs: was 20, is now 3" in job.start("--num_train_epochs 3").wait(2).output
    job.start("--num_train_epochs 20", At(STEP, 3)).wait(143)
    last = job.finish("", other_rules)
    assert last.record["defaults"] == first.record["defaults"] and "Fitting" not in last.output
    assert last.outcome == Job(tmp_path / "unbroken", flags).finish().outcome


def _change_the_rules(*_):
    from htctune.settings import defaults

    defaults.MAX_EPOCHS = 5


@pytest.mark.parametrize(
    ("model", "flags"), [("bert", ""), ("bert", "--lora_rank 4"), ("decoder", ""), ("bert", "--task multi_label")]
)
def test_a_fitted_head_lowers_the_loss_and_changes_nothing_else(tmp_path, model, flags):
    """With weights as small as usual, a random model's outputs would hardly depend on the text."""
    trainer, _ = build(tmp_path, getattr(tiny, f"make_{model}")(tmp_path / "base", initializer_range=0.3), flags)
    before = {name: weight.clone() for name, weight in trainer.model.named_parameters()}
    loss = trainer.evaluate(trainer.train_dataset)["eval_loss"]
    fit_head(trainer)
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] < 0.9 * loss
    changed = [name for name, weight in trainer.model.named_parameters() if not torch.equal(weight, before[name])]
    assert changed and all("classifier" in name or "score" in name for name in changed)


def test_outputs_that_hardly_differ_give_no_huge_weights(tmp_path):
    model = tiny.make_bert(tmp_path / "base", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    process = Job(tmp_path / "job", f"--model_name_or_path {model} --max_steps 4 --learning_rate 0.003").finish()
    assert "Fitting the head" in process.output and process.record["metrics"]["eval_loss"] < 2


def test_a_head_that_is_kept_is_not_fitted(unbroken, tmp_path):
    process = Job(tmp_path, f"--model_name_or_path {unbroken.results}/model --max_steps 1").finish()
    assert process.record["defaults"]["fit_head"] is False and "Fitting" not in process.output


@pytest.mark.parametrize("change", ["", "    model.__class__ = type('Own', (type(model),), {})"])
def test_the_methods_tell_of_a_fitted_head_only_if_there_was_one(bert, tmp_path, change):
    (script := tmp_path / "script.py").write_text(edited(change))
    flags = f"--model_name_or_path {bert} --max_steps 2"
    process = Job(tmp_path, flags, staging=False, script=script).finish()
    htctune(process.folder, "report")
    page = (process.folder / "results/report.html").read_text()
    assert ("Fitting the head" in process.output) == ("output layer was fitted" in page) == (not change)


def test_a_model_that_has_not_learnt_is_named_in_the_log_the_status_and_the_report(bert, tmp_path):
    test = write_jsonl(
        tmp_path / "test.jsonl", [row | {"text": f"{row['text']} Thanks"} for row in ROWS["classification"]]
    )
    flags = f"--model_name_or_path {bert} --max_steps 1 --fit_head false --validation_share 0.2 --test_file {test}"
    process = Job(tmp_path, flags, staging=False).finish()
    status = " ".join(htctune(process.folder, "status").split())
    htctune(process.folder, "report")
    for text in (process.output, status, (process.folder / "results/report.html").read_text()):
        assert "never predicts" in text and "on the validation rows" in text and "on the test rows" in text


def test_a_model_that_is_still_improving_is_named(decoder, tmp_path):
    flags = f"--task causal --model_name_or_path {decoder} --batch_size 4 --lr_scheduler_type constant"
    for rate, is_improving in ((3e-3, True), (1e-6, False)):
        process = Job(tmp_path / str(rate), f"{flags} --learning_rate {rate}").finish()
        assert ("still improving" in process.output) == bool(process.record["warnings"]) == is_improving
