"""What only real GPUs can prove. Without one these are skipped, unless HTCTUNE_ALLOW_CPU lets the CPU stand in."""

import os
import signal
from importlib.util import find_spec

import pytest
import torch

from tests.harness import KIT, STEP, At, Job
from tests.prediction.rows import predictions, read_table

GPUS = torch.cuda.device_count()
CPU_STANDS_IN = not GPUS and bool(os.environ.get("HTCTUNE_ALLOW_CPU"))
needs_a_real_gpu = pytest.mark.skipif(not GPUS, reason="needs a GPU")
pytestmark = [] if CPU_STANDS_IN else needs_a_real_gpu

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


@pytest.mark.parametrize(("task", "data"), [("classification", "sample.csv"), ("causal", "chat.jsonl")])
def test_a_test_on_the_card_answers_as_a_prediction_on_the_cpu(tmp_path, decoder, task, data):
    flags = f"--model_name_or_path {decoder} --task {task} --learning_rate 0.01 --max_steps 60 --tf32 false"
    tested = Job(tmp_path / "card", f"{flags} --test_file {KIT}/data/{data}").finish()
    flags = f"--model_name_or_path {tested.results}/model --input_file {KIT}/data/{data} --use_cpu"
    on_cpu = predictions(Job(tmp_path / "cpu", flags, script=KIT / "predict.py").finish().results)
    pairs = zip(read_table(tested.results / "test_predictions.csv"), on_cpu, strict=True)
    assert sum(one["prediction"] == other["prediction"] for one, other in pairs) >= 0.9 * len(on_cpu)


@pytest.mark.skipif(not GPUS or torch.cuda.get_device_capability() < (8, 0), reason="needs a GPU of capability 8.0")
@pytest.mark.parametrize(("model", "task"), [("bert", "classification"), ("decoder", "causal")])
def test_flat_micro_batches_pass_their_test_on_the_card(tmp_path, request, model, task):
    process = Job(tmp_path, f"--model_name_or_path {request.getfixturevalue(model)} --task {task}").finish()
    assert "Micro-batches are flat" in process.output


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("task", ["", "--task causal --batch_size 4"], ids=["merged", "adapter"])
def test_4_bits_resume_exactly_and_are_delivered(tmp_path, decoder, task, precision):
    data = KIT / "data" / ("chat.jsonl" if task else "sample.csv")
    flags = f"--model_name_or_path {decoder} --deterministic --load_in_4bit --lora_rank 2 {task} {precision}"
    job, whole = Job(tmp_path / "evicted", flags), Job(tmp_path / "whole", flags).finish(f"--test_file {data}")
    job.evict_at(9)
    assert job.finish().outcome == whole.outcome and "answers as the trained one does" in whole.output


def leave_little_room(*_):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 100e6) / total)


@needs_a_real_gpu
def test_a_card_that_really_runs_out_redoes_the_step(tmp_path, bert):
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
