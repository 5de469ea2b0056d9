"""A name is enough, every result knows what it was made from, and a command that is cut off can be given again."""

import errno
import json
import shutil
import signal
from pathlib import Path

import pytest
import yaml

from htctune.cli.study.sweep_file import name_of
from tests.cli.test_command import htctune
from tests.harness import KIT, At, read_record
from tests.lives import Queue
from tests.predict.rows import BATCH, corpus, predictions, write_csv

SEND = "pool=local image=run.sh --no-check"
TINY = "--model_name_or_path data/model --max_steps 4"
STUDY = "model_name_or_path: data/model\ntrain_file: data/mine.csv\nmax_steps: 4\nminimize: loss\n"
STUDY += "grid:\n  learning_rate: [1e-7, 3e-3]\n"
FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def queue(tmp_path, bert, unbroken):
    queue = Queue(tmp_path, bert)
    shutil.copytree(unbroken.results / "model", queue.home / "results/topics/model")
    shutil.copy(KIT / "data/sample.csv", queue.home / "data/mine.csv")
    write_csv(queue.home / "corpus.csv", corpus(24))
    (queue.home / "s.yaml").write_text(STUDY)
    return queue


def sent(queue, run):
    """The macros and the settings of its job, which leaves the queue."""
    macros = json.loads((queue.home / "queue" / run).read_text())
    queue.remove(run)
    return macros, yaml.safe_load((queue.home / macros["recipe"]).read_text()) if "recipe" in macros else None


def test_a_runs_name_is_enough_to_go_on_and_to_test_it(queue):
    flags = f"{TINY} --seed 7 --lora_rank 2 --lora_modules query value --lr_scheduler_type cosine --bf16 false"
    queue.htctune(f"submit a {SEND} memory=3GB +ProjectName=Lab {flags} --pause_at_step 2 --start_over")
    _, first = sent(queue, "a")
    queue.htctune("submit a --no-check disk=9GB --pause_at_step 2")  # its first job has never started
    assert queue.start("a").record["state"] == "paused"
    assert "memory=3GB" in queue.htctune("submit a --no-check")
    assert queue.start("a").record["state"] == "finished"

    queue.htctune("submit a --no-check --test_file data/mine.csv")
    macros, values = sent(queue, "a")
    assert [macros[name] for name in ("pool", "memory", "disk", "+ProjectName")] == ["local", "3GB", "9GB", '"Lab"']
    assert values.keys() >= first.keys() - {"pause_at_step", "start_over"} and "start_over" not in values
    queue.htctune("submit a --no-check")  # nor has that one
    record = queue.start("a").record
    assert "test_accuracy" in record["metrics"] and len(record["starts"]) == 2
    assert "seed: was 7, is now 8" in queue.htctune("check a --seed 8", code=2)

    queue.htctune("submit a --no-check --start_over --seed 8 pool=ospool")
    macros, values = sent(queue, "a")
    assert (values["seed"], values["lora_rank"], macros["memory"]) == ("8", "2", "3GB") and "image" not in macros
    queue.htctune(f"submit a --no-check --start_over {TINY}")
    assert sent(queue, "a")[1].keys() == {"model_name_or_path", "max_steps", "start_over"}


def test_a_start_over_whose_job_never_began_is_the_run_from_then_on(queue):
    queue.htctune(f"submit c {SEND} {TINY}"), queue.drain()
    queue.htctune("submit c --no-check --start_over --learning_rate 3e-3 --num_train_epochs 1"), queue.remove("c")
    assert "4/4" not in queue.htctune("status") and "No run has started" in queue.htctune("report", code=2)
    queue.htctune("submit c --no-check")
    record = queue.start("c").record
    assert (record["state"], record["step"], record["settings"]["learning_rate"]) == ("finished", 7, 3e-3)
    queue.htctune("submit c --no-check")
    assert "start_over" not in sent(queue, "c")[1]


def test_an_own_scripts_flags_are_recalled_one_by_one(queue):
    queue.htctune(f"submit b {SEND} script=examples/without_trainer.py --rate 1 --tags x 'y z' --start_over")
    queue.remove("b")
    queue.htctune("submit b --no-check --rate=2")
    macros, _ = sent(queue, "b")
    assert macros["script"].endswith("/without_trainer.py") and macros["args"] == "'--tags' 'x' 'y z' '--rate=2'"


def test_a_study_means_the_model_that_it_has_chosen_on_todays_data(queue):
    queue.htctune(f"sweep s.yaml {SEND}")
    assert "has not chosen a model yet" in queue.htctune(f"predict s corpus.csv {SEND}", code=2)
    queue.run_study("s")
    last_week = [path.name for path in queue.home.glob("results/s-*")]
    with (queue.home / "data/mine.csv").open("a") as file:
        file.write("One more row.,queue\n")
    queue.htctune(f"sweep s.yaml {SEND}")
    queue.run_study("s")
    chosen = queue.htctune("status s").partition("It chose ")[2].partition(",")[0]
    assert chosen not in last_week and chosen.rpartition("-")[0] in last_week

    queue.htctune(f"predict s corpus.csv run=all {SEND}")
    assert sent(queue, "all-1of1")[1]["model_name_or_path"] == f"results/{chosen}/model"
    queue.htctune("submit s --no-check --test_file data/sample.csv")
    assert "test_accuracy" in queue.start(chosen).record["metrics"]
    assert f"results/{chosen}-step-4/model" in queue.htctune("export s --no-check")
    assert "would discard" in queue.htctune("submit s --start_over", code=2)


def test_a_study_does_not_choose_between_runs_on_different_data(queue):
    data = queue.home / "data/mine.csv"
    before = data.read_text()
    for late_rows, message in [(1, "has changed between"), (2, "has changed since the study began")]:
        queue.htctune(f"sweep s.yaml {SEND}")
        queue.step("s finish")
        *first, last = queue.runs
        for run in first:
            queue.start(run)
        data.write_text(before + "One more row.,queue\n" * late_rows)
        queue.start(last)
        if late_rows == 1:  # so that only the runs' own records can tell
            data.write_text(before)
        assert f"data/mine.csv {message}" in queue.step("s finish 0").output
    data.write_text(before)
    queue.htctune(f"sweep s.yaml {SEND}")
    queue.run_study("s")
    runs = json.loads((queue.home / "results/studies/s/study.json").read_text())["values"]
    assert len({read_record(queue.home / "results" / run)["identity"]["train data"] for run in runs}) == 1
    assert "It chose" in queue.htctune("status s")


def test_an_own_scripts_sweep_makes_new_runs_for_changed_data(queue):
    (queue.home / "own.yaml").write_text("data: data/mine.csv\ngrid:\n  rate: [1]\n")
    words = f"sweep own.yaml {SEND} script=examples/without_trainer.py"
    queue.htctune(words), queue.htctune(words)
    (first,) = queue.runs
    (queue.home / "data/mine.csv").write_text("other")
    queue.htctune(words)
    assert len(queue.runs) == 2 and queue.runs[1].startswith(f"{first}-")


def test_two_predictions_at_once_give_each_row_once(queue):
    write_csv(queue.home / "corpus.csv", rows := [{"id": f"{n:05}", "text": "The job waits."} for n in range(4000)])
    for process in [queue.begin(f"predict topics corpus.csv --jobs 4 run=all {SEND}") for _ in range(2)]:
        process.wait()
    assert len(queue.drain()) == 4 and "all is whole" in queue.htctune("status")
    assert [row["id"] for row in predictions(queue.home / "results/all")] == [row["id"] for row in rows]


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ("", "input: was content"),
        ("--max_length 4", "max_length: was"),
        ("--keep_columns id,text", "keep_columns: was"),
    ],
)
@pytest.mark.parametrize("is_on_staging", [False, True])
def test_the_shares_of_an_earlier_prediction_by_that_name_are_refused(queue, change, difference, is_on_staging):
    words = f"predict topics corpus.csv --jobs 2 run=month {SEND} staging={queue.root}/staging"
    queue.htctune(words), queue.drain()
    for folder in queue.home.glob("results/month*" if is_on_staging else "results/month"):
        shutil.rmtree(folder)
    if not change:
        write_csv(queue.home / "corpus.csv", [row | {"id": f"9{row['id'][1:]}"} for row in corpus(24)])
    assert difference in queue.htctune(f"{words} {change}", code=2)
    assert not queue.runs and "whole" not in queue.htctune("status", code=None)


def test_a_predictions_name_serves_every_command(queue):
    queue.htctune(f"predict topics corpus.csv --jobs 2 run=all {SEND} memory=3GB")
    queue.start("all-1of2"), queue.start("all-2of2", At(BATCH, 1, signal.SIGKILL)), queue.remove("all-2of2")
    assert "htctune submit all" in queue.htctune("status all")
    queue.htctune("submit all --no-check")
    assert json.loads((queue.home / "queue/all-2of2").read_text())["memory"] == "3GB"
    queue.drain()
    assert "all is whole" in queue.htctune("status all") and queue.htctune("logs all").count("Finished.") == 2
    whole = predictions(queue.home / "results/all")
    assert queue.htctune("clean all").count("freed: its predictions are home") == 3
    assert "has no model" in queue.htctune("export all", code=2)

    for name in ("all/predictions/part-0002.csv", "all-2of2/predictions/part-0001.csv"):
        (queue.home / "results" / name).write_text("corrected")
    assert "part-0002.csv is changed" in queue.htctune("status all")
    queue.htctune("submit all --no-check")
    assert [process.code for process in queue.drain()] == [0] and "all is whole" in queue.htctune("submit all")
    assert predictions(queue.home / "results/all") == whole
    assert [path.read_text() for path in queue.home.glob("results/.replaced/**/*.csv")] == ["corrected"] * 2


def test_a_pack_behind_a_url_is_checked_too(kit, tmp_path):
    shutil.copy(kit / "data/sample.csv", kit / "mine.csv")
    flags = ["--model_name_or_path", "data/model", "--train_file", "mine.csv"]
    htctune(kit, "pack", *flags, "--to", tmp_path)
    words = ["check", *flags, "pool=local", "image=run.sh", f"inputs=osdf:///lab/{next(tmp_path.glob('*.tar')).name}"]
    htctune(kit, *words)
    with (kit / "mine.csv").open("a") as file:
        file.write("One more row.,queue\n")
    assert "The train data has changed since osdf:" in htctune(kit, *words, code=2)
    shutil.rmtree(kit / ".packs")
    assert "Cannot tell whether osdf:" in htctune(kit, *words, code=2)


@pytest.mark.parametrize("fault", [FULL, signal.SIGINT])
def test_a_command_that_is_cut_off_says_so_once_and_the_same_command_completes_the_work(queue, fault):
    queue.htctune(f"submit a {SEND} {TINY} --pause_at_step 2"), queue.drain()
    for words, where, result in [
        (f"pack {TINY}", "htctune.cli.pack:write_archive", "htctune-pack-*"),
        (f"submit b {SEND} {TINY}", "pathlib:Path.write_bytes", "queue/b"),
        (
            f"predict topics corpus.csv --jobs 2 run=all {SEND}",
            "htctune.cli.spread.of_a_model:write_records",
            "queue/all-*",
        ),
        (
            "export a --no-check",
            "htctune.cli.runs.checkpoint_export:write_archive",
            "results/a-step-2/checkpoint-2.tar",
        ),
        ("init kit", "shutil:copyfile", "kit/train.sub"),
    ]:
        output = queue.htctune(words, At(where, 1, fault), code=2 if fault is FULL else 130)
        assert output.count("Error: Cannot write" if fault is FULL else "Interrupted.") == 1
        assert not [*queue.home.glob(result), *queue.home.rglob(".draft*")]
        queue.htctune(words)
        assert list(queue.home.glob(result))


def test_an_upgrade_on_a_full_disk_leaves_no_stump_and_an_edited_new_file_is_kept(queue):
    kit = queue.home / "kit"
    queue.htctune("init kit")
    written = json.loads((kit / ".kit.json").read_text())
    (kit / ".kit.json").write_text(json.dumps(written | {"train.py": "of an earlier release"}))
    (kit / "run.sh").unlink()
    (kit / "train.py").write_text("mine"), (kit / "train.py.new").write_text("half merged")
    hook = "import errno, shutil\ndef half(_, to):\n to.write_text('half'); raise OSError(errno.ENOSPC, 'No space')\n"
    assert "Make room" in htctune(KIT, "init", kit, "--upgrade", before=f"{hook}shutil.copyfile = half", code=2)
    assert not (kit / "run.sh").exists() and "has moved to" in queue.htctune("init kit --upgrade")
    assert (kit / "run.sh").read_text() == (KIT / "run.sh").read_text()
    assert [path.read_text() for path in kit.glob("results/.replaced/*/*")] == ["half merged"]


@pytest.mark.parametrize(("file", "name"), [("étude", "etude"), ("_old", "old"), ("café", "caf-"), ("実験", "sweep-")])
def test_any_file_names_a_sweep(file, name):
    assert name_of(Path(f"{file}.yaml")).startswith(name)
