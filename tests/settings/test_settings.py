import pytest

from htctune.errors import UserError
from htctune.secrets import read_env_file
from tests.flags import read_settings
from tests.harness import KIT, Job


def from_recipe(folder, text, *flags):
    (folder / "recipe.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_settings(["run", "--config", str(folder / "recipe.yaml"), *flags])


def test_flags_beat_the_recipe_and_nothing_leaks(tmp_path):
    settings = from_recipe(tmp_path, "batch_size: 4\nmax_length: 64\nlearning_rate: 1\n", "--batch-size=2", "-w")
    assert (settings.batch_size, settings.max_length, settings.use_wandb) == (2, 64, True)
    plain = read_settings(["run"])
    assert (plain.batch_size, plain.trainer.get("learning_rate"), plain.train_file) == (16, None, "data/sample.csv")


@pytest.mark.parametrize("number", ["1e-5", "1.0e-5", "0.00001", "1E-05", "'1e-5'"])
def test_every_spelling_of_a_number(tmp_path, number):
    settings = from_recipe(tmp_path, f"learning_rate: {number}\ncheckpoint_minutes: {number}\n")
    assert settings.trainer["learning_rate"] == settings.checkpoint_minutes == 0.00001


def test_values_stay_as_typed(tmp_path):
    text = "\ufeffeval_strategy: no\r\nlabel_column: 007\r\ntext_column: 'null'\r\nvalidation_file:\r\n"
    text += "lr_scheduler_kwargs: {min_lr: 1e-6}\r\nreport_to: tensorboard\r\n"
    settings = from_recipe(tmp_path, text)
    assert (settings.label_column, settings.text_column, settings.validation_file) == ("007", "null", None)
    assert settings.trainer["eval_strategy"] == "no"
    assert settings.trainer["lr_scheduler_kwargs"] == {"min_lr": 1e-6}
    assert settings.trainer["report_to"] == ["tensorboard"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat: 1", "no setting named learning_rat. Did you mean learning_rate?"),
        ("evaluation_strategy: steps", "Did you mean eval_strategy?"),
        ("learning_rate: fast", "learning_rate must be a number, not 'fast'"),
        ("learning_rate: nan", "learning_rate must be a number"),
        ("batch_size: 2.5", "batch_size must be a whole number"),
        ("batch_size: 0", "batch_size must be at least 1"),
        ("eval_strategy: often", "eval_strategy must be one of no, steps, epoch"),
        ("task: causal\n\tlora_rank: 2", "line 2: YAML does not allow a tab"),
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("seed:1", "with a space after the colon"),
        ("a: " + "[" * 5000, "nested more than 5 deep"),
        ("a: &a [1]\nb: [*a, *a]", "aliases"),
        ("#" * 200_000, "over the limit"),
        ("seed: 1".encode("utf-16"), "not UTF-8"),
        ("per_device_train_batch_size: 8", "cannot be set: a step has --batch_size rows"),
        ("hub_token: x", "put HF_TOKEN in .env"),
        ("report_to: wandb", "use --use_wandb"),
        ("early_stopping_patience: 2\neval_strategy: no", "need evaluations"),
        ("prompt_column: q", "needs --task causal"),
        ("encoding: klingon", "no encoding named klingon"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(UserError) as caught:
        from_recipe(tmp_path, text)
    assert message in str(caught.value)


def test_all_mistakes_are_named_at_once():
    with pytest.raises(UserError) as caught:
        read_settings(["run", "--sede", "1", "--batch_size", "x", "--max_steps"])
    assert len(str(caught.value).splitlines()) == 3


@pytest.mark.parametrize("name", ["../x", "a b", "a/b", ".hidden", "$(x)", "é", "x" * 101, "a\n"])
def test_unsafe_run_names(name):
    with pytest.raises(UserError, match="not a safe folder name"):
        read_settings([name])


@pytest.mark.parametrize(
    "recipe", sorted({*(KIT / "recipes").iterdir()} - {KIT / "recipes/sweep.yaml", KIT / "recipes/study.yaml"}), ids=str
)
def test_the_bundled_recipes_are_valid(recipe):
    assert "/" in read_settings(["run", "--config", str(recipe)]).model_name_or_path


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("line", ["K=a$b", "K='a$b'", 'K="a$b"', "export K=a$b", "\ufeffK = a$b  # mine"])
def test_every_way_to_write_a_secret(tmp_path, line, end):
    (tmp_path / ".env").write_bytes(f"{line.replace('K', 'HF_TOKEN')}{end}OTHER=1{end}WANDB_ENTITY={end}".encode())
    assert read_env_file(tmp_path / ".env") == {"HF_TOKEN": "a$b"}


def test_a_broken_env_file_is_named_without_its_content(tmp_path):
    (tmp_path / ".env").write_text("A=1\nHF_TOKEN='hunter2\n")
    with pytest.raises(UserError, match="line 2") as caught:
        read_env_file(tmp_path / ".env")
    assert "hunter2" not in str(caught.value)
    assert read_env_file(tmp_path) == read_env_file(tmp_path / "absent") == {}


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        ("--train_file absent.csv", {}, "there is no file or folder absent.csv"),
        ("--label_column topic", {}, "expected the columns 'text' and 'topic', but found 'text', 'label'"),
        ("--epochs 3", {}, "no setting named epochs"),
        ("--config absent.yaml", {}, "Cannot read absent.yaml"),
        ("", {"STAGING_DIR": "/dev/null/staging"}, "Cannot write checkpoints to /dev/null/staging"),
        ("", {"STAGING_DIR": "/absent/mount/user"}, "it does not exist"),
    ],
)
def test_bad_input_is_exit_2_before_the_model_loads(job, flags, environment, message):
    output = job.start(flags, **environment).wait(2).output
    assert message in output and output.count("Error:") == 1
    assert "Traceback" not in output and "parameters" not in output


def test_a_schedule_that_lacks_its_arguments_is_the_users_to_fix(job):
    assert "--lr_scheduler_kwargs" in job.start("--lr_scheduler_type cosine_with_min_lr").wait(2).output


@pytest.mark.parametrize("flag", ["do_predict", "dataloader_pin_memory", "eval_accumulation_steps 2"])
def test_a_flag_that_would_do_nothing_is_refused(job, flag):
    assert f"{flag.split()[0]} would do nothing" in job.start(f"--{flag}").wait(2).output


def test_such_a_flag_is_accepted_if_it_asks_for_the_usual_or_the_script_declares_it(tmp_path, classify):
    declared = "@dataclass\nclass Mine(htctune.Settings):\n    do_predict: bool = htctune.setting(False, '')\n"
    script = (KIT / "train.py").read_text().replace("start(htctune.Settings)", "start(Mine)")
    script = script.replace("def main", f"from dataclasses import dataclass\n{declared}\ndef main")
    (tmp_path / "script.py").write_text(script)
    job = Job(tmp_path, f"{classify} --max_steps 1 --do_train --do_eval --do_predict", script=tmp_path / "script.py")
    assert job.finish().record["step"] == 1
