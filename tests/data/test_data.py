"""From rows to tokens: what is trained, what is counted, and what is refused."""

import shutil

import datasets
import pytest
import transformers

from htctune.errors import UserError
from tests import tiny
from tests.harness import KIT, Job
from tests.tiny import trained_text

SHARED = KIT.parent / "shared/data"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes."},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "assistant"},
    {"role": "assistant", "content": "assistant"},
]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (tiny.CHATML, "yes<|im_end|>\nassistant<|im_end|>\n"),
        (None, "yes<|im_end|>assistant<|im_end|>"),
        (
            "{% for m in messages %}{{ m.role + ':\n' + m.content + '\n' }}{% endfor %}",
            "assistant:\nyes\nassistant:\nassistant\n<|im_end|>",
        ),
        # As reasoning models do, this one renders the last turn unlike the others.
        (
            tiny.CHATML.replace("m.content", "('<think></think>\n' if loop.last else '') + m.content | trim"),
            "<think></think>\nyes<|im_end|>\n<think></think>\nassistant<|im_end|>\n",
        ),
    ],
    ids=["chatml", "no template", "no end token", "last turn differs"],
)
def test_only_answers_are_trained_with_their_end_token(load, tmp_path, template, expected):
    data, tokenizer = load(tiny.make_decoder(tmp_path / "model", template), [{"messages": CHAT}], "--task causal")
    assert trained_text(data.train[0], tokenizer) == expected
    assert tokenizer.pad_token == tokenizer.eos_token and tokenizer.chat_template


def test_assistant_turns_in_a_prompt_are_context(load, decoder):
    data, tokenizer = load(decoder, [{"prompt": CHAT[:4], "completion": CHAT[4:]}], "--task causal")
    assert trained_text(data.train[0], tokenizer) == "assistant<|im_end|>\n"


def test_plain_text_is_trained_whole_and_ended(load, decoder, tmp_path):
    (tmp_path / "a.txt").write_text("My job is idle\n\nMy disk is full\n")
    data, tokenizer = load(decoder, flags=f"--task causal --train_file {tmp_path}/a.txt --validation_share 0")
    assert [tokenizer.decode(row["input_ids"]) for row in data.train] == [
        "My job is idle<|im_end|>",
        "My disk is full<|im_end|>",
    ]
    assert all(row["trained"][1:] == [True] * (len(row["input_ids"]) - 1) for row in data.train)


def test_rows_without_a_target_are_counted_and_left_out(load, decoder):
    rows = [
        {"prompt": "x " * 99, "completion": "y"},
        {"prompt": "x", "completion": "y " * 99},
        {"prompt": "x", "completion": ""},
    ]
    counts = load(decoder, rows, "--task causal --max_length 32")[0].summary["train"]
    assert [counts[name] for name in ("rows", "truncated", "dropped_no_target", "dropped_empty")] == [1, 1, 1, 1]
    with pytest.raises(UserError, match="Raise --max_length"):
        load(decoder, rows[:1], "--task causal --max_length 32")


def test_pairs_are_shortened_to_the_models_limit_with_their_separators(load, bert):
    rows = [{"text": "x " * 500, "other": "job", "label": label} for label in "ab"]
    data, tokenizer = load(bert, rows, "--text_pair_column other --max_length 9999")
    row = data.train[0]
    assert len(row["input_ids"]) == data.summary["max_length"] == 128
    second = [token for token, kind in zip(row["input_ids"], row["token_type_ids"], strict=True) if kind]
    assert tokenizer.decode(second) == "job[SEP]"


@pytest.mark.parametrize("labels", [["neg", "pos"], [1, 2, 3, 4, 5], [-1, 0, 1], [2, 10, 100]])
def test_labels_keep_their_names_and_order(load, bert, labels):
    data, _ = load(bert, [{"text": "x", "label": label} for label in reversed(labels)])
    assert data.labels == list(map(str, labels))


def test_bad_labels_are_refused(load, bert, tmp_path):
    (tmp_path / "test.csv").write_text("text,label\nx,a\nx,c\n")
    with pytest.raises(UserError, match=r"test.csv, line 3: the label 'c' is in the validation data"):
        load(bert, [{"text": "x", "label": label} for label in "ab"], f"--validation_file {tmp_path}/test.csv")
    with pytest.raises(UserError, match="the limit is 10,000 labels"):
        load(bert, [{"text": "x", "label": number} for number in range(10_001)])
    with pytest.raises(UserError, match="Every row has the label 'a'"):
        load(bert, [{"text": "x", "label": "a"}])


def test_the_held_out_share_is_seeded_and_disjoint(load, bert):
    def split(flags):
        data, _ = load(bert, flags=flags)
        return [{tuple(row["input_ids"]) for row in part} for part in (data.train, data.validation)]

    train, validation = split("")
    assert (len(train), len(validation), train & validation) == (108, 12, set())
    assert split("--seed 1")[1] == validation != split("--data_seed 1")[1]


def test_shards_give_the_weights_of_one_file(job, unbroken, tmp_path):
    header, *lines = (KIT / "data/sample.csv").read_text().splitlines(True)
    for index in range(4):
        (tmp_path / f"part{index}.csv").write_text(header + "".join(lines[30 * index : 30 * index + 30]))
    assert job.finish(f"--train_file '{tmp_path}/part*.csv'").outcome == unbroken.outcome


def test_a_data_set_with_configurations_splits_and_class_names(load, bert, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["z", "a"])})
    for split, labels in {"train": [0, 1, 1, -1], "test": [1, 0]}.items():
        rows = datasets.Dataset.from_dict({"text": [split] * len(labels), "label": labels}, features)
        rows.to_parquet(tmp_path / f"set/small/{split}.parquet")
    (tmp_path / "set/README.md").write_text("---\nconfigs:\n- config_name: small\n  data_dir: small\n---\n")
    flags = f"--dataset_name {tmp_path}/set --dataset_config small --validation_split"
    data, _ = load(bert, flags=f"{flags} test[:1]")
    assert (data.labels, list(data.train["label"]), list(data.validation["label"])) == (
        ["z", "a"],
        ["z", "a", "a"],
        ["a"],
    )
    with pytest.raises(UserError, match=r"(?s)Unknown split.*--validation_split"):
        load(bert, flags=f"{flags} dev")


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public data in ../shared/data")
@pytest.mark.parametrize(
    ("name", "flags", "rows"),
    [
        ("banking77_train.csv", "--label_column category", 10003),
        ("banking77_test.csv", "--label_column category", 3080),
        ("imdb_train.tsv", "--label_column sentiment", 1707),
        ("imdb_test.tsv", "--label_column Sentiment", 488),
        ("gsm8k_train.jsonl", "--task causal --prompt_column question --completion_column answer", 7473),
        ("gsm8k_test.jsonl", "--task causal --prompt_column question --completion_column answer", 1319),
        ("sharegpt_fastchat.json", "--task causal", 500),
    ],
)
def test_public_files_train_as_they_are(tmp_path, decoder, name, flags, rows):
    flags += f" --model_name_or_path {decoder} --train_file {SHARED / name} --max_steps 2 --validation_share 0.01"
    counts = Job(tmp_path, flags).finish().record["data"]["train"]
    assert (counts["rows"] + counts["dropped_no_target"], counts["dropped_empty"]) == (rows, 0)


def test_a_tokenizer_that_is_written_in_python(load, bert, tmp_path):
    (tmp_path / "model").mkdir()
    shutil.copy(bert / "config.json", tmp_path / "model")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "model")
    data, _ = load(tmp_path / "model", [{"text": "abcdef", "label": label} for label in "ab"], "--max_length 4")
    assert data.train[0]["input_ids"] == [100, 101, 102, 1]
