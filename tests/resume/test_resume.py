"""However a run is interrupted, it ends with the bytes of an unbroken one."""

import errno
import functools
import os
import resource
import shutil
import signal
import tarfile

import pytest
import torch
from transformers import TrainingArguments

from htctune.storage.archive import extract_archive, files_in, write_archive
from tests.faults import HARMS, KINDS, run_trials
from tests.harness import EVALUATION, KIT, STEP, At, Job, events

FULL_DISK = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
WRITE = "htctune.storage.store:write_archive"
# transformers has renamed this setting.
CHECKPOINTING = (
    "activation_checkpointing" if hasattr(TrainingArguments, "activation_checkpointing") else "gradient_checkpointing"
)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_is_overtaken_and_refused(job, frozen, steps, message):
    """While one process stands still, another trains and saves. The first must then leave the store alone."""
    frozen.wait_until_frozen()
    job.evict_at(steps)
    before = snapshot(job.store)
    frozen.send(signal.SIGCONT)
    assert message in frozen.wait(2).output
    assert snapshot(job.store) == before


def job_ad(folder, job_id):
    (folder / job_id).write_text(f'GlobalJobId = "access-point#{job_id}#1"\n')
    return {"_CONDOR_JOB_AD": str(folder / job_id)}


def test_an_unbroken_run_logs_every_second_step_and_evaluates_each_epoch(unbroken):
    assert [event["step"] for event in events(unbroken.results) if "loss" in event] == list(range(2, 21, 2))
    assert [event["step"] for event in events(unbroken.results) if "eval_loss" in event] == [7, 14, 21]
    assert (unbroken.record["format"], unbroken.record["state"], unbroken.record["step"]) == (3, "finished", 21)
    assert "all 3 epochs are done" in unbroken.output
    assert "\r" not in unbroken.log.read_bytes().decode()


@pytest.mark.parametrize("staging", [True, False], ids=["staging", "spool"])
@pytest.mark.parametrize("stops", [[3], [7], [10], [21], [1, 14, 15]], ids=str)
def test_sigterm_loses_no_step(tmp_path, classify, unbroken, staging, stops):
    job = Job(tmp_path, classify, staging)
    for before, stop in zip([0, *stops], stops, strict=False):
        evicted = job.evict_at(stop - before)
        assert f"checkpoint-{stop}.tar" in job.items()
        assert f"Step {stop}/21 (" not in "".join(line for line in evicted.output.splitlines() if "eval_" in line)
    last = job.finish()
    assert last.outcome == unbroken.outcome
    assert last.record["metrics"] == unbroken.record["metrics"]
    starts = [(start["from_step"], start["to_step"], start["reason"]) for start in last.record["starts"]]
    assert starts == [
        *((a, b, "evicted") for a, b in zip([0, *stops], stops, strict=False)),
        (stops[-1], 21, "finished"),
    ]


def test_an_evaluation_that_was_cut_short_is_made_up(job, unbroken):
    job.start("", At(EVALUATION, 2)).wait(143)
    job.start("", At(EVALUATION, 1)).wait(143)
    assert job.items() == ["checkpoint-14.tar", "run.json"]
    assert job.finish().outcome == unbroken.outcome


@pytest.mark.parametrize(
    "flags",
    [
        "--task causal --batch_size 4",
        "--task causal --batch_size 4 --lora_rank 2",
        f"--task causal --batch_size 4 --lora_rank 2 --merge_lora --{CHECKPOINTING}",
        "--lora_rank 2 --lr_scheduler_type reduce_lr_on_plateau --eval_on_start",
        "--max_steps 12 --eval_strategy no --logging_strategy epoch --neftune_noise_alpha 5",
    ],
)
def test_decoders_and_adapters_resume_exactly(tmp_path, decoder, flags):
    flags = f"--model_name_or_path {decoder} --learning_rate 0.01 {flags}"
    job = Job(tmp_path / "evicted", flags)
    job.evict_at(7), job.evict_at(2)
    with tarfile.open(job.store / "checkpoint-9.tar") as archive:
        is_small = archive.getmember("model.safetensors").size < (decoder / "model.safetensors").stat().st_size / 4
    assert is_small == ("lora" in flags)
    assert job.finish().outcome == Job(tmp_path / "unbroken", flags).finish().outcome


def test_the_clock_exits_85_only_under_htcondor_without_staging(tmp_path, classify, unbroken):
    flags = f"{classify} --checkpoint_minutes 0"
    for name, job in {
        "laptop": Job(tmp_path / "laptop", flags, staging=False),
        "staging": Job(tmp_path / "staging", flags, **job_ad(tmp_path, "1.0")),
    }.items():
        process = job.finish()
        assert (process.output.count("Saved step") > 2, process.outcome) == (True, unbroken.outcome), name

    spooled = Job(tmp_path / "spool", classify, staging=False, **job_ad(tmp_path, "2.0"))
    for step in (1, 2, 3):
        assert spooled.start("--checkpoint_minutes 0").wait(85).record["step"] == step
    assert spooled.items() == ["checkpoint-2.tar", "checkpoint-3.tar", "metrics.jsonl", "run.json"]
    assert spooled.finish().outcome == unbroken.outcome


def test_a_finished_run_delivers_again_without_a_step(job):
    first, again = job.finish("--max_steps 10"), job.finish("--max_steps 10", At(STEP, 1, RuntimeError("a step")))
    assert again.outcome == first.outcome
    assert again.record["metrics"] == first.record["metrics"]
    assert job.items() == ["checkpoint-10.tar", "run.json"]


def test_every_kind_of_fault(tmp_path, bert, decoder):
    def rounds(_, tally):
        """A fault misses if the run ends first, and is then tried again. The eviction leaves something to restore."""
        for _ in range(30):
            if missing := [kind for kind in KINDS if not tally[kind]][:3]:
                yield ["SIGTERM training", *sorted(missing, key=lambda kind: kind.endswith("delivering"))]

    tally = run_trials(tmp_path, {"bert": bert, "decoder": decoder}, rounds, seed=1)
    assert [kind for kind in KINDS if not tally[kind]] == []
    assert [tally[harm] for harm in HARMS] == [0, 0, 0, 0]


def test_ctrl_c_saves_and_leaves_no_process(job):
    process = job.start(
        "--max_steps 100000 --logging_steps 4 --dataloader_num_workers 1", through_run_sh=True
    ).wait_for("Step 4/")
    os.killpg(process.process.pid, signal.SIGINT)
    assert process.wait(130).record["starts"][-1]["reason"] == "interrupted"
    assert f"checkpoint-{process.record['step']}.tar" in job.items()
    assert "Traceback" not in process.output
    with pytest.raises(ProcessLookupError):
        os.killpg(process.process.pid, 0)


# Damage


def test_with_no_sound_checkpoint_the_run_stops_and_deletes_nothing(job):
    job.evict_at(2), job.evict_at(2)
    for archive in job.store.glob("*.tar"):
        archive.write_bytes(archive.read_bytes()[:-1])
    before = snapshot(job.store)
    output = job.start().wait(2).output
    assert "No sound checkpoint" in output and "checkpoint-4.tar, checkpoint-2.tar" in output
    assert snapshot(job.store) == before


def test_vanished_checkpoints_do_not_mean_a_silent_new_start(job):
    job.evict_at(2)
    (job.store / "checkpoint-2.tar").unlink()
    assert "had reached step 2, but its checkpoints are gone" in job.start().wait(2).output


@pytest.mark.parametrize("record", [None, b"{"], ids=["lost", "damaged"])
def test_a_checkpoint_alone_is_enough(job, unbroken, record):
    run_id = job.evict_at(5).record["id"]
    (job.store / "run.json").write_bytes(record) if record else (job.store / "run.json").unlink()
    assert "learning_rate: was 0.01" in job.start("--learning_rate 0.5").wait(2).output
    last = job.finish()
    assert (last.outcome, last.record["id"]) == (unbroken.outcome, run_id)


def test_a_checkpoint_cannot_run_pickled_code(job, tmp_path):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    job.evict_at(2)
    extract_archive(job.store / "checkpoint-2.tar", tmp_path / "opened")
    torch.save(Marks(), tmp_path / "opened/optimizer.pt")
    with (job.store / "checkpoint-2.tar").open("wb") as file:
        write_archive(files_in(tmp_path / "opened"), file)
    assert "Weights only load failed" in job.start().wait(1).output
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("function", [WRITE, "torch:save"], ids=["staging", "scratch"])
def test_a_passing_full_disk_does_not_end_the_run(job, unbroken, function):
    process = job.finish("--save_steps 2", At(function, [2, 3], FULL_DISK))
    assert "Cannot write a checkpoint to" in process.output and "No space left" in process.output
    assert process.outcome == unbroken.outcome


def limit_files_to(size, *_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def print_scratch(members, _):
    print("In scratch:", *(path.name for path in members["run.json"].parent.iterdir()))


def test_the_last_save_needs_no_room_in_scratch_for_the_optimizer(job, unbroken):
    output = job.start("", At(STEP, 3), At(WRITE, 1, print_scratch)).wait(143).output
    assert "scheduler.pt" in output and "optimizer.pt" not in output
    assert job.finish().outcome == unbroken.outcome


def test_a_quota_that_ends_inside_the_optimizer_is_named_and_keeps_the_last_checkpoint(job, unbroken):
    job.evict_at(2)
    quota = functools.partial(limit_files_to, (job.store / "checkpoint-2.tar").stat().st_size * 2 // 3)
    output = job.start("", At(STEP, 3), At(WRITE, 1, quota)).wait(143).output
    assert f"Cannot write a checkpoint to {job.store}: File too large" in output
    assert "Step 5 could not be saved" in output and "Traceback" not in output
    assert job.items() == ["checkpoint-2.tar", "run.json"]
    assert job.finish().outcome == unbroken.outcome


def give_up_at_once(*_):
    from htctune.job.checkpoints import publisher

    publisher.GIVE_UP_SECONDS = 0


def test_a_lasting_full_disk_names_the_folder_and_keeps_the_last_checkpoint(job, unbroken):
    process = job.start("--save_steps 2", At(WRITE, range(2, 99), FULL_DISK), At(STEP, 1, give_up_at_once)).wait(2)
    assert f"Error: Cannot write a checkpoint to {job.store}: No space left on device" in process.output
    assert job.items() == ["checkpoint-2.tar", "run.json"]
    assert job.finish().outcome == unbroken.outcome


def test_staging_needs_no_locks(job, unbroken):
    no_locks = [At(f"fcntl:{name}", range(10**6), OSError(errno.ENOLCK, "no locks")) for name in ("flock", "lockf")]
    job.start("", At(STEP, 4), *no_locks).wait(143)
    assert job.finish("", *no_locks).outcome == unbroken.outcome


# A name that is used again


def test_changes_are_refused_by_name_and_touch_nothing(job, decoder, tmp_path):
    job.evict_at(3)
    (tmp_path / "less.csv").write_text("".join((KIT / "data/sample.csv").read_text().splitlines(True)[:-1]))
    before = snapshot(job.store)
    changes = f"--seed 1 --batch_size 4 --train_file {tmp_path}/less.csv --model_name_or_path {decoder}"
    output = job.start(changes).wait(2).output
    for expected in (
        "seed: was the default, is now 1",
        "batch_size: was 16, is now 4",
        "train data: was",
        "model: was",
    ):
        assert expected in output
    assert "new run name" in output and "--start_over" in output
    assert snapshot(job.store) == before


def test_a_checkpoint_that_arrives_during_start_up_counts_too(job):
    other = job.start("--seed 1", At("htctune.job.run:Run.begin", 1, signal.SIGSTOP))
    assert_is_overtaken_and_refused(job, other, 3, "seed: was the default, is now 1")


def test_paths_and_logging_may_change(job, bert, unbroken, tmp_path):
    job.evict_at(3)
    moved = f"--model_name_or_path {shutil.copytree(bert, tmp_path / 'moved')}"
    moved += f" --train_file {shutil.copy(KIT / 'data/sample.csv', tmp_path / 'moved.csv')}"
    last = job.finish(f"{moved} --logging_steps 5 --checkpoint_minutes 7 --seed 42")
    assert last.outcome[0] == unbroken.outcome[0]
    assert [event["step"] for event in events(last.results) if "loss" in event] == [2, 5, 10, 15, 20]


def test_a_run_that_failed_before_its_first_checkpoint_may_be_corrected(job, unbroken):
    job.start("--label_column topic").wait(2)
    assert job.finish().outcome == unbroken.outcome


def test_start_over_strikes_once_for_each_submitted_job(tmp_path, classify, unbroken):
    job = Job(tmp_path, classify, staging=False)
    old_id = job.evict_at(15, "--seed 1").record["id"]
    stale = (job.store / "checkpoint-15.tar").read_bytes()
    job.start("--start_over", At(STEP, 4), **job_ad(tmp_path, "2.0")).wait(143)
    (job.store / "checkpoint-15.tar").write_bytes(stale)  # HTCondor sends the old folder along again
    last = job.finish("--start_over", **job_ad(tmp_path, "2.0"))
    assert "Resuming from step 4" in last.output
    assert last.outcome == unbroken.outcome and last.record["id"] != old_id
    assert [name for name in job.items() if name.startswith("checkpoint")] == ["checkpoint-21.tar"]


@pytest.mark.parametrize("staging", [True, False], ids=["staging", "one folder"])
@pytest.mark.parametrize("moment", [STEP, WRITE], ids=["training", "publishing"])
def test_a_job_that_was_cut_off_cannot_disturb_its_successor(tmp_path, classify, unbroken, staging, moment):
    job = Job(tmp_path, f"{classify} --save_steps 2", staging)
    first = job.start("", At(moment, 3, signal.SIGSTOP))
    assert_is_overtaken_and_refused(job, first, 6, "A newer job has taken over")
    assert job.finish().outcome == unbroken.outcome


def test_an_older_job_steps_aside_without_waiting_for_its_next_checkpoint(job):
    first = job.start("--max_steps 1000000 --eval_strategy no").wait_for("Step 2/")
    job.evict_at(1, "--max_steps 1000000 --eval_strategy no")
    assert "A newer job has taken over" in first.wait(2).output


# Stopping well


def test_early_stopping_and_the_best_model_survive_restarts(tmp_path, classify):
    flags = f"{classify} --num_train_epochs 40 --eval_steps 4 --early_stopping_patience 3"
    whole = Job(tmp_path / "whole", flags).finish()
    losses = {event["step"]: event["eval_loss"] for event in events(whole.results) if "eval_loss" in event}
    best = min(losses, key=losses.get)
    assert (whole.record["best_step"], whole.record["step"]) == (best, best + 12)
    assert whole.record["metrics"]["eval_loss"] == losses[best] and "stopped early" in whole.output

    job = Job(tmp_path / "evicted", flags)
    for steps in (best, 5, 4, 3):  # the last one falls on the evaluation that ends the run
        job.evict_at(steps)
    assert job.finish().outcome == job.finish().outcome == whole.outcome

    at_best = Job(tmp_path / "at-best", flags)
    at_best.evict_at(best)
    with tarfile.open(at_best.store / f"checkpoint-{best}.tar") as archive:
        at_best_weights = archive.extractfile("model.safetensors").read()
    with tarfile.open(job.store / f"checkpoint-{best + 12}.tar") as archive:
        assert archive.extractfile("model.safetensors").read() == at_best_weights


def poison(progress, *_):
    next(progress.trainer.model.parameters()).data.fill_(float("nan"))


def test_a_diverged_run_stops_with_advice_and_keeps_good_checkpoints(job, unbroken):
    process = job.start("--save_steps 2", At(STEP, 5, poison)).wait(2)
    assert "no longer finite at step 6" in process.output and "--learning_rate" in process.output
    assert job.items() == ["checkpoint-2.tar", "checkpoint-4.tar", "run.json"]
    assert job.finish().outcome == unbroken.outcome


def keep_prepared_data(*_):
    from htctune.job.checkpoints import data_cache

    data_cache.WORTH_KEEPING_SECONDS = 0


def test_slow_preparation_is_done_once(job, unbroken):
    job.start("", At("htctune.job.run:Run.once", 1, keep_prepared_data), At(STEP, 3)).wait(143)
    last = job.finish("", At("htctune.data.task_format:TaskFormat.encode", 1, RuntimeError("tokenized again")))
    assert "Using the prepared data" in last.output and last.outcome == unbroken.outcome
    assert job.items() == ["checkpoint-21.tar", "run.json"]


def overflow_in_steps(steps):
    """Gives the run the real loss scaler of fp16, and gradients that overflow in these steps."""
    return At("htctune.resume.resumable:Resumable.train_to_the_end", 1, functools.partial(_add_scaler, steps))


def _add_scaler(steps, trainer, *_):
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    spoil = lambda gradient: gradient * (float("inf") if trainer.state.global_step in steps else 1)  # noqa: E731
    trainer.model.classifier.bias.register_hook(spoil)


def test_an_fp16_skip_gets_one_line_and_the_next_card_may_have_no_scaler(job):
    evicted = job.start("", overflow_in_steps([0, 1]), At(STEP, 4)).wait(143)
    assert evicted.output.count("fp16 overflowed, so step 1 was skipped") == 1
    assert job.finish().record["step"] == 21


def overflow_in_the_third_forward_pass(trainer, *_):
    _add_scaler([], trainer)
    spoil = lambda _, __, logits: logits * (float("inf") if trainer.state.global_step == 2 else 1)  # noqa: E731
    trainer.model.classifier.register_forward_hook(spoil)


def test_an_overflowed_loss_spoils_only_its_own_log_line(job):
    hook = At("htctune.resume.resumable:Resumable.train_to_the_end", 1, overflow_in_the_third_forward_pass)
    logged = [event for event in events(job.finish("", hook).results) if "loss" in event]
    assert len(logged) == 10 and [event["step"] for event in logged if event["loss"] is None] == [4]


@pytest.mark.parametrize(("steps", "every", "last"), [(99, 1, 17), (9, 1, 9), (99, 3, 49)])
def test_a_model_that_keeps_overflowing_tries_another_machine(job, steps, every, last):
    process = job.start(f"--max_steps {steps}", overflow_in_steps(range(0, steps, every))).wait(75)
    assert f"too often to learn (at step {last})" in process.output


@pytest.mark.parametrize("function", ["transformers:Trainer._move_model_to_device", "torch.optim:AdamW.step"])
def test_a_model_that_does_not_fit_says_what_to_request(job, function):
    output = job.start("", At(function, 1, torch.OutOfMemoryError())).wait(2).output
    assert "The model with its optimizer does not fit this GPU. Submit again with gpu_memory=2GB" in output


def test_a_row_that_does_not_fit_costs_no_step(job):
    out_of_memory = At("htctune.tasks.classification:Classification.loss", range(8, 99), torch.OutOfMemoryError())
    process = job.start("", out_of_memory).wait(2)
    assert "gpu_memory=" in process.output and f"checkpoint-{process.record['step']}.tar" in job.items()
