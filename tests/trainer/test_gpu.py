"""What only real GPUs can prove. Without one these are skipped, unless HTCTUNE_ALLOW_CPU lets the CPU stand in."""

import os
import signal
from importlib.util import find_spec

import pytest
import torch

from htctune.tasks import TASKS
from tests.harness import KIT, STEP, At, Job
from tests.predict.rows import ROWS, predictions, write_jsonl

GPUS = torch.cuda.device_count()
CPU_STANDS_IN = not GPUS and bool(os.environ.get("HTCTUNE_ALLOW_CPU"))
needs_a_real_gpu = pytest.mark.skipif(not GPUS, reason="needs a GPU")
pytestmark = [] if CPU_STANDS_IN else needs_a_real_gpu

PREDICT = KIT / "predict.py"
QLORA = "--load_in_4bit --lora_rank 2"
PRECISIONS = [
    pytest.param("", id="native"),
    pytest.param("--fp16", id="fp16", marks=needs_a_real_gpu),
    pytest.param("--bf16 false --fp16 false", id="fp32"),
]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("task", ["", "--task causal --batch_size 4 --lora_rank 2"], ids=["classifier", "adapter"])
def test_a_deterministic_run_resumes_exactly(tmp_path, decoder, task, precision):
    flags = f"--model_name_or_path {decoder} --deterministic --learning_rate 0.01 {task} {precision}"
    job, whole = Job(tmp_path / "evicted", flags), Job(tmp_path / "whole", flags).finish()
    job.evict_at(9)
    assert job.finish().outcome == whole.outcome
    assert whole.record["starts"][0]["device"] == (torch.cuda.get_device_name() if GPUS else "CPU")


def needs(*modules):
    missing = [name for name in modules if not find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def case(task, model, flags=""):
    return pytest.param(
        task, model, flags, id=task, marks=needs(*([] if TASKS[task].generates else TASKS[task].metrics.modules))
    )


def scored_on(data, task, flags=""):
    """The flags for a test file, if the libraries are there that score it."""
    return f"--test_file {data} {flags}" if all(map(find_spec, ["scipy", *TASKS[task].metrics.modules])) else ""


@pytest.mark.parametrize(
    ("task", "model", "flags"),
    [
        case("classification", "decoder"),
        case("multi_label", "bert"),
        case("regression", "bert"),
        case("token_classification", "bert"),
        case("causal", "decoder", "--max_new_tokens 8"),
        case("seq2seq", "t5", "--max_new_tokens 8"),
    ],
)
def test_the_gpu_predicts_as_the_cpu_does(tmp_path, request, task, model, flags):
    data = write_jsonl(tmp_path / "rows.jsonl", ROWS[task])
    training = f"--model_name_or_path {request.getfixturevalue(model)} --task {task} --train_file {data}"
    training += " --learning_rate 0.01 --max_steps 40 --eval_strategy no"
    trained = Job(tmp_path / "train", training).finish(scored_on(data, task, flags))

    questions = [{name: row[name] for name in row.keys() & {"text", "tokens", "prompt"}} for row in ROWS[task]]
    unlabelled = write_jsonl(tmp_path / "in.jsonl", questions)
    flags += f" --model_name_or_path {trained.results}/model --input_file {unlabelled}"
    on_gpu, on_cpu = (
        [row["prediction"] for row in predictions(Job(tmp_path / name, flags, script=PREDICT).finish(device).results)]
        for name, device in [("gpu", ""), ("cpu", "--use_cpu")]
    )
    if task == "regression":
        assert list(map(float, on_gpu)) == pytest.approx(list(map(float, on_cpu)), rel=0.01, abs=0.1)
    else:
        assert sum(one == other for one, other in zip(on_gpu, on_cpu, strict=True)) >= 0.9 * len(on_cpu)


@pytest.mark.skipif(not GPUS or torch.cuda.get_device_capability() < (8, 0), reason="needs a GPU of capability 8.0")
@pytest.mark.parametrize(
    ("model", "flags"),
    [("bert", ""), ("decoder", "--task causal"), pytest.param("bert", QLORA, marks=needs("bitsandbytes"))],
)
def test_flat_micro_batches_pass_their_test_on_the_gpu(tmp_path, request, model, flags):
    process = Job(tmp_path, f"--model_name_or_path {request.getfixturevalue(model)} --max_steps 4").finish(flags)
    assert "Micro-batches are flat" in process.output, process.output


@needs("bitsandbytes")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("task", ["", "--task causal --batch_size 4"], ids=["merged", "adapter"])
def test_4_bits_resume_exactly_and_are_delivered(tmp_path, decoder, task, precision):
    data = KIT / "data" / ("chat.jsonl" if task else "sample.csv")
    test = scored_on(data, "causal" if task else "classification")
    flags = f"--model_name_or_path {decoder} --deterministic {QLORA} {task} {precision}"
    job, whole = Job(tmp_path / "evicted", flags), Job(tmp_path / "whole", flags).finish(test)
    job.evict_at(9)
    assert job.finish().outcome == whole.outcome and "predicts as the trained one does" in whole.output


def leave_little_room(*_):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 100e6) / total)


@needs_a_real_gpu
def test_a_gpu_that_really_runs_out_redoes_the_step(tmp_path, bert):
    (tmp_path / "long.csv").write_text("text,label\n" + "".join(f"{'slot ' * 128},{n % 2}\n" for n in range(4000)))
    flags = f"--model_name_or_path {bert} --train_file {tmp_path}/long.csv --batch_size 2000 --token_budget 300000"
    process = Job(tmp_path, f"{flags} --max_steps 4").finish("", At(STEP, 1, leave_little_room))
    assert "Redoing the step in micro-batches" in process.output and process.record["step"] == 4


@pytest.mark.skipif(GPUS < 2 and not CPU_STANDS_IN, reason="needs two GPUs")
@pytest.mark.parametrize("sharding", ["", "--fsdp"], ids=["whole", "sharded"])
def test_two_gpus_resume_exactly(tmp_path, classify, sharding):
    flags = f"{classify} --deterministic --num_train_epochs 30 {sharding}"
    two = {"HTCTUNE_GPUS": "2", "through_run_sh": True}
    job = Job(tmp_path / "evicted", flags)
    process = job.start(**two).wait_for("Step 4/")
    process.send(signal.SIGTERM)
    assert process.wait(143).record["starts"][0]["device"].startswith("2 x ")
    assert job.finish(**two).outcome == Job(tmp_path / "whole", flags).finish(**two).outcome
