"""train.py on the simulated GPU. One of capability 7.5 has fp16, and one of 8.0 has bf16 and flash attention."""

import json
import re

import pytest

from tests import tiny
from tests.harness import KIT, STEP, At, Job, events
from tests.predict.rows import ROWS, near_copies, read_table, write_jsonl
from tests.simulated_gpu import SimulatedGPU, memory


def _lower_the_scale(scaler, *_):
    scaler._init_scale = 1024.0


OLD, RECENT = SimulatedGPU("7.5"), SimulatedGPU("8.0")
STEPS = "--max_steps 4 --logging_steps 1 --learning_rate 0.003 --batch_size 8 --eval_strategy no"
STEPS += " --fit_head false"  # which would fit the rounding errors of a random model
FLAT = "Micro-batches are flat"
# At its usual scale, fp16 may skip the first steps, and could then not be compared with the CPU.
LOW_SCALE = At("torch.amp:GradScaler.scale", 1, _lower_the_scale)
LORA, QLORA = "--lora_rank 4", "--lora_rank 4 --load_in_4bit"


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Without dropout, whose draws differ between devices. The decoder's heads share their keys."""
    root = tmp_path_factory.mktemp("without-dropout")
    t5 = tiny.make_encoder_decoder(root / "t5")
    (t5 / "config.json").write_text(json.dumps(json.loads((t5 / "config.json").read_text()) | {"dropout_rate": 0.0}))
    return {
        "bert": tiny.make_bert(root / "bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0),
        "decoder": tiny.make_decoder(root / "decoder", attention_dropout=0.0, num_key_value_heads=1),
        "t5": t5,
    }


def curve(process, name):
    return [event[name] for event in events(process.results) if name in event]


def assert_learns_alike(found, expected):
    """Half precision changes the third digit. Adam would hide a gradient of the wrong size, so its norm counts too."""
    assert curve(found, "loss") == pytest.approx(curve(expected, "loss"), rel=0.01)
    assert curve(found, "grad_norm") == pytest.approx(curve(expected, "grad_norm"), rel=0.03)
    assert curve(found, "eval_loss") == pytest.approx(curve(expected, "eval_loss"), rel=0.01)
    assert len(curve(found, "grad_norm")) == 4 and curve(found, "eval_loss")


@pytest.mark.parametrize(
    ("task", "model", "flags"),
    [
        ("classification", "bert", ""),
        ("classification", "bert", QLORA),
        ("multi_label", "decoder", LORA),
        ("regression", "bert", LORA),
        ("token_classification", "bert", "--class_weights balanced"),
        ("causal", "decoder", "--max_new_tokens 6"),
        ("causal", "decoder", f"--max_new_tokens 6 {QLORA} --gradient_checkpointing"),
        ("seq2seq", "t5", "--max_target_length 12"),
    ],
)
def test_each_task_learns_and_is_tested_as_on_the_cpu(tmp_path, models, task, model, flags):
    test = write_jsonl(tmp_path / "test.jsonl", near_copies(ROWS[task][::20]))
    flags += f" --task {task} --model_name_or_path {models[model]} {STEPS} --test_file {test}"
    flags += f" --train_file {write_jsonl(tmp_path / 'train.jsonl', ROWS[task])} --validation_file {test}"
    on_cpu = Job(tmp_path / "cpu", flags).finish("--use_cpu --bf16 false")
    old, recent = (Job(tmp_path / gpu.capabilities, flags).finish("", gpu, LOW_SCALE) for gpu in (OLD, RECENT))

    assert f"on Simulated 7.5 in {'fp32' if model == 't5' else 'fp16'}" in old.output and FLAT not in old.output
    assert "on Simulated 8.0 in bf16" in recent.output and (FLAT in recent.output) == (model != "t5")
    for process in (old, recent):
        assert_learns_alike(process, on_cpu)
        assert "Predicting with" in process.output and "predicts as the trained one does" in process.output
        assert len(read_table(process.results / "test_predictions.csv")) == process.record["test"]["scored"] > 2


@pytest.fixture(scope="session")
def steps(models):
    return f"--model_name_or_path {models['bert']} {STEPS}"


@pytest.fixture(scope="session")
def on_cpu(tmp_path_factory, steps):
    return Job(tmp_path_factory.mktemp("on-cpu"), steps).finish("--use_cpu --bf16 false")


@pytest.mark.parametrize("gpu", [OLD, RECENT], ids=["7.5", "8.0"])
def test_resume_is_exact_with_dropout_and_with_a_step_that_fp16_skips(tmp_path, bert, gpu):
    job = Job(tmp_path / "evicted", f"--model_name_or_path {bert} {STEPS} --task regression")
    assert ("fp16 overflowed" in job.start("", gpu, At(STEP, 2)).wait(143).output) == (gpu is OLD)
    assert job.finish("", gpu).outcome == Job(tmp_path / "whole", job.flags).finish("", gpu).outcome


def test_a_run_goes_on_from_one_kind_of_gpu_to_the_other_and_back(tmp_path, steps, on_cpu):
    job = Job(tmp_path, steps)
    for gpu in (OLD, RECENT):
        job.start("", gpu, At(STEP, 1)).wait(143)
    last = job.finish("", OLD)
    assert [start["device"] for start in last.record["starts"]] == ["Simulated 7.5", "Simulated 8.0", "Simulated 7.5"]
    assert_learns_alike(last, on_cpu)


@pytest.mark.parametrize(
    ("capabilities", "name", "precision"),
    [
        ("8.0 8.0", "2 x Simulated 8.0", "bf16"),
        ("7.5 7.5", "2 x Simulated 7.5", "fp16"),
        ("8.0 7.5", "Simulated 8.0 + Simulated 7.5", "fp16"),
    ],
)
def test_two_gpus_train_one_model(tmp_path, steps, on_cpu, capabilities, name, precision):
    first, _ = Job(tmp_path, steps, staging=False).run_ranks(2, "", SimulatedGPU(capabilities))
    assert_learns_alike(first, on_cpu)
    assert f"Training on {name} in {precision}" in first.output


def test_a_script_that_chooses_a_precision_for_each_gpu_is_refused(tmp_path, steps):
    script = tmp_path / "own.py"
    by_own_gpu = "import torch; from htctune.models import precision\n    "
    by_own_gpu += "precision.has_bf16 = lambda: torch.cuda.is_bf16_supported(False)\n    "
    script.write_text((KIT / "train.py").read_text().replace("job.begin(", by_own_gpu + "job.begin("))
    first, _ = Job(tmp_path, steps, False, script=script).run_ranks(2, "", SimulatedGPU("8.0 7.5"), expected=75)
    assert "do not train in the same precision" in first.output


class Room:
    """A hook that leaves a step this many bytes beside the model and its optimizer, whatever the job expects."""

    def __init__(self, size):
        self.size = size

    def install(self):
        At("htctune.trainer.token_budget:TokenBudgetTrainer.training_step", 1, self.take_the_rest).install()

    def take_the_rest(self, trainer, *_):
        trained = sum(weight.nbytes for weight in trainer.model.parameters())
        memory.usage.limit = 4 * trained + self.size


@pytest.mark.parametrize("gpu", [OLD, RECENT], ids=["7.5", "8.0"])
def test_a_gpu_that_runs_out_of_memory_redoes_the_step(tmp_path, steps, on_cpu, gpu):
    process = Job(tmp_path, steps).finish("", gpu, Room(250_000))
    assert "Redoing the step in micro-batches" in process.output
    assert_learns_alike(process, on_cpu)


def test_a_gpu_that_is_too_small_says_what_to_request(tmp_path, steps):
    output = Job(tmp_path, steps).start("", SimulatedGPU("8.0", free_bytes=300_000)).wait(2).output
    assert re.search(r"does not fit this GPU. Submit again with gpu_memory=\d+GB", output)


def _show_budget(trainer, *_):
    print(f"Budget: {trainer.memory.budget.tokens}", flush=True)


def budget_of(job, flags, gpu):
    show = At("htctune.trainer.token_budget:TokenBudgetTrainer.training_step", 1, _show_budget)
    return int(re.search(r"Budget: (\d+)", job.start(flags, gpu, show, At(STEP, 1)).wait(143).output)[1])


def test_a_resume_takes_the_token_budget_that_suits_its_flags(tmp_path, steps):
    gpu, job = SimulatedGPU("8.0", free_bytes=180e6), Job(tmp_path / "job", steps)
    with_checkpointing = budget_of(job, "--gradient_checkpointing", gpu)
    assert budget_of(job, "", gpu) == budget_of(Job(tmp_path / "new", steps), "", gpu) < with_checkpointing
