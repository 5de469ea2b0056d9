"""Whole studies, under the real DAGMan of a real pool."""

import csv
import re

import yaml

from tests.cli.test_command import MAIN, on_pool
from tests.harness import Job, outcome, read_record, wait_until
from tests.pool import Desk
from tests.predict.rows import near_copy, predictions

# It needs no torch, so its jobs take a moment. While data/hold is there, --x 3 waits to be stopped.
OWN_SCRIPT = """
import argparse, pathlib, sys, time
import htctune

job = htctune.start()
parser = argparse.ArgumentParser()
parser.add_argument("--x", type=int)
parser.add_argument("--seed", type=int)
parser.add_argument("--note")
flags = parser.parse_args()
job.begin(vars(flags))
while flags.x == 3 and pathlib.Path("data/hold").exists():
    job.end_step(lambda folder: (folder / "state").touch())
    (job.results / "metrics.jsonl").write_text("working\\n")
    time.sleep(0.1)
job.finish(metrics={"eval_gain": 12 / flags.x * (flags.x - 1) + flags.seed})
"""
SAMPLE, HELD = "data/sample.csv", "data/near-sample.csv"
ODD = "a 'b' \"c\", $(Cluster) #d"


def command(desk, *words, **options):
    return desk.run(desk.pool.python, "-c", MAIN, *words, **options)


def runs_by(desk, value_of):
    return {value_of(read_record(path.parent)): path.parent.name for path in desk.folder.glob("results/*/run.json")}


def wait_for_stage(desk, study, words):
    log = desk.folder / f"results/studies/{study}/log.txt"
    wait_until(lambda: log.exists() and re.search(f"{words}|study has stopped", log.read_text()), pause=0.2)
    assert "study has stopped" not in log.read_text(), log.read_text()


def test_a_study_runs_to_its_report_through_a_divergence_an_eviction_and_a_removal(desk, bert, tmp_path):
    held = near_copy(desk.folder / SAMPLE, desk.folder / "data")
    shared = {"model_name_or_path": "data/model", "max_steps": 240, "train_file": SAMPLE, "validation_file": HELD}
    grid = {"learning_rate": ["1e-7", "3e-3", "1e30"]}
    study = shared | {"grid": grid, "halving": 3, "minimize": "loss", "test_file": HELD, "predict": "corpus.csv"}
    (desk.folder / "lr.yaml").write_text(yaml.safe_dump(study))
    (desk.folder / "corpus.csv").write_text("id,text\n1,My job is held.\n2,\n")
    desk.linger(from_step=80)
    sweep = ["sweep", "lr.yaml", "gpus=0"]
    submitted = on_pool(desk, *sweep)
    assert "6 jobs, and about 400 steps, or 56% of the full grid's" in submitted
    assert "in the queue already" in on_pool(desk, *sweep, code=2)
    (desk.folder / "train.py").rename(desk.folder / "edited.py")

    wait_for_stage(desk, "lr", "The full training begins")
    slow, best, diverged = (
        runs_by(desk, lambda r: r["settings"]["learning_rate"])[rate] for rate in (1e-7, 3e-3, 1e30)
    )
    desk.wait_for(best, "Job executing", 2)
    desk.run("condor_rm", re.search(r"as job (\d+)", submitted)[1])
    desk.wait_for(best, "Job was aborted")
    assert "The study lr was stopped or removed at the full training" in command(desk, "status", "--watch")
    (desk.folder / "edited.py").rename(desk.folder / "train.py")
    on_pool(desk, *sweep, "--no-check")
    desk.wait_for(best, "Job executing", 3)
    desk.wait_until_training(best, lines=22)
    desk.run("condor_vacate_job", "-constraint", f'HtctuneRun == "{best}"')
    status = command(desk, "status", "--watch")

    assert f"{diverged} failed. The loss or the weights are no longer finite" in status
    assert f"It chose {best}" in status and "Submit it" not in status
    assert [desk.log(run).count("Job submitted") for run in (slow, diverged)] == [1, 1]
    starts = read_record(desk.results(best))["starts"]
    assert [start["reason"] for start in starts] == ["paused", "evicted", "finished"]
    assert [start["from_step"] for start in starts] == [0, 80, starts[1]["to_step"]]
    flags = f"--model_name_or_path {bert} --max_steps 240 --learning_rate 3e-3 --train_file data/sample.csv"
    flags += f" --validation_file {held}"
    assert outcome(desk.results(best)) == Job(tmp_path, flags).finish().outcome
    labelled = desk.folder / re.search(r"Labelled corpus: (\S+)", status)[1]
    assert [bool(row["prediction"]) for row in predictions(labelled.parent)] == [True, False]

    with (desk.folder / "results/studies/lr/table.csv").open() as file:
        rows = [(row["run"], row["outcome"], bool(row["test_accuracy"])) for row in csv.DictReader(file)]
    assert rows[:3] == [(best, "chosen", True), (slow, "stopped at rung 1", False), (diverged, "failed", False)]
    assert rows[3:] == [("TF-IDF baseline", "", True)]
    assert f"Rung 1: {slow}: stopped at rung 1" in command(desk, "logs", "lr")

    command(desk, "clean")
    assert list(desk.results(slow).glob("checkpoint-*")) and not list(desk.results(best).glob("checkpoint-*"))
    command(desk, "clean", "lr")
    assert not list(desk.folder.glob("results/*/checkpoint-*"))
    assert "The study lr has finished" in on_pool(desk, *sweep)


def test_an_own_scripts_study_survives_a_stop_a_hold_and_a_restart_of_the_access_point(desk):
    (desk.folder / "mine.py").write_text(OWN_SCRIPT)
    (desk.folder / "data/hold").touch()
    (desk.folder / "x.yaml").write_text(yaml.safe_dump({"grid": {"x": [0, 2, 3]}, "seeds": 1, "maximize": "gain"}))
    sweep = ["sweep", "x.yaml", "script=mine.py", "gpus=0", "memory=100MB", "--no-check", "--note", ODD]
    waits = re.search(r"^(x-\S+) .* --x 3 ", on_pool(desk, *sweep, "--dry-run"), re.MULTILINE)[1]
    on_pool(desk, *sweep)
    desk.wait_until_training(waits)
    # Ctrl-C, once the study's two DAGMans are held
    cut_off = "from htctune.cli.runs import stop\ndef press(_): raise KeyboardInterrupt\nstop._stop_together = press\n"
    assert "Interrupted." in desk.run(desk.pool.python, "-c", cut_off + MAIN, "stop", "x", code=130)
    wait_until(lambda: "was cut off.\nFix: htctune stop x" in command(desk, "status", "x"), pause=1)
    assert "x has stopped" in command(desk, "stop", "x") and not desk.run("condor_q", "-af", "ClusterId").strip()
    saved = read_record(desk.results(waits))["checkpoint_step"]

    on_pool(desk, *sweep)
    wait_until(lambda: desk.log(waits).count("Job executing") == 2, pause=0.1)
    desk.run("condor_hold", "-constraint", f'HtctuneRun == "{waits}"')
    (desk.folder / "data/hold").unlink()
    wait_until(lambda: f"{waits} is held" in command(desk, "status", "x"), pause=1)
    assert "The study waits for it" in command(desk, "status", "--watch")
    desk.run("condor_restart", "-schedd", "-fast")
    recovered = desk.folder / "results/studies/x/dag-2/finish.dag.dagman.out"
    wait_until(lambda: "RECOVERY" in recovered.read_text(), pause=0.5)
    desk.run("condor_release", "-all")

    log = command(desk, "logs", "x", "-f")
    assert "with eval_gain 50.0000" in log and "ZeroDivisionError" in log
    record = read_record(desk.results(waits))
    assert 0 < saved == record["starts"][1]["from_step"] and record["identity"]["note"] == ODD
    assert re.search(rf"{waits}: x 3 \(chosen\) +50", command(desk, "report", "x"))


def test_an_own_scripts_plain_grid_is_one_cluster_with_a_row_for_each_setting(desk):
    (desk.folder / "mine.py").write_text(OWN_SCRIPT)
    (desk.folder / "x.yaml").write_text(yaml.safe_dump({"grid": {"x": [2, 4]}, "seeds": 2, "note": ODD}))
    assert "as cluster" in on_pool(desk, "sweep", "x.yaml", "script=mine.py", "gpus=0", "memory=100MB", "--no-check")
    command(desk, "status", "--watch")
    assert runs_by(desk, lambda record: tuple(record["identity"].values())).keys() == {
        (x, seed, ODD) for x in (2, 4) for seed in (42, 43)
    }
    table = command(desk, "report", "--format", "markdown", "--sort", "gain")
    assert re.findall(r"\| x (\d) \| (\S+) \(SD 0.707\) \|", table) == [("4", "51.500"), ("2", "48.500")]
    assert command(desk, "logs", "x").count("with checkpoints in") == 4


def test_a_studys_folder_repeats_it_after_a_clean_and_later_edits(desk):
    near_copy(desk.folder / SAMPLE, desk.folder / "data")
    (desk.folder / "recipes/mine.yaml").write_text(f"model_name_or_path: data/model\ntrain_file: {SAMPLE}\n")
    (desk.folder / "one.yaml").write_text(f"config: recipes/mine.yaml\nseeds: 1\ntest_file: {HELD}\n")
    on_pool(desk, "sweep", "one.yaml", "gpus=0", "--no-check", "--max_steps", "3")
    assert "results/studies/one/replicate.sh" in command(desk, "status", "--watch")
    command(desk, "clean")
    desk.run("rm", "-r", "train.py", "recipes", "one.yaml")
    kept, again = desk.folder / "results/studies/one", desk.folder / "again"
    assert "Training was set to 3 steps" in (kept / "methods.txt").read_text()
    assert "torch " in (versions := (kept / "versions.txt").read_text()) and "another copy" not in versions

    content = (desk.folder / HELD).read_bytes()
    (desk.folder / HELD).write_bytes(content + b"More.,queue\n")
    assert "not as the study had it" in desk.run("sh", kept / "replicate.sh", again, code=2) and not again.exists()
    (desk.folder / HELD).write_bytes(content)
    desk.run("sh", kept / "replicate.sh", again, "--no-check")
    command(Desk(desk.pool, again), "status", "--watch")
    ((first,), (second,)) = (folder.glob("results/*/model") for folder in (desk.folder, again))
    assert outcome(first.parent) == outcome(second.parent)
    table = (again / "results/studies/again/table.md").read_text()
    assert table.replace("| again-", "| one-") == (kept / "table.md").read_text()
