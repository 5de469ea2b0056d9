"""What a script writes comes back, and what a user has made or edited stays."""

import shutil
import signal

import pytest

from htctune.cli.runs import stop
from htctune.cli.runs.views import view_of
from htctune.storage.delivered import is_intact
from htctune.storage.store import Store
from tests.cli.test_command import htctune
from tests.harness import KIT, STEP, At, Job, read_record
from tests.lives import AccessPoint, start_in_slot
from tests.predict.rows import corpus, near_copy, write_csv

# The pattern of Hugging Face's run_glue.py, with the three lines.
GLUE = """
import csv, os
from transformers import AutoModelForSequenceClassification, AutoTokenizer, HfArgumentParser, Trainer
from transformers import TrainingArguments, set_seed
import htctune

def main():
    job = htctune.start()
    (args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("data/model")
    model = AutoModelForSequenceClassification.from_pretrained("data/model", num_labels=2)
    texts = [row["text"] for row in csv.DictReader(open("data/sample.csv"))]
    rows = [dict(tokenizer(text), label=len(text) % 2) for text in texts]
    trainer = Trainer(model, args, train_dataset=rows, processing_class=tokenizer)
    # callbacks
    if args.do_train:
        result = job.train(trainer)
        trainer.save_model()
        trainer.save_metrics("train", result.metrics)
        trainer.save_state()
    if args.do_predict:
        guesses = trainer.predict(rows).predictions
        with open(os.path.join(args.output_dir, "predict_results_None.txt"), "w") as file:
            file.writelines(f"{index}\\t{scores}\\n" for index, scores in enumerate(guesses.tolist()))
    # more

main()
"""
PREDICTIONS = "predict_results_None.txt"


def in_a_slot(kit, script, flags, *hooks):
    (kit / "script.py").write_text(script)
    slot = kit.parent / f"slot{len(list(kit.parent.glob('slot*')))}"
    options = {"flags": flags, "script": kit / "script.py"}
    return start_in_slot(slot, kit, kit.parent / "spool", "run", "job", ["data"], hooks, **options)


def names_in(folder):
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return {name for name in names if not name.startswith((".", "logs/", "model/", "checkpoint-"))}


@pytest.mark.parametrize("output_dir", ["out", "./results", "."])
def test_the_files_of_output_dir_come_back_without_a_second_model(kit, output_dir):
    flags = f"--do_train --do_predict --max_steps 6 --output_dir {output_dir}"
    assert in_a_slot(kit, GLUE, flags, At(STEP, 2)).code == 143
    process = in_a_slot(kit, GLUE, flags)
    assert process.code == 0 and "stay in the slot" not in process.output, process.output
    expected = {PREDICTIONS, "train_results.json", "all_results.json", "trainer_state.json"}
    assert names_in(kit / "results/run") == {*expected, "run.json", "metrics.jsonl"}


def test_another_model_comes_whole_a_name_of_the_kits_is_not_taken_and_the_rest_is_named(kit):
    more = """
    model.classifier.bias.data += 1
    model.save_pretrained("out/model")
    open("out/run.json", "w").write("mine")
    open("plot.png", "w").write("forgotten")
    globals()["left_open"] = open("out/open.txt", "w")
    left_open.write("still in the buffer")
"""
    process = in_a_slot(kit, GLUE.replace("    # more\n", more), "--do_train --max_steps 2 --output_dir out")
    results = kit / "results/run"
    assert "1 new file(s) stay in the slot, and go with it: plot.png." in process.output
    assert {"output/model/config.json", "output/model/model.safetensors"} <= names_in(results)
    assert (results / "output/run.json").read_text() == "mine" and read_record(results)["state"] == "finished"
    assert (results / "open.txt").read_text() == "still in the buffer"


def test_a_script_that_never_trains_gets_its_files_back_also_when_it_crashes(kit):
    script = GLUE.replace("    # more\n", "    open('plot.png', 'w').write('x')\n    1 / 0\n")
    assert in_a_slot(kit, script, "--do_predict --output_dir out").code == 1
    assert names_in(kit / "results/run") == {PREDICTIONS, "plot.png"}


def test_a_scripts_file_is_replaced_only_while_it_is_unchanged(kit):
    script = GLUE.replace("    # more\n", "    open('out/pid.txt', 'w').write(str(os.getpid()))\n")
    for _ in range(2):
        in_a_slot(kit, script, "--do_predict --output_dir out")
    assert not list(kit.glob("results/.replaced/*"))
    (kit / "results/run" / PREDICTIONS).write_text("corrected")
    assert "has moved to results/.replaced/run-" in in_a_slot(kit, script, "--do_predict --output_dir out").output
    assert [path.read_text() for path in kit.glob("results/.replaced/*/*")] == ["corrected"]


def test_run_glues_predictions_come_back_from_the_pool_through_an_eviction(desk, tmp_path):
    waits = """
    import time, transformers
    class Wait(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            while state.global_step == 3 and not job.resume_from and not job.stop_signal:
                time.sleep(0.05)
    trainer.add_callback(Wait())
"""
    flags = "--do_train --do_predict --output_dir out --max_steps 6 --logging_steps 1"
    desk.results("glue").mkdir(parents=True)
    (notes := desk.results("glue") / "notes.txt").write_text("before")
    (desk.results("glue") / PREDICTIONS).write_text("by hand")
    desk.submit("glue", desk.stand_in(GLUE.replace("    # callbacks\n", waits)), f"args={flags}", "memory=1GB")
    desk.wait_until_training("glue", lines=2)
    notes.write_text("while it ran")
    desk.run("condor_vacate_job", "-constraint", 'HtctuneRun == "glue"')
    desk.wait_for("glue", "Job terminated")

    (tmp_path / "glue.py").write_text(GLUE)
    job = Job(tmp_path, flags, script=tmp_path / "glue.py")
    whole = job.finish(prepare=lambda folder: shutil.copytree(desk.folder / "data", folder / "data"))
    assert (desk.results("glue") / PREDICTIONS).read_text() == (whole.results / PREDICTIONS).read_text()
    assert [start["reason"] for start in read_record(desk.results("glue"))["starts"]] == ["evicted", "finished"]
    assert len(list(desk.results("glue").rglob("*.safetensors"))) == 1 and notes.read_text() == "while it ran"
    assert [path.read_text() for path in desk.folder.glob("results/.replaced/*/*")] == ["by hand"]
    assert "stay in the slot" not in desk.log("glue", "out")
    again = desk.htctune("submit", "glue", "--dry-run", "--no-check")
    assert "'--output_dir' 'out'" in again and "request_memory = 1GB" in again and "script.py" in again


def test_a_second_start_keeps_the_users_files_and_card_and_sets_edits_aside(tmp_path, classify):
    job = Job(tmp_path, classify, staging=False)
    results = job.finish().results
    own = ["model/model.onnx", "model/README.md", "prepared-for-paper.csv", "prepared-paper.tar", "checkpoint-1.tar"]
    for name in own:
        (results / name).write_text("mine")
    job.finish(f"--test_file {KIT}/data/sample.csv")
    assert not list(results.parent.glob(".replaced/*"))

    config = (results / "model/config.json").read_text()
    for name in ("model/config.json", "test_predictions.csv"):
        (results / name).write_text("edited")
    assert "freed: its model" not in htctune(results.parents[1], "clean")
    (tmp_path / "test.csv").write_text("text,label\nThe job waits.,queue\n")
    job.finish(f"--test_file {tmp_path}/test.csv")
    aside = {path.name: path.read_text() for path in results.parent.glob(".replaced/**/*.*") if path.is_file()}
    assert aside == {"config.json": "edited", "test_predictions.csv": "edited"}
    assert "freed: its model is home" in htctune(results.parents[1], "clean")
    assert (results / "model/config.json").read_text() == config
    assert [(results / name).read_text() for name in own] == ["mine"] * len(own)


def test_corrected_predictions_are_set_aside(tmp_path, unbroken):
    flags = f"--model_name_or_path {unbroken.results}/model --input_file {write_csv(tmp_path / 'a.csv', corpus(9))}"
    job = Job(tmp_path, flags, staging=False, script=KIT / "predict.py")
    first = (part := job.finish().results / "predictions/part-0001.csv").read_text()
    part.write_text("corrected")
    assert "part-0001.csv is not as htctune wrote it" in job.finish().output and part.read_text() == first
    assert [path.read_text() for path in tmp_path.glob("sandbox/results/.replaced/*/predictions/*")] == ["corrected"]


@pytest.mark.parametrize("staging", ["", "staging"])
def test_a_job_that_ends_while_it_is_being_stopped_has_finished_only_with_its_model(
    tmp_path, classify, unbroken, monkeypatch, staging
):
    point = AccessPoint(tmp_path)
    monkeypatch.chdir(point.home)
    point.submit(classify, staging)
    point.home, home = point.spool.with_name("held"), point.home  # a held job's files go to the spool, whatever its end
    assert point.start(At("htctune.job.outputs.model_card:fill_in", 1)).code == 0
    assert view_of("run", None, None).state == ("undelivered" if staging else "unknown")
    stop._bring_home(point.home, "run")
    assert view_of("run", None, None).state == "finished"
    weights = home / "results/run/model/model.safetensors"
    assert weights.read_bytes() == (unbroken.results / "model/model.safetensors").read_bytes()
    weights.unlink()
    assert "model.safetensors is not there" in htctune(home, "status")


def test_stop_during_the_export_brings_the_model_home_from_the_real_spool(desk):
    waits = """
    import time
    from htctune.api import training
    def export_model(*arguments, usual=training.export_model):
        (job.results / "metrics.jsonl").write_text("exporting\\n" * 99)
        while not job.stop_signal:
            time.sleep(0.05)
        usual(*arguments)
    training.export_model = export_model
"""
    desk.before_training(waits)
    desk.submit("late", "args=--model_name_or_path data/model --max_steps 2")
    desk.wait_until_training("late", lines=99)
    assert "late has finished" in desk.htctune("stop", "late")
    assert is_intact(Store(desk.results("late")).read_record(), desk.results("late"))


def test_a_signal_during_the_bootstrap_saves_the_answers_at_once(job, tmp_path):
    flags = f"--test_file {near_copy(KIT / 'data/sample.csv', tmp_path)} --validation_share 0"
    resample = "htctune.tasks.metrics.classes:OneLabel.weighted"
    hooks = [At(resample, 8), At(resample, 10, signal.SIGKILL)]
    assert "Saved the predictions to 120 rows" in job.start(flags, *hooks).wait(143).output
    assert "Resuming from row 120 of 120" in job.finish(flags).output
