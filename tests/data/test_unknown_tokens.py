"""A model must be able to read the text that it trains on, is tested on, and predicts."""

import string

import pytest
import transformers

from htctune.errors import UserError
from htctune.storage.migrations import rules_of_begun_run
from tests import tiny
from tests.harness import KIT, Job
from tests.predict.rows import ROWS, read_table
from tests.tiny import CASES

THAI = read_table(CASES / "thai.csv")


@pytest.fixture(scope="module")
def english(tmp_path_factory):
    """A tiny BERT whose vocabulary has only ASCII."""
    folder, letters = tiny.make_bert(tmp_path_factory.mktemp("english")), string.ascii_lowercase + string.digits
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *letters, *(f"##{x}" for x in letters)]
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
    return folder


def test_thai_is_refused_with_the_share_an_example_and_a_model(load, english):
    message = r"ruin 100% of the text in the train data.*line 1: 'อา.*\[UNK\].*xlm-roberta-base.*--allow_unknown_tokens"
    with pytest.raises(UserError, match=message):
        load(english, THAI)
    assert len(load(english, THAI, "--allow_unknown_tokens")[0].train) == 12
    assert len(load(english, THAI, rules=rules_of_begun_run(2, {}))[0].train) == 12


def test_a_fifth_of_the_rows_is_too_much_wherever_they_stand(load, english):
    with pytest.raises(UserError, match=r"ruin (1[89]|2[012])%"):
        load(english, ROWS["classification"] * 20 + THAI * 50)


def test_an_emoji_in_each_row_passes_in_silence(load, english):
    data, _ = load(english, [row | {"text": row["text"] + " 🎉"} for row in ROWS["classification"]])
    assert not data.summary["remarks"]


def test_the_test_and_the_prediction_are_measured_too(tmp_path, english):
    job = Job(tmp_path / "train", f"--model_name_or_path {english} --max_steps 1 --train_file {CASES}/labels-hash.csv")
    labels = "--label_separator '' --validation_share 0"
    (test := tmp_path / "test.csv").write_text(f"text,label\n{THAI[0]['text']},delay\n")
    output = job.start(f"{labels} --test_file {test}").wait(2).output
    assert f"100% of the text in {test}" in output and "Training on" not in output
    flags = f"--model_name_or_path {job.finish(labels).results}/model --input_file {CASES}/thai.csv"
    predicting = Job(tmp_path / "predict", flags, script=KIT / "predict.py")
    assert "Unknown tokens ruin 100%" in predicting.start().wait(2).output
    predicting.finish("--allow_unknown_tokens")


@pytest.mark.parametrize("task", ["classification", "causal"])
def test_a_padding_token_that_the_model_lacks_is_not_used(tmp_path, task):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := tiny.make_decoder(tmp_path / "model"))
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(folder)
    process = Job(tmp_path / "job", f"--task {task} --model_name_or_path {folder} --max_steps 2").finish()
    assert transformers.AutoTokenizer.from_pretrained(process.results / "model").pad_token == "<|im_end|>"


def test_a_token_of_the_data_that_the_model_lacks_is_refused(load, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := tiny.make_bert(tmp_path / "model"))
    tokenizer.add_tokens(["<url>"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(UserError, match="has the token '<url>', but its weights have no place for it"):
        load(folder, [{"text": "see <url>", "label": label} for label in "ab"])


def test_a_few_rows_that_the_model_cannot_read_are_pointed_out(load, english):
    (remark,) = load(english, ROWS["classification"] + THAI[:5])[0].summary["remarks"]
    assert "cannot read about 4.0% of the rows" in remark and "line 121" in remark
