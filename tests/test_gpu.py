"""What only real GPUs can prove. Without one these are skipped, and other tests simulate what they can."""

import signal

import pytest
import torch

from tests.harness import STEP, At, Job

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU")


@pytest.mark.parametrize("precision", ["", "--fp16", "--bf16 false --fp16 false"], ids=["native", "fp16", "fp32"])
@pytest.mark.parametrize("task", ["", "--task causal --batch_size 4 --lora_rank 2"], ids=["classifier", "adapter"])
def test_a_deterministic_run_resumes_exactly(tmp_path, decoder, task, precision):
    flags = f"--model_name_or_path {decoder} --deterministic --learning_rate 0.01 {task} {precision}"
    job, whole = Job(tmp_path / "evicted", flags), Job(tmp_path / "whole", flags).finish()
    job.evict_at(9)
    assert job.finish().outcome == whole.outcome
    assert whole.record["starts"][0]["device"] == torch.cuda.get_device_name()


def leave_little_room(*_):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 100e6) / total)


def test_a_card_that_really_runs_out_redoes_the_step(tmp_path, bert):
    (tmp_path / "long.csv").write_text("text,label\n" + "".join(f"{'slot ' * 128},{n % 2}\n" for n in range(4000)))
    flags = f"--model_name_or_path {bert} --train_file {tmp_path}/long.csv --batch_size 2000 --token_budget 300000"
    process = Job(tmp_path, f"{flags} --max_steps 4").finish("", At(STEP, 1, leave_little_room))
    assert "Redoing the step in pieces" in process.output and process.record["step"] == 4


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
def test_two_gpus_resume_exactly(tmp_path, classify):
    flags, two = f"{classify} --deterministic --num_train_epochs 30", {"HTCTUNE_GPUS": "2", "through_run_sh": True}
    job = Job(tmp_path / "evicted", flags)
    process = job.start(**two).wait_for("Step 4/")
    process.send(signal.SIGTERM)
    assert process.wait(143).record["starts"][0]["device"].startswith("2 x ")
    assert job.finish(**two).outcome == Job(tmp_path / "whole", flags).finish(**two).outcome
