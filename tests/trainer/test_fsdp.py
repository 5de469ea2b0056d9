"""--fsdp, on real processes that share the CPU."""

import signal

import pytest
import torch
import transformers
from safetensors.torch import load_file

from htctune.cli.runs.checkpoint_export import request_for_export
from htctune.cli.submit.request import parse_request
from htctune.errors import UserError
from htctune.storage.archive import extract_archive
from htctune.trainer.fsdp import shard
from tests import tiny
from tests.flags import read_settings
from tests.harness import EVALUATION, KIT, STEP, TWO, At, Job, ask_pipeline, events
from tests.predict.rows import ROWS, TEXTS, near_copies, read_table, write_jsonl
from tests.trainers import build

# The last step of an epoch has one row, and the others give the processes different numbers of micro-batches.
UNEVEN = "--batch_size 7 --token_budget 60 --max_steps 6 --eval_steps 2 --eval_strategy steps --logging_steps 1"
UNEVEN += " --learning_rate 0.003 --bf16 false --train_file {data} --validation_file {held}"
ANY_STEP = "htctune.resume.resumable:_Hooks.on_step_end"  # in any process
SHARDED = "are sharded over"


def _turn_dropout_off(trainer, *_):
    for module in trainer.model.modules():
        for name in ("p", "dropout", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)


def _pretend_bf16_is_native(*_):
    torch.cpu._is_avx512_bf16_supported = lambda: True


NO_DROPOUT = At("htctune.resume.resumable:Resumable.train_to_the_end", 1, _turn_dropout_off)
NATIVE_BF16 = At("htctune.job.job:BaseJob.__init__", 1, _pretend_bf16_is_native)


def uneven(folder, task, model):
    data = write_jsonl(folder / "rows.jsonl", ROWS[task][::4][:15])
    held = write_jsonl(folder / "held.jsonl", near_copies(read_table(data)))
    return f"--task {task} --model_name_or_path {model} {UNEVEN.format(data=data, held=held)}"


def assert_agree_up_to_rounding(one, other):
    expected = [pytest.approx(event, rel=2e-3, abs=1e-5) for event in events(other.results)]
    assert events(one.results) == expected and len(expected) > 5
    weights = [{p.name: load_file(p) for p in each.results.glob("model/*.safetensors")} for each in (one, other)]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=1e-2)
    assert weights[0]


@pytest.mark.parametrize(
    ("task", "model", "flags"),
    [
        ("causal", "decoder", "--load_best_model_at_end"),
        ("causal", "decoder", "--lora_rank 4 --gradient_checkpointing"),
        ("regression", "bert", ""),  # whose one output leaves a process an empty shard
        ("token_classification", "bert", "--lora_rank 4"),  # which starts its head at the tags' frequencies
        ("seq2seq", "t5", "--optim sgd"),
    ],
)
def test_losses_scores_and_weights_are_those_of_one_process(tmp_path, request, task, model, flags):
    flags = f"{uneven(tmp_path, task, request.getfixturevalue(model))} {flags}"
    sharded, _ = Job(tmp_path / "two", f"{flags} --fsdp", staging=False).run_ranks(2, "", NO_DROPOUT)
    assert SHARDED in sharded.output and "predicts as the trained one does" in sharded.output
    assert "Warning" not in sharded.output.partition(SHARDED)[2].replace("Warning: The model never predicts", "")
    assert_agree_up_to_rounding(sharded, Job(tmp_path / "one", flags).finish("", NO_DROPOUT))


def test_evicted_and_killed_it_ends_with_the_bytes_of_an_unbroken_run(tmp_path, classify):
    flags = f"{classify} --fsdp --eval_strategy steps --eval_steps 4 --load_best_model_at_end --max_steps 10"
    job = Job(tmp_path / "job", f"{flags} --test_file {KIT}/data/sample.csv", staging=False)
    job.run_ranks(2, "", At(ANY_STEP, 3), only_in=1, expected=143)
    job.run_ranks(2, "", At(EVALUATION, 1), only_in=0, expected=143)
    job.run_ranks(2, "--save_steps 1", At("torch.distributed.checkpoint:save", 6, signal.SIGKILL), expected=-9)
    finished = job.finish(**TWO)  # as a pool starts it
    assert [start["from_step"] for start in finished.record["starts"]] == [0, 3, 4, 6]
    unbroken, _ = Job(tmp_path / "unbroken", flags, staging=False).run_ranks(2)
    assert finished.outcome == unbroken.outcome

    answers = ask_pipeline("text-classification", finished.results / "model", TEXTS)
    assert [answer["label"] for answer in answers] == [
        row["prediction"] for row in read_table(finished.results / "test_predictions.csv")
    ]


def test_a_run_goes_on_with_any_number_of_processes_and_with_or_without_shards(tmp_path, decoder):
    flags = uneven(tmp_path, "causal", decoder)
    job = Job(tmp_path / "job", flags, staging=False)
    for count, flag in [(1, ""), (2, "--fsdp"), (3, "--fsdp"), (1, "--fsdp"), (2, "--fsdp")]:
        first, *_ = job.run_ranks(count, flag, NO_DROPOUT, At(STEP, 1), expected=143)
        assert (SHARDED in first.output) == (count > 1)
    extract_archive(job.store / "checkpoint-5.tar", tmp_path / "saved")
    assert len(list((tmp_path / "saved").glob("*-shards/*.distcp"))) == 4
    finished, _ = job.run_ranks(2, "", NO_DROPOUT)
    assert [start["from_step"] for start in finished.record["starts"]] == [0, 1, 2, 3, 4, 5]
    assert_agree_up_to_rounding(finished, Job(tmp_path / "one", flags).finish("", NO_DROPOUT))


@pytest.mark.parametrize("flags", ["--fsdp", "--fsdp --lora_rank 4", "--lora_rank 4"])
def test_in_bf16_a_model_that_was_stored_so_learns_and_is_delivered(tmp_path, decoder, flags):
    transformers.AutoModelForCausalLM.from_pretrained(decoder, dtype=torch.bfloat16).save_pretrained(tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(decoder).save_pretrained(tmp_path / "model")
    flags += f" {uneven(tmp_path, 'causal', tmp_path / 'model')} --bf16 true"
    process, _ = Job(tmp_path / "job", flags, staging=False).run_ranks(2, "", NATIVE_BF16)
    losses = [event["eval_loss"] for event in events(process.results) if "eval_loss" in event]
    assert "in bf16" in process.output and losses[0] > losses[1] > losses[2]
    (weights,) = process.results.glob("model/*.safetensors")
    assert {tensor.dtype for tensor in load_file(weights).values()} == {torch.float32}


def test_an_export_has_the_weights_of_the_shards(tmp_path, classify, monkeypatch):
    job = Job(tmp_path, f"{classify} --lr_scheduler_type constant", staging=False)
    job.run_ranks(2, "--fsdp --pause_at_step 2")
    monkeypatch.chdir(tmp_path / "sandbox")
    source = parse_request(["run=run", "pool=local"])
    request, _ = request_for_export(source, source.inventory(), best=None)
    exported = Job(tmp_path, job.flags, staging=False, run=request.run).finish()
    short, _ = Job(tmp_path / "short", job.flags, staging=False).run_ranks(2, "--fsdp --max_steps 2")
    assert exported.outcome[0] == short.outcome[0]


def test_a_full_disk_in_one_process_costs_only_that_checkpoint(tmp_path, classify):
    full = At("torch.distributed.checkpoint.filesystem:_write_files_from_queue", 1, OSError(28, "No space left"))
    job = Job(tmp_path, f"{classify} --fsdp --max_steps 3 --save_steps 1", staging=False)
    first, _ = job.run_ranks(2, "", full, only_in=1)
    assert "Saved step 1 " not in first.output and "No space left" in first.output and "Saved step 2 " in first.output


def test_memory_that_runs_out_in_one_process_gets_advice(tmp_path, classify):
    out = At("htctune.tasks.task:Task.loss", 2, torch.OutOfMemoryError("CUDA out of memory."))
    _, second = Job(tmp_path, f"{classify} --fsdp", staging=False).run_ranks(2, "", out, only_in=1, expected=None)
    assert second.code == 2 and "more gpus=" in second.output


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--load_in_4bit --lora_rank 2", "not both"), ("--optim adafactor", "optim must be"), ("--fp16", "fp16 out")],
)
def test_what_cannot_be_sharded_is_refused_before_the_wait(flags, message):
    with pytest.raises(UserError, match=message):
        read_settings(["run", "--fsdp", *flags.split()])


def test_an_optimizer_that_was_made_before_the_shards_is_refused():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(UserError, match="optimizer_cls_and_kwargs"):
        shard(model, None, torch.optim.SGD(model.parameters()))


def test_a_model_that_skips_layers_is_refused(tmp_path):
    folder = tiny.make_encoder_decoder(tmp_path / "bart", "Bart")
    transformers.AutoConfig.from_pretrained(folder, encoder_layerdrop=0.1).save_pretrained(folder)
    with pytest.raises(UserError, match="skips layers at random"):
        build(tmp_path, folder, "--task seq2seq --fsdp")
