"""The commands of each day: logs, stop, export, clean, status and upgrading, on a real pool where they need one."""

import json
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from htctune.cli import kit
from htctune.version import VERSION
from tests.cli.test_command import MAIN, htctune, on_pool
from tests.harness import KIT, STEP, At, Job, outcome, read_record, wait_until
from tests.released.make import ARCHIVE
from tests.resume.test_resume import snapshot

FLAGS = "--model_name_or_path data/model --learning_rate 0.01"
LONG = f"{FLAGS} --num_train_epochs 60"


def command(desk, *words, code=0):
    return desk.run(desk.pool.python, "-c", MAIN, *words, code=code)


def predict(model):
    script = f"import transformers; print(transformers.pipeline('text-classification', '{model}')('The disk is full.'))"
    return subprocess.check_output([sys.executable, "-c", script], text=True)


def at_home(kit, run, flags=FLAGS):
    """A run in the kit's own folder."""
    if not (link := kit.parent / "sandbox").exists():
        link.symlink_to(kit)
    job = Job(kit.parent, flags, staging=False, run=run)
    job.starts = iter(f"-{run}-{number}" for number in range(99))
    return job


def slow_down(desk):
    """Until the file that this returns is deleted, train.py takes a tenth of a second more for each step."""
    (brake := desk.folder / "brake").touch()
    pause = f"lambda *_, **__: __import__('time').sleep(0.1 * __import__('os').path.exists('{brake}'))"
    callback = f"type('Brake', (__import__('transformers').TrainerCallback,), {{'on_step_end': {pause}}})()"
    script = desk.folder / "train.py"
    assert "task=task," in script.read_text()
    script.write_text(script.read_text().replace("task=task,", f"task=task, callbacks=[{callback}],"))
    return brake


# On the pool


def test_a_merged_model_replaces_its_adapter_and_both_logs_stay(desk, decoder):
    shutil.copytree(decoder, desk.folder / "data/decoder")
    flags = "args=--task causal --lora_rank 2 --model_name_or_path data/decoder --max_steps 3"
    model = desk.results("chat") / "model"
    desk.submit("chat", flags)
    desk.wait_for("chat", "Job terminated.")
    adapter = (model / "adapter_model.safetensors").read_bytes()
    desk.submit("chat", f"{flags} --merge_lora")
    desk.wait_for("chat", "Job terminated.", 2)
    assert (model / "model.safetensors").exists() and not list(model.glob("adapter_*"))
    assert (model / "adapter/adapter_model.safetensors").read_bytes() == adapter
    log = command(desk, "logs", "chat")
    assert log.count("Starting from step 0") == 1 and log.count("Finished at step 3") == 2
    assert len(read_record(desk.results("chat"))["starts"]) == 1

    merged = snapshot(model)
    desk.submit("chat", flags)  # whose adapter would land beside the merged weights
    desk.wait_for("chat", "Job was held")
    assert "a model of another form" in command(desk, "logs", "chat") and snapshot(model) == merged


def test_a_finished_run_is_safe_after_clean_until_it_is_started_over(desk):
    staging, model = desk.pool.staging, desk.results("kept") / "model"
    desk.submit("kept", f"args={FLAGS}", f"staging={staging}")
    desk.wait_for("kept", "Job terminated.")
    before = snapshot(model)
    assert "freed: its model is home" in command(desk, "clean") and not (staging / "results/kept").exists()
    assert "0.0 MB was freed" in command(desk, "clean")
    assert "seed: was the default" in on_pool(desk, "submit", "kept", *FLAGS.split(), "--seed", "1", code=2)

    desk.submit("kept", f"args={FLAGS} --seed 1", f"staging={staging}")
    desk.wait_for("kept", "Job was held")
    assert "seed: was the default, is now 1" in command(desk, "status") and snapshot(model) == before
    assert "has finished" in command(desk, "stop", "kept")

    (desk.folder / "data/again.yaml").write_text("seed: 1\nstart_over: true\n")
    desk.submit("kept", f"args={FLAGS} --config data/again.yaml", f"staging={staging}")
    desk.wait_for("kept", "Job terminated.", 2)
    (aside,) = desk.folder.glob("results/.replaced/kept-*/model/model.safetensors")
    assert aside.read_bytes() == before[model / aside.name] != (model / aside.name).read_bytes()


def test_data_that_is_replaced_while_a_job_is_held_is_the_data_trained_on(desk):
    script = "import htctune.job.checkpoints.data_cache; htctune.job.checkpoints.data_cache.WORTH_KEEPING_SECONDS = 0\n"
    script += (KIT / "train.py").read_text().replace("    args = ", "    assert len(data.train) < 99\n    args = ")
    (desk.folder / "train.py").write_text(script)
    job = desk.submit("fresh", f"args={FLAGS}")
    desk.wait_for("fresh", "Job was held")
    assert list(desk.results("fresh").glob("prepared-*"))
    rows = (KIT / "data/sample.csv").read_text().splitlines(True)
    (desk.folder / "data/sample.csv").write_text("".join(rows[:61]))
    desk.run("condor_release", job)
    wait_until(lambda: "Job terminated." in desk.log("fresh"), pause=0.1)
    assert read_record(desk.results("fresh"))["data"]["train"]["rows"] == 60
    assert command(desk, "logs", "fresh").count("Train data: 120 rows") == 2  # HTCondor keeps only the last start's


def test_a_run_is_stopped_moved_exported_and_followed_to_its_end(desk, bert, tmp_path):
    staging = f"staging={desk.pool.staging}"
    steps, brake = [], slow_down(desk)
    for store in ("staging=", staging):
        on_pool(desk, "submit", "moved", "--no-check", store, *LONG.split())
        desk.wait_until_training("moved", lines=steps[-1] // 4 + 3 if steps else 1)
        assert "Step " in command(desk, "logs", "moved") and "kept: a job may need" in command(desk, "clean")
        steps.append(int(command(desk, "stop", "moved").partition("stopped at step ")[2].partition(".")[0]))
        assert not desk.run("condor_q", "-af", "ClusterId").strip()
    assert "htctune export moved" in (status := command(desk, "status")) and "stopped" in status.split()

    on_pool(desk, "export", "moved")
    desk.wait_for(f"moved-step-{steps[1]}", "Job terminated.")
    assert "'score': " in predict(desk.results(f"moved-step-{steps[1]}") / "model")

    brake.unlink()
    desk.submit("moved", f"args={LONG}")  # back to the spool, and by plain condor_submit
    with ThreadPoolExecutor(1) as thread:
        following = thread.submit(command, desk, "logs", "moved", "-f")
        desk.wait_for("moved", "Job terminated.")
    lines = following.result().splitlines()
    assert [start["from_step"] for start in read_record(desk.results("moved"))["starts"]] == [0, *steps]
    assert [line.split()[2] for line in lines if ": loss " in line] == [f"{step}/420" for step in range(10, 421, 10)]
    assert any("Finished at step 420" in line for line in lines) and "validation_predictions.csv" in lines[-1]
    assert outcome(desk.results("moved")) == Job(tmp_path, LONG.replace("data/model", str(bert))).finish().outcome
    assert "no queued job runs this code" in command(desk, "clean") and not list(desk.folder.glob(".frozen/*"))


def test_stop_reaches_both_jobs_of_a_run_that_was_submitted_twice(desk):
    for _ in range(2):
        desk.submit("twice", "memory=9000GB")
    assert "has stopped" in command(desk, "stop", "twice") and not desk.run("condor_q", "-af", "ClusterId").strip()


def test_logs_follows_a_running_job_before_any_file_comes_home(desk):
    (desk.folder / "slow.py").write_text("import time\nprint('first \\x1b[31m', flush=True)\ntime.sleep(200)")
    job = desk.submit("slow", "script=slow.py")
    words = [KIT / "scripts/pool.sh", "run", desk.pool.folder, desk.pool.python, "-c", MAIN, "logs", "slow", "-f"]
    with subprocess.Popen(words, cwd=desk.folder, stdout=subprocess.PIPE, text=True) as following:
        assert following.stdout.readline() == "first \\x1b[31m\n"
        desk.run("condor_rm", job)
        assert following.stdout.read() == ""


def test_the_log_of_a_killed_start_is_in_its_checkpoint(desk):
    brake = slow_down(desk)
    job = desk.submit("killed", f"args={LONG} --save_steps 50", f"staging={desk.pool.staging}")
    wait_until(lambda: list(desk.pool.staging.glob("results/killed/checkpoint-*")))
    desk.run("condor_vacate_job", "-fast", job)
    desk.wait_for("killed", "Job was evicted")
    brake.unlink()
    desk.wait_for("killed", "Job terminated.")
    log = command(desk, "logs", "killed")
    assert "Starting from step 0" not in desk.log("killed", "out")
    assert log.index("Starting from step 0") < log.index("Step 40/") < log.index("Resuming from step")


# Without one


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["image=a.sif", "secrets=true"], "Remove the registry token"),
        (["image=a.sif", "pool=CHTC"], "pool= must be chtc"),
        ([], "There is no image yet"),
        (["python=python3"], "python= does not work"),
        (["image=a.sif", "model_to=/staging"], "must be the URL of a folder"),
    ],
)
def test_the_command_gives_train_subs_reason(kit, words, reason):
    (kit / ".env").write_text("CR_PAT=hunter2\n")
    assert reason in htctune(kit, "submit", "--dry-run", "--no-check", *words, code=2)


def test_a_bad_record_costs_one_line(kit):
    at_home(kit, "good").finish()
    record = read_record(kit / "results/good")
    spoilt = {"newer": record | {"format": 99}, "typed": record | {"step": "many"}, "list": []}
    for name, content in spoilt.items():
        (kit / "results" / name).mkdir()
        (kit / "results" / name / "run.json").write_text(json.dumps(content))
    with (kit / "results/good/metrics.jsonl").open("a") as file:
        file.write('{"loss": 1}\n[]\n{"step": 9\n')
    at_home(kit, "dead").start("", At(STEP, 3, signal.SIGKILL)).wait(-9)

    lines = htctune(kit, "status", "--watch").splitlines()
    states = {line.split()[0]: line.split()[1] for line in lines[1:6]}
    assert states == {"dead": "killed", "good": "finished"} | dict.fromkeys(spoilt, "unreadable")
    assert f"accuracy {record['metrics']['eval_accuracy']:.3f}" in lines[2] and "GPU hours" in lines[0]
    assert [row["run"] for row in json.loads(htctune(kit, "report", "--format", "json"))] == ["good", "dead"]
    assert "freed" in htctune(kit, "clean") and (kit / "results/newer/run.json").exists()


def test_status_adds_up_gpu_hours(kit):
    record = at_home(kit, "run").evict_at(2).record
    record["starts"] = [record["starts"][0] | {"gpus": gpus, "seconds": 5400} for gpus in (1, 2)]
    (kit / "results/run/run.json").write_text(json.dumps(record))
    assert "CPU 2 4.50" in " ".join(htctune(kit, "status").split())


def test_stop_and_logs_know_a_run_outside_a_pool(kit):
    process = at_home(kit, "here").start("--max_steps 100000").wait_for("Step 10/")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(process.wait, 143)
        said = htctune(kit, "stop", "here")
    assert f"stopped at step {process.record['step']}." in said
    assert htctune(kit, "logs", "here", "-f") == process.output


def test_export_takes_the_best_or_the_latest_weights_and_leaves_the_run_alone(kit, tmp_path):
    flags = f"{FLAGS} --num_train_epochs 40 --eval_steps 4 --early_stopping_patience 3"
    whole = at_home(kit, "whole", flags).finish()
    best = whole.record["best_step"]
    at_home(kit, "run", flags).evict_at(best + 6)
    before = snapshot(kit / "results/run")
    htctune(kit, "export", "run", "--local"), htctune(kit, "export", "run", "--latest", "--local")
    of_best, of_latest = (kit / f"results/run-step-{step}" for step in (best, best + 6))
    assert outcome(of_best)[0] == whole.outcome[0]
    assert {"eval_loss", "eval_accuracy"} <= dict(
        read_record(of_best)["metrics"].items() & whole.record["metrics"].items()
    ).keys()
    assert read_record(of_latest)["metrics"] == {}  # that step was not evaluated
    subprocess.run(["tar", "-xf", kit / f"results/run/checkpoint-{best + 6}.tar", "-C", tmp_path], check=True)
    saved, exported = load_file(tmp_path / "model.safetensors"), load_file(of_latest / "model/model.safetensors")
    assert saved["classifier.weight"].equal(exported["classifier.weight"])
    assert snapshot(kit / "results/run") == before


def test_a_copy_of_a_runs_folder_does_not_follow_the_run(kit, tmp_path):
    job, staging = at_home(kit, "run"), {"STAGING_DIR": str(tmp_path / "staging")}
    job.finish(**staging)
    shutil.copytree(kit / "results/run", kit / "results/backup")
    job.start("--seed 1 --start_over", At(STEP, 3), **staging).wait(143)
    assert "backup has finished, and has no checkpoint" in htctune(kit, "export", "backup", code=2)
    assert "but without start_over" in htctune(kit, "status", "run")
    words = ["check", "run", *FLAGS.split(), "--start_over", "image=run.sh"]
    assert "start_over will discard run, which has reached step 3" in htctune(kit, *words)


def test_export_serves_a_users_own_script(kit):
    job = at_home(kit, "stripes", "")
    job.script = KIT / "examples/image_classification.py"
    job.evict_at(9)
    assert "Give its script=" in htctune(kit, "export", "stripes", code=2)
    assert "no best checkpoint" in htctune(kit, "export", "stripes", "--best", f"script={job.script}", code=2)
    htctune(kit, "export", "stripes", "script=examples/image_classification.py")
    assert (kit / "results/stripes-step-9/model/config.json").exists()


def test_clean_keeps_the_checkpoint_of_a_model_that_is_not_whole(kit):
    for name in ("whole", "cut"):
        at_home(kit, name).finish()
    at_home(kit, "unfinished").evict_at(2)
    (kit / "results/cut/model/model.safetensors").write_bytes(b"cut short")
    before = snapshot(kit / "results")
    assert "would be freed" in htctune(kit, "clean", "--dry-run") and snapshot(kit / "results") == before
    htctune(kit, "clean")
    assert before.keys() - snapshot(kit / "results").keys() == {kit / "results/whole/checkpoint-140.tar"}


def test_a_sweep_with_other_shared_settings_or_data_is_other_runs(kit):
    def names(steps, *flags):
        (kit / "s.yaml").write_text(f"model_name_or_path: data/model\nmax_steps: {steps}\ngrid:\n  seed: [1]\n")
        output = htctune(kit, "sweep", "s.yaml", "--dry-run", "--no-check", "image=a.sif", *flags)
        return [line.rpartition("/")[2].removesuffix(".yaml") for line in output.splitlines() if line.startswith("# ")]

    (first,) = names(2)
    at_home(kit, first, "--model_name_or_path data/model --max_steps 2 --seed 1").finish()
    (second,) = names(3)
    assert names(3, "--start_over") == [second]
    at_home(kit, second, "--model_name_or_path data/model --max_steps 3 --seed 1").finish()
    assert second.startswith(f"{first}-") and names(2) == names(3) == []
    with (kit / "data/sample.csv").open("a") as file:
        file.write("One more row.,queue\n")
    assert len({first, second, *names(2)}) == 3


def test_upgrade_replaces_only_what_the_user_left_alone(tmp_path):
    subprocess.run(["tar", "-xf", ARCHIVE, "-C", tmp_path, "train.sub", "train.py"], check=True)
    released = {name: kit._checksum(tmp_path / name) for name in ("train.sub", "train.py")}
    (tmp_path / kit.AS_WRITTEN).write_text(json.dumps(released))
    (tmp_path / "train.py").write_text((KIT / "train.py").read_text() + "# mine\n")
    (tmp_path / "run.sh").write_text("# mine too\n")
    output = htctune(tmp_path, "init", "--upgrade")
    assert (tmp_path / "train.sub").read_text() == (KIT / "train.sub").read_text()
    assert (tmp_path / "train.py").read_text().endswith("# mine\n") and "train.py" in output
    assert (tmp_path / "run.sh").read_text() == "# mine too\n" and "-# mine too" in output
    assert (tmp_path / "run.sh.new").read_text() == (KIT / "run.sh").read_text()

    # A file that a later version drops goes, unless the user has changed it.
    as_written = json.loads((tmp_path / kit.AS_WRITTEN).read_text())
    for name in ("dropped", "dropped-and-edited"):
        shutil.copy(tmp_path / "LICENSE", tmp_path / name)
        as_written[name] = as_written["LICENSE"]
    (tmp_path / "dropped-and-edited").write_text("mine")
    (tmp_path / kit.AS_WRITTEN).write_text(json.dumps(as_written))
    output = htctune(tmp_path, "init", "--upgrade", PYTHONSAFEPATH="1")
    assert "Updated 0 file(s) and removed 1" in output and "dropped-and-edited NO LONGER APPLY" in output
    assert [path.name for path in tmp_path.glob("dropped*")] == ["dropped-and-edited"]
    assert htctune(tmp_path, "--version") == f"htctune {VERSION}\n"
