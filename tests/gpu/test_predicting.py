"""The test and predict.py on the simulated GPU: they fit where training did, compute alike, and keep one precision."""

import re
import shutil

import pytest
import torch
import transformers

from htctune import sizes
from htctune.cli.check.findings import Findings
from htctune.cli.check.prediction_run import check_prediction
from htctune.cli.submit.request import parse_request
from tests.harness import KIT, At, Job
from tests.predict.rows import BATCH, ROWS, predictions, read_table, write_jsonl
from tests.simulated_gpu import SimulatedGPU

OLD, RECENT = SimulatedGPU("7.5"), SimulatedGPU("8.0")


def save_in(dtype, original, folder, model_class=transformers.AutoModelForSequenceClassification):
    model_class.from_pretrained(original, dtype=dtype).save_pretrained(shutil.copytree(original, folder))
    return folder


def precision_of(process):
    return re.search(r"Predicting with .*, in (\w+)", process.output)[1]


def _show_arithmetic(predictor, *_):
    print(f"Computing in {predictor.model.dtype} and {torch.backends.cuda.matmul.fp32_precision}", flush=True)


def arithmetic_of(process):
    return re.search(r"Computing in torch\.(.*)", process.output)[1]


SHOW = At("htctune.tasks.classification:Classification.predict", 1, _show_arithmetic)


@pytest.mark.parametrize(
    ("dtype", "task", "capability", "precision"),
    [
        ("bfloat16", "causal", "7.5", "fp16"),
        ("float16", "causal", "8.0", "fp16"),
        ("float32", "classification", "8.0", "bf16"),
        ("bfloat16", "regression", "7.5", "fp16"),
    ],
)
def test_a_model_that_fits_only_in_half_precision_is_tested_and_used(
    tmp_path, bert, decoder, dtype, task, capability, precision
):
    base = shutil.copytree(decoder if task == "causal" else bert, tmp_path / "base")
    kind = transformers.AutoModelForCausalLM if task == "causal" else transformers.AutoModel
    config = transformers.AutoConfig.from_pretrained(base, hidden_size=256, head_dim=128)  # to outweigh all else
    torch.manual_seed(0)
    (model := kind.from_config(config, dtype=dtype)).save_pretrained(base)
    gpu = SimulatedGPU(capability, free_bytes=3.9 * model.num_parameters())

    text, label = ("prompt", "completion") if task == "causal" else ("text", "label")
    data = write_jsonl(tmp_path / "rows.jsonl", [{text: f"Job {n}", label: f"200{n % 2}"} for n in range(8)])
    both = "--max_new_tokens 2" * (task == "causal")
    flags = f"--task {task} --model_name_or_path {base} --lora_rank 1 --train_file {data} --test_file {data} {both}"
    trained = Job(tmp_path / "train", f"{flags} --max_steps 8 --batch_size 1 --learning_rate 1e-6").finish("", gpu)
    flags = f"--model_name_or_path {trained.results}/model --input_file {data} {both}"
    used = Job(tmp_path / "use", flags, script=KIT / "predict.py").finish("", gpu)

    assert precision_of(trained) == precision_of(used) == used.record["test"]["precision"] == precision
    answers = [row["prediction"] for row in predictions(used.results)]
    assert answers == [row["prediction"] for row in read_table(trained.results / "test_predictions.csv")]
    if task == "regression":  # near 2000, fp16 has only whole numbers
        exact = Job(tmp_path / "cpu", f"{flags} --use_cpu", script=KIT / "predict.py").finish()
        expected = [float(row["prediction"]) for row in predictions(exact.results)]
        assert list(map(float, answers)) == pytest.approx(expected, abs=0.02) and len(set(answers)) > 2


@pytest.mark.parametrize(("flags", "arithmetic"), [("", "float32 and tf32"), ("--bf16 false", "float32 and ieee")])
def test_the_test_and_a_prediction_compute_alike(tmp_path, classify, flags, arithmetic):
    data = write_jsonl(tmp_path / "rows.jsonl", ROWS["classification"][::20])
    trained = Job(tmp_path / "train", f"{classify} --max_steps 1 --test_file {data}").finish(flags, RECENT, SHOW)
    job = Job(tmp_path / "use", f"--model_name_or_path {trained.results}/model", script=KIT / "predict.py")
    assert (
        arithmetic_of(trained) == arithmetic_of(job.finish(f"--input_file {data} {flags}", RECENT, SHOW)) == arithmetic
    )


@pytest.fixture
def job_for(tmp_path, unbroken):
    def make(dtype, name="job"):
        model = save_in(dtype, unbroken.results / "model", tmp_path / f"{name}-model")
        data = write_jsonl(tmp_path / "rows.jsonl", ROWS["classification"][::8])
        flags = f"--model_name_or_path {model} --input_file {data} --token_budget 100"
        return Job(tmp_path / name, flags, script=KIT / "predict.py")

    return make


@pytest.mark.parametrize(
    ("dtype", "first", "precision"), [("bfloat16", OLD, "fp16"), ("float32", OLD, "fp32")], ids=["fp16", "fp32"]
)
def test_a_prediction_keeps_its_precision_on_a_better_gpu(job_for, dtype, first, precision):
    job = job_for(dtype)
    job.start("", first, At(BATCH, 2)).wait(143)
    resumed = job.finish("", RECENT)
    assert "Resuming from row" in resumed.output and precision_of(resumed) == precision
    assert predictions(resumed.results) == predictions(job_for(dtype, "whole").finish("", first).results)


def test_a_prediction_in_bf16_leaves_a_gpu_without_it_and_loses_nothing(job_for):
    job = job_for("bfloat16")
    saved = job.start("", RECENT, At(BATCH, 2)).wait(143).record["checkpoint_step"]
    assert "The predictions so far are in bf16, which this GPU lacks" in job.start("", OLD).wait(75).output
    on_cpu = job.finish("--use_cpu")
    assert f"Resuming from row {saved} " in on_cpu.output and precision_of(on_cpu) == "bf16"


def test_a_prediction_in_tf32_says_that_it_goes_on_in_fp32(job_for):
    job = job_for("float32")
    job.start("", RECENT, At(BATCH, 2)).wait(143)
    assert "The predictions so far are in tf32" in job.finish("", OLD).output


def _forget_the_precision(_, folder, *__):
    folder.joinpath("precision.txt").unlink()


def test_answers_that_do_not_name_their_precision_are_kept_with_a_warning(job_for):
    job = job_for("float32")
    job.start(
        "", OLD, At(BATCH, 2), At("htctune.job.checkpoints.publisher:Publisher.publish", 1, _forget_the_precision)
    ).wait(143)
    output = job.finish("", OLD).output
    assert "Resuming from row" in output and "do not name their precision. The rest are in fp32" in output


def test_a_test_keeps_its_precision_until_a_flag_rules_it_out(tmp_path, bert):
    base = save_in("bfloat16", bert, tmp_path / "base", transformers.AutoModel)
    data = write_jsonl(tmp_path / "rows.jsonl", ROWS["classification"][::8])
    job = Job(tmp_path, f"--model_name_or_path {base} --lora_rank 2 --max_steps 9 --test_file {data} --token_budget 60")
    job.start("", OLD, At(BATCH, 2)).wait(143)
    resumed = job.start("", RECENT, At(BATCH, 1)).wait(143)
    assert "Resuming from row" in resumed.output and precision_of(resumed) == "fp16"
    anew = job.finish("--fp16 false", RECENT)
    assert "Starting from row 0" in anew.output and anew.record["test"]["precision"] == "bf16"


def test_a_model_that_overflows_in_fp16_looks_for_a_gpu_with_bf16(job_for, tmp_path):
    job = job_for("bfloat16")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "job-model")
    model.bert.encoder.layer[0].output.dense.bias.data[0] = 1e5
    model.save_pretrained(tmp_path / "job-model")
    assert "overflows in fp16, and this GPU has no bf16" in job.start("", OLD).wait(75).output
    assert precision_of(job.finish("", RECENT)) == "bf16"


@pytest.mark.parametrize(
    ("model", "dtype", "flags", "bytes_each"),
    [
        ("decoder", "bfloat16", "", 2),
        ("decoder", "float32", "", 2),
        ("decoder", "bfloat16", "--fp16=false", 4),
        ("t5", "bfloat16", "", 4),  # which an older GPU runs in fp32
    ],
)
def test_check_counts_what_the_job_will_load(kit, request, monkeypatch, model, dtype, flags, bytes_each):
    kind = transformers.AutoModelForSeq2SeqLM if model == "t5" else transformers.AutoModelForCausalLM
    save_in(dtype, request.getfixturevalue(model), kit / "data/large", kind)
    monkeypatch.setattr("htctune.cli.check.preview.model_facts", lambda _: (3_000_000_000, False))
    monkeypatch.chdir(kit)
    words = ["script=predict.py", "--model_name_or_path=data/large", "--input_file=data/sample.csv", *flags.split()]
    check_prediction(parse_request(words), findings := Findings(), {"GPUsMinMemory": 1000}, on_a_pool=False)
    needed = sizes.gpu_gigabytes_for(sizes.prediction_bytes(3e9 * bytes_each))
    assert f"needs about gpu_memory={needed}GB" in " ".join(finding.text for finding in findings)
