"""--load_in_4bit: what comes home answers as the model that was trained and scored."""

import json
import re
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from htctune.errors import MachineError, UserError
from htctune.models import quantization
from htctune.models.precision import Hardware
from htctune.models.source import find_model
from htctune.settings import Settings
from htctune.storage.archive import extract_archive
from tests import tiny
from tests.flags import read_settings
from tests.harness import KIT, QUICK_START, At, Job
from tests.models.test_delivered import make
from tests.predict.rows import ROWS, predictions, read_table, write_jsonl
from tests.trainers import assert_is_the_plain_batch, build

QLORA = "--load_in_4bit --lora_rank 8"
CHAT = "--task causal --max_new_tokens 40"
# By the form that is delivered: its task, its base and its flags.
FORMS = {
    "beside-its-base": ("causal", "decoder", CHAT),
    "alone": ("causal", "decoder", CHAT),
    "merged": ("causal", "gpt2", f"{CHAT} --merge_lora"),
    "classifier": ("classification", "bert", "--task classification"),
    "numbers": ("regression", "roberta", "--task regression"),
    "text-to-text": ("seq2seq", "t5", "--task seq2seq --max_target_length 30"),
}
# On a CPU with bf16, bitsandbytes would take a kernel that rounds, and that fails on layers narrower than 64.
IN_FP32 = QUICK_START + "import bitsandbytes; bitsandbytes.nn.modules.has_avx512bf16 = lambda: False\n"
together = pytest.mark.xdist_group("four-bits")


def _as_a_large_model(*_):
    sys.modules["htctune.models.export.exporting"].LARGE_FILE_BYTES = 0
    sys.modules["htctune.models.export.quantized_merge"].FILE_BYTES = 50_000


LARGE = At("htctune.job.run:Run.deliver", 1, _as_a_large_model)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, bert, decoder, t5):
    root, runs = tmp_path_factory.mktemp("four-bits"), {}
    # It keeps its weights transposed, and has not learnt its end token, so that its tied output layer is adapted.
    gpt2 = tiny.make_decoder(root / "gpt2", config_class=transformers.GPT2Config, eos_token_id=1, bos_token_id=1)
    models = {
        "bert": bert,
        "decoder": decoder,
        "t5": t5,
        "gpt2": gpt2,
        "roberta": make(root / "roberta", "Roberta", bert),
    }
    for form, (task, model, flags) in FORMS.items():
        train, test = write_jsonl(root / "train.jsonl", ROWS[task]), root / f"{task}.jsonl"
        flags += f" {QLORA} --model_name_or_path {models[model]} --train_file {train} --learning_rate 0.01"
        flags += f" --test_file {write_jsonl(test, ROWS[task][::10])} --max_steps 15 --eval_strategy no --bf16 false"
        runs[form] = Job(root / form, flags).finish("", *[LARGE] * (form != "beside-its-base"))
        runs[form].test_file = test
    return runs


def answers_of(rows):
    return [row["prediction"].removeprefix("'") for row in rows]


def answers_in_the_test(run):
    return answers_of(read_table(run.results / "test_predictions.csv"))


@together
def test_pipeline_answers_as_the_test_did(runs):
    plain = {form: task for form, (task, *_) in FORMS.items() if form != "alone"}
    questions = [[task, str(runs[form].results / "model"), ROWS[task][::10]] for form, task in plain.items()]
    script = IN_FP32 + (KIT / "tests/predict/outside.py").read_text()
    answers = json.loads(subprocess.check_output([sys.executable, "-c", script], input=json.dumps(questions).encode()))
    for form, (guesses, _) in zip(plain, answers, strict=True):
        expected = answers_in_the_test(runs[form])
        assert guesses == (pytest.approx(list(map(float, expected)), rel=1e-4) if form == "numbers" else expected), form
        assert "predicts as the trained one does" in runs[form].output

    merged = runs["merged"].results / "model"
    assert "quantization_config" not in (merged / "config.json").read_text()
    assert len(list(merged.glob("model-*.safetensors"))) > 2


@together
def test_the_card_of_an_adapter_alone_has_the_lines_that_load_it_as_it_was_trained(runs):
    alone, whole = (runs[form].results / "model" for form in ("alone", "beside-its-base"))
    assert [path.name for path in alone.glob("*.safetensors")] == ["adapter_model.safetensors"]
    (lines,) = re.findall(r"```python\n(.*?)```", (alone / "README.md").read_text(), re.DOTALL)
    compare = f"""
ids = write.tokenizer("The job is held.", return_tensors="pt")
others = [pipeline("text-generation", each, tokenizer=each) for each in ["{whole}", folder]]
print([(write.model(**ids).logits - other.model(**ids).logits).abs().max().item() for other in others])
"""
    output = subprocess.check_output([sys.executable, "-c", IN_FP32 + lines + compare], cwd=runs["alone"].folder)
    from_the_whole, from_the_unrounded = json.loads(output)
    assert from_the_whole == 0 and from_the_unrounded > 0.01


@together
@pytest.mark.parametrize(
    ("form", "named", "is_quantized"),
    [
        ("alone", "model", True),
        ("beside-its-base", "model", True),
        ("merged", "model", False),
        ("merged", "model/adapter", True),
        ("classifier", "model --load_in_4bit", True),
    ],
)
def test_predict_knows_of_the_4_bits(runs, tmp_path, form, named, is_quantized):
    flags = f"--input_file {runs[form].test_file} --model_name_or_path {runs[form].results}/{named}"
    process = Job(tmp_path, flags + " --max_new_tokens 40" * (form != "classifier"), script=KIT / "predict.py").finish()
    assert answers_of(predictions(process.results)) == answers_in_the_test(runs[form])
    assert ("from weights in 4 bits" in process.output) == is_quantized


@together
@pytest.mark.parametrize("form", ["classifier", "text-to-text"])
def test_predict_refuses_an_adapter_that_needs_its_merged_model(runs, tmp_path, form):
    flags = f"--input_file {runs[form].test_file} --model_name_or_path {runs[form].results}/model/adapter"
    assert "Name the merged model" in Job(tmp_path, flags, script=KIT / "predict.py").start().wait(2).output


@together
@pytest.mark.parametrize(
    ("named", "is_said"), [("alone", True), ("merged/adapter", True), ("merged", False), ("beside-its-base", False)]
)
def test_a_run_says_when_it_starts_from_the_unquantized_base(runs, tmp_path, monkeypatch, named, is_said):
    warnings, (form, _, part) = [], named.partition("/")
    monkeypatch.setattr("htctune.log.log.warning", warnings.append)
    build(tmp_path, runs[form].results / "model" / part, "--task causal")
    assert any("unquantized base" in line for line in warnings) == is_said


@together
def test_a_delivered_model_starts_a_new_run_unless_rounding_would_undo_it(runs, tmp_path):
    for form in ("beside-its-base", "alone", "merged"):
        with pytest.raises(UserError, match="whose training would be lost"):
            build(tmp_path, runs[form].results / "model", QLORA)
    folder = runs["beside-its-base"].results / "model"
    trainer, rows = build(tmp_path, folder, "--task causal")
    assert all(p.requires_grad and p.dtype == torch.float32 for p in trainer.model.parameters())
    ids, delivered = torch.tensor([rows[0]["input_ids"]]), transformers.AutoModelForCausalLM.from_pretrained(folder)
    quantization.compute_in(torch.float32, delivered)
    torch.testing.assert_close(trainer.model.eval()(ids).logits, delivered(ids).logits, atol=1e-4, rtol=1e-4)


def test_a_base_that_was_saved_in_4_bits_gets_a_head_that_can_learn(tmp_path, decoder):
    rounding = transformers.BitsAndBytesConfig(**quantization.QUANTIZATION, llm_int8_skip_modules=["lm_head"])
    transformers.AutoModelForCausalLM.from_pretrained(decoder, quantization_config=rounding).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(decoder).save_pretrained(tmp_path)
    process = Job(tmp_path / "job", f"{QLORA} --model_name_or_path {tmp_path} --max_steps 2").finish()
    assert "predicts as the trained one does" in process.output


@pytest.mark.filterwarnings("ignore")
def test_a_base_that_was_saved_in_8_bits_is_unpacked(tmp_path, decoder):
    rounding, folder = transformers.BitsAndBytesConfig(load_in_8bit=True), tmp_path / "model"
    transformers.AutoModelForCausalLM.from_pretrained(decoder, quantization_config=rounding).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(decoder).save_pretrained(folder)
    unpacked, original = (build(tmp_path, each, "--task causal")[0].model.state_dict() for each in (folder, decoder))
    torch.testing.assert_close(unpacked, original, atol=1e-3, rtol=0)
    with pytest.raises(UserError, match="quantized in another way"):
        build(tmp_path, folder, QLORA)


def test_the_gradient_is_that_of_the_plain_batch_also_after_an_evaluation(tmp_path, decoder):
    trainer, rows = build(tmp_path, decoder, f"--task causal {QLORA} --token_budget 150")
    trainer.evaluate()
    assert_is_the_plain_batch(trainer, rows)
    assert quantization.count_quantized(trainer.model) == 2 * (4 * 32 * 32 + 3 * 32 * 64)


def test_each_kind_of_card_gets_the_same_4_bits(tmp_path, decoder, monkeypatch):
    found = []
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        monkeypatch.setattr(Hardware, "dtype", dtype)
        model = build(tmp_path, decoder, QLORA)[0].model
        assert model.dtype == dtype
        found.append([layer.weight.tolist() for layer in quantization.quantized_layers(model).values()])
    assert found[0] == found[1] == found[2] != []


def test_resume_is_exact_from_a_checkpoint_that_has_only_the_adapter(tmp_path, decoder):
    flags = f"--task causal {QLORA} --model_name_or_path {decoder} --max_steps 6 --eval_steps 2 --eval_strategy steps"
    job = Job(tmp_path / "job", flags)
    job.evict_at(3)
    extract_archive(job.store / "checkpoint-3.tar", tmp_path / "saved")
    assert all(".lora_" in name for name in load_file(tmp_path / "saved/model.safetensors"))
    assert "load_in_4bit" in job.start("--load_in_4bit false").wait(2).output
    assert job.finish().outcome == Job(tmp_path / "unbroken", flags).finish().outcome


def test_kernels_that_fail_their_test_send_the_job_to_another_machine(tmp_path, decoder, monkeypatch):
    monkeypatch.setattr("bitsandbytes.matmul_4bit", lambda inputs, *_: 2 * inputs)
    with pytest.raises(MachineError, match="wrong results"):
        build(tmp_path, decoder, QLORA)


def test_a_model_with_nothing_to_round_is_refused(tmp_path):
    with pytest.raises(UserError, match="no layers that can be quantized"):
        build(tmp_path, tiny.make_decoder(tmp_path / "falcon", config_class=transformers.FalconConfig), QLORA)


@together
@pytest.mark.parametrize("form", ["alone", "classifier"])
def test_a_base_that_has_changed_since_the_training_is_refused(runs, form):
    settings = Settings("run", model_name_or_path=str(runs[form].results / "model"), load_in_4bit=True)
    assert find_model(settings, {}).base
    with pytest.raises(UserError, match="has changed since"):
        find_model(settings, {}, pin=lambda _: "content of other weights")


def test_4_bits_need_an_adapter():
    with pytest.raises(UserError, match="load_in_4bit needs lora_rank"):
        read_settings(["run", "--load_in_4bit"])
