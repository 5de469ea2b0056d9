"""Users' own Trainer scripts, and several processes."""

import json
import signal
from contextlib import suppress

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.harness import KIT, STEP, TWO, At, Job, events, read_record, wait_until
from tests.tiny import make_decoder

IMAGES = KIT / "examples/image_classification.py"


def test_trl_resumes_exactly_and_refuses_other_data(tmp_path, decoder):
    def sft(name):
        flags = f"--model {decoder} --data {KIT}/data/chat.jsonl"
        return Job(tmp_path / name, flags, script=KIT / "examples/trl_sft.py")

    job = sft("evicted")
    job.evict_at(6)
    (tmp_path / "other.jsonl").write_text((KIT / "data/chat.jsonl").read_text().replace("slot", "seat"))
    assert "train tokens: was" in job.start(f"--data {tmp_path}/other.jsonl").wait(2).output
    last, whole = job.finish(), sft("whole").finish()
    assert last.outcome[0] == whole.outcome[0]
    assert [event["loss"] for event in events(last.results)] == [event["loss"] for event in events(whole.results)]


def test_preferences_are_learnt_and_resume_exactly(tmp_path, decoder):
    def write(better, worse):
        rows = ({"prompt": f"Job {n} is", "chosen": f" {better}", "rejected": f" {worse}"} for n in range(40))
        (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    flags = f"--model {decoder} --data {tmp_path}/pairs.jsonl --learning_rate 0.01"
    job, whole = (Job(tmp_path / name, flags, script=KIT / "examples/trl_dpo.py") for name in ("evicted", "whole"))
    write("held", "idle")
    job.evict_at(6)
    last = job.finish()
    assert last.outcome[0] == whole.finish().outcome[0] and last.record["metrics"]["eval_loss"] < 0.68  # from ln 2
    write("idle", "held")
    assert "data: was" in job.start().wait(2).output


def test_image_classification_resumes_exactly_with_batch_norm_and_augmentation(tmp_path):
    whole, job = Job(tmp_path / "whole", script=IMAGES).finish(), Job(tmp_path / "evicted", script=IMAGES)
    job.evict_at(3), job.evict_at(5)
    job.start("--checkpoint_minutes 0", At(STEP, 11, signal.SIGKILL)).wait(-signal.SIGKILL)
    assert job.finish().outcome == whole.outcome
    assert whole.record["metrics"]["eval_accuracy"] > 0.9
    # The lines after job.train run again for a finished run, on the trained model.
    assert job.finish().outcome == whole.outcome
    assert sorted(path.name for path in (whole.results / "model").iterdir()) == ["config.json", "model.safetensors"]


def test_length_grouping_and_trainers_own_early_stopping_resume_exactly(tmp_path, bert):
    (tmp_path / "script.py").write_text(f"""
import datasets, htctune, transformers as t
job = htctune.start()
t.set_seed(0)
tokenizer = t.AutoTokenizer.from_pretrained("{bert}")
lines = open("{KIT}/data/sample.csv").read().splitlines()[1:]
rows = datasets.Dataset.from_list([dict(tokenizer(line), label=n % 4) for n, line in enumerate(lines)])
args = t.TrainingArguments(
    train_sampling_strategy="group_by_length", eval_strategy="epoch", save_strategy="epoch", logging_steps=4,
    load_best_model_at_end=True, greater_is_better=True, save_total_limit=1, num_train_epochs=9, learning_rate=0.01,
)
model = t.AutoModelForSequenceClassification.from_pretrained("{bert}", num_labels=4)
stop = [t.EarlyStoppingCallback(2)]
job.train(t.Trainer(model, args, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer, callbacks=stop))
""")
    whole, job = (Job(tmp_path / name, script=tmp_path / "script.py") for name in ("whole", "evicted"))
    job.evict_at(20), job.evict_at(15)
    last = job.finish()
    assert last.outcome == whole.finish().outcome
    assert (last.record["step"], last.record["best_step"]) == (45, 15)


def test_a_subclass_that_saves_its_optimizer_itself_sees_the_real_one(tmp_path):
    (tmp_path / "script.py").write_text(f"""
import runpy, sys, transformers
class Own(transformers.Trainer):
    def _save_optimizer_and_scheduler(self, output_dir):
        print("Saving at the rate", self.optimizer.param_groups[0]["lr"])
        super()._save_optimizer_and_scheduler(output_dir)
sys.modules["transformers"].Trainer = Own
runpy.run_path("{IMAGES}", run_name="__main__")
""")
    job = Job(tmp_path / "job", script=tmp_path / "script.py")
    assert "Saving at the rate" in job.evict_at(3).output
    assert job.items() == ["checkpoint-3.tar", "run.json"]


def test_the_result_is_like_trainers_and_what_a_script_saves_comes_home(tmp_path):
    ending = """
    result = job.train(trainer)
    trainer.save_metrics("train", result.metrics)
    (job.results / "mine.txt").write_text(f"{result['eval_accuracy']} {result.global_step} {result.training_loss}")
"""
    (tmp_path / "script.py").write_text(IMAGES.read_text().replace("    print(job.train(trainer))\n", ending))
    job = Job(tmp_path / "job", script=tmp_path / "script.py")
    job.evict_at(5)
    process = job.finish()
    accuracy, steps, loss = map(float, (process.results / "mine.txt").read_text().split())
    assert (accuracy, steps) == (process.record["metrics"]["eval_accuracy"], 32)
    losses = [event["loss"] for event in events(process.results) if "loss" in event]
    assert loss == pytest.approx(sum(losses) / len(losses))  # of both starts
    saved = json.loads((process.results / "train_results.json").read_text())
    assert (saved["train_loss"], saved["eval_accuracy"]) == (loss, accuracy)


def test_torch_is_left_as_it_was_found(tmp_path, classify):
    before = """
import torch
def state():
    mask = torch.empty(64).bernoulli_(0.5, generator=torch.Generator().manual_seed(0)).tolist()
    rounds = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    return mask, rounds, torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
torch.set_num_threads(3)
found = state()
"""
    (tmp_path / "script.py").write_text(f"{before}{(KIT / 'train.py').read_text()}print('As found:', state() == found)")
    assert "As found: True" in Job(tmp_path, classify, script=tmp_path / "script.py").finish("--deterministic").output


def test_preparing_twice_is_refused(tmp_path):
    (tmp_path / "script.py").write_text("import htctune\nj = htctune.start()\nj.begin({})\nj.once(id)\nj.once(id)")
    assert "job.once was called twice" in Job(tmp_path, script=tmp_path / "script.py").start().wait(2).output


def test_two_processes_take_the_same_steps_as_one(tmp_path):
    model = make_decoder(tmp_path / "model", attention_dropout=0.0)
    # 27 rows in steps of 13 leave one row for the last, so that one process has nothing to do.
    flags = f"--task causal --model_name_or_path {model} --batch_size 13 --bf16 false --logging_steps 1 --optim sgd"
    one = Job(tmp_path / "one", f"{flags} --learning_rate 0.5").finish()
    two, _ = Job(tmp_path / "two", f"{flags} --learning_rate 0.5", staging=False).run_ranks(2)
    assert two.record["starts"][0]["device"] == "2 x CPU"
    torch.testing.assert_close(*(load_file(run.results / "model/model.safetensors") for run in (one, two)))
    assert events(two.results) == [pytest.approx(event, rel=1e-4) for event in events(one.results)]


def test_the_processes_of_a_killed_launcher_save_and_end(tmp_path, classify):
    job = Job(tmp_path, f"{classify} --num_train_epochs 9999", staging=False)
    launcher = job.start(**TWO).wait_for("Step 4/")
    workers = psutil.Process(launcher.process.pid).children()
    launcher.send(signal.SIGKILL)
    try:
        wait_until(lambda: read_record(launcher.results)["state"] == "stopped")
    finally:
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
    assert launcher.record["checkpoint_step"] >= 4


def test_two_processes_agree_on_stopping_and_keep_the_exit_codes(tmp_path, classify):
    flags = f"{classify} --num_train_epochs 8"
    job = Job(tmp_path / "evicted", flags, staging=False)
    job.start("--checkpoint_minutes 0", _CONDOR_SCRATCH_DIR=str(tmp_path), **TWO).wait(85)
    process = job.start(**TWO).wait_for("Step 4/")
    process.send(signal.SIGTERM)
    assert f"checkpoint-{process.wait(143).record['step']}.tar" in job.items()
    refused = job.start("--seed 1", **TWO).wait(2)
    assert refused.output.count("Error:") == 1 and "Traceback" not in refused.output
    assert job.run_ranks(2)[0].outcome == Job(tmp_path / "whole", flags, staging=False).run_ranks(2)[0].outcome
