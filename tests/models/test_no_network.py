"""A job runs only the code that it brought along, also where transformers takes its paths for a GPU."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import sentencepiece
import torch
import transformers

from tests import tiny
from tests.cli.test_command import htctune
from tests.harness import KIT, Job
from tests.servers import Service
from tests.trainers import assert_is_the_plain_batch, build

# Makes transformers choose kernels as it does on an A100.
AS_ON_CUDA = """
import torch
from transformers.integrations import hub_kernels
hub_kernels.get_device_type = lambda *_: "cuda"
torch.cuda.get_device_capability = lambda *_, **__: (8, 0)
"""
TRAIN = f"import runpy; runpy.run_path('{KIT}/train.py', run_name='__main__')"


@pytest.fixture
def network(tmp_path):
    """Counts what is sent to the Hub or, as their proxy, to any other address."""
    with Service().serving() as network:
        network.status = 404
        routes = ["HF_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"]
        network.environment = dict.fromkeys(routes, network.url) | {"HF_HOME": str(tmp_path / "empty")}
        yield network


def run_python(code, folder, network, *arguments):
    """Without run.sh, which has switches of its own."""
    (folder / "script.py").write_text(code)
    environment = os.environ | network.environment | {"PYTHONPATH": str(KIT), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "script.py", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def with_config(model, folder, **changes):
    config = shutil.copytree(model, folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


def test_without_the_kit_such_a_model_asks_the_hub_for_code(tmp_path, decoder, network):
    load = f"import transformers; transformers.AutoModelForCausalLM.from_pretrained('{decoder}').train()"
    run_python(AS_ON_CUDA + load, tmp_path, network)
    assert any("kernels" in path for path, _ in network.requests)


@pytest.mark.parametrize(("model", "flags"), [("bert", ""), ("decoder", "--task causal --lora_rank 2 --merge_lora")])
def test_a_packed_run_asks_for_nothing(tmp_path, request, hub, network, model, flags):
    hub.push(request.getfixturevalue(model))
    flags = ["--model_name_or_path", "lab/model", *flags.split()]
    htctune(tmp_path, "pack", *flags, **hub.environment)
    done = run_python(AS_ON_CUDA + TRAIN, tmp_path, network, "run", *flags)
    assert (done.returncode, network.requests) == (0, []), done.stderr
    assert (tmp_path / "results/run/model/model.safetensors").exists()


@pytest.mark.parametrize("attention", ["kernels-community/flash-attn2", "flash_attention_2"])
def test_a_config_cannot_ask_for_kernels(tmp_path, decoder, attention):
    """The fork server is offline, so a request would end the job."""
    model = with_config(decoder, tmp_path / "model", attn_implementation=attention)
    assert Job(tmp_path, f"--task causal --max_steps 2 --model_name_or_path {model}").finish().record["step"] == 2


class TorchOnAnH100:
    cuda = SimpleNamespace(is_available=lambda: True, get_device_capability=lambda *_: (9, 0), empty_cache=lambda: None)

    def __getattr__(self, name):
        return getattr(torch, name)


@pytest.mark.parametrize(("method", "quantizer"), [("fp8", "finegrained_fp8"), ("mxfp4", "mxfp4")])
def test_quantized_weights_are_unpacked_on_a_new_card_too(tmp_path, decoder, monkeypatch, method, quantizer):
    module = f"transformers.quantizers.quantizer_{quantizer}"
    monkeypatch.setattr(f"{module}.torch", TorchOnAnH100())
    monkeypatch.setattr(f"{module}.get_current_accelerator", lambda: torch.device("cuda"), raising=False)
    monkeypatch.setattr(f"{module}.is_triton_available", lambda *_: True, raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = with_config(decoder, tmp_path / "model", quantization_config={"quant_method": method})
    assert_is_the_plain_batch(*build(tmp_path, model, "--task causal"))


def test_a_local_data_set_and_a_late_import_ask_for_nothing(tmp_path, bert, network):
    (tmp_path / "set").mkdir()
    shutil.copy(KIT / "data/sample.csv", tmp_path / "set/train.csv")
    fetch = "\nfrom transformers.integrations.hub_kernels import get_kernel; get_kernel('kernels-community/rwkv')"
    done = run_python(TRAIN + fetch, tmp_path, network, "run", "--model_name_or_path", bert, "--dataset_name", "set")
    assert "Finished at step 140" in done.stdout and "ImportError" in done.stderr and not network.requests


def test_the_image_can_read_a_tokenizer_that_is_only_a_sentencepiece_file(tmp_path):
    config = transformers.DebertaV2Config(vocab_size=300, pooler_hidden_size=32, **tiny.SIZE)
    transformers.DebertaV2Model(config).save_pretrained(model := tmp_path / "model")
    special = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
    names = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    options = {"input": KIT / "data/sample.csv", "vocab_size": 250, "minloglevel": 2, **special, **names}
    with (model / "spm.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(model_writer=file, **options)
    assert Job(tmp_path, f"--max_steps 2 --model_name_or_path {model}").finish().record["data"]["train"]["rows"] == 120
    assert "\nsentencepiece==" in (KIT / "requirements.txt").read_text()
