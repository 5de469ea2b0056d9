"""The table of cards in docs/large-models.md is what `htctune check` works out."""

import re
import shutil

import pytest
import torch
import transformers

from htctune.cli.check.findings import Findings
from htctune.cli.check.training_run import RunCheck
from htctune.cli.submit.request import parse_request
from tests.harness import KIT

# Llama 3.2 1B, and Llama 3.1 8B and 70B.
SHAPES = {
    "1B": (2048, 8192, 16, 32, True),
    "8B": (4096, 14336, 32, 32, False),
    "70B": (8192, 28672, 80, 64, False),
}
ROWS = re.findall(r"^\| `(.*)` \| (\d) \| (.*) \|$", (KIT / "docs/large-models.md").read_text(), re.MULTILINE)


@pytest.mark.parametrize("size", SHAPES)
def test_the_table_of_cards(kit, monkeypatch, decoder, size):
    shutil.copytree(decoder, kit / "data/model", dirs_exist_ok=True)
    names = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings"]
    shape = dict(zip(names, SHAPES[size], strict=True))
    config = transformers.LlamaConfig(vocab_size=128256, num_key_value_heads=8, max_position_embeddings=8192, **shape)
    config.save_pretrained(kit / "data/model")
    with torch.device("meta"):
        parameters = transformers.LlamaForCausalLM(config).num_parameters()
    monkeypatch.setattr("htctune.cli.check.preview.model_facts", lambda _: (parameters, False))
    monkeypatch.chdir(kit)

    found = []
    for flags, gpus, _ in ROWS:
        request = parse_request(
            ["--model_name_or_path=data/model", "--task=causal", "--max_length=2048", *flags.split()]
        )
        RunCheck(findings := Findings(), {"RequestGPUs": int(gpus)}, on_a_pool=True).check(request)
        said = " ".join(finding.text for finding in findings)
        found.append(re.search(r"gpu_memory=(\d+)GB", said)[1])
        assert ("will come without its base" in said) == ("--load_in_4bit" in flags)
    column = list(SHAPES).index(size)
    assert found == [cells.split(" | ")[column].replace(",", "") for *_, cells in ROWS] and len(found) > 5
