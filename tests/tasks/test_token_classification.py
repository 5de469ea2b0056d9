"""Each word keeps its tag, from the file to the tokens and the score."""

import json
import random
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress

import pytest
import transformers
from datasets import ClassLabel, Dataset, Features, List, Value

from htctune.data.labels.tags import entities_in
from htctune.errors import UserError
from tests.harness import KIT, Job
from tests.predict.rows import ROWS, near_copies, write_jsonl

TASK = "token_classification"
WORDS = ["Ada", "King", "Bob", "left", "#", "Rome"]
TAGS = ["B-person", "I-person", "B-person", "O", "O", "B-place"]
CONLL = "".join(f"{word}\t{tag}\n" for word, tag in zip(WORDS, TAGS, strict=True))


def word_tags(rows):
    return [[tag for tag, begins in zip(row["tags"], row["begins_word"], strict=True) if begins] for row in rows]


@pytest.mark.parametrize(
    "tags",
    [
        "B-a I-a B-a O B-b",
        "I-a I-a B-a O I-b",  # IOB1
        "B-a E-a S-a O S-b",  # BIOES
        "B-a L-a U-a O U-b",  # BILOU
        "I-a E-a I-a O I-b",  # IOE1
        "b_a i_A b_a o b_b",
        "B:a I:a B:a O B:b",
    ],
)
def test_bio_and_its_relatives_give_the_same_entities(tags):
    assert entities_in(tags.split(), "") == ([range(2), range(2, 3), range(4, 5)], ["a", "a", "b"])


def test_the_letter_may_come_last_or_be_missing():
    assert entities_in(["PER-B", "PER-I", "PER-B"], "") == ([range(2), range(2, 3)], ["PER", "PER"])
    assert entities_in(["PER", "PER", "LOC"], "") == ([range(2), range(2, 3)], ["PER", "LOC"])


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.conll", f"{CONLL}\t\n{CONLL}", ""),
        ("a.txt", f"\ufeff{CONLL}\n\n{CONLL}\n".replace("\n", "\r\n"), ""),
        ("a.tsv", f"# id = 1\n{CONLL}\n# id = 2\n{CONLL}", ""),
        ("eng.train", f"-DOCSTART- -X- O\n\n{CONLL}\n{CONLL}".replace("\t", " NN "), ""),
        ("a.iob", f"{CONLL}\n{CONLL}".replace("\t", ";"), "--separator semicolon"),
        ("a.conll", "\n".join([CONLL.replace("\n", "\t-\n")] * 2), "--columns tokens,tags,more"),
        ("a.tsv", f"word\ttag\n\n{CONLL}\n{CONLL}", ""),
        ("a.tsv", "Token\tNER_tag\tpos\n" + "\n".join([CONLL.replace("\n", "\tNN\n")] * 2), ""),
        ("a.jsonl", json.dumps({"tokens": WORDS, "ner_tags": TAGS}) * 2, ""),
        ("a.csv", "w,t\n" + f'"{WORDS}","{TAGS}"\n' * 2, "--text_column w --label_column t"),
    ],
)
def test_each_form_gives_the_same_rows(load_text, name, content, flags):
    data = load_text(TASK, name, content, flags)
    assert (data.labels, word_tags(data.train)) == (["person", "place"], [TAGS, TAGS])


def test_a_data_set_brings_its_names(load, tmp_path, bert):
    names = sorted(set(TAGS))
    features = Features({"tokens": List(Value("string")), "ner_tags": List(ClassLabel(names=names))})
    rows = Dataset.from_dict({"tokens": [WORDS], "ner_tags": [list(map(names.index, TAGS))]}, features)
    rows.to_parquet(tmp_path / "set/train.parquet")
    data, _ = load(bert, flags=f"--task {TASK} --dataset_name {tmp_path}/set")
    assert (data.labels, word_tags(data.train)) == (["person", "place"], [TAGS])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", "Ada\tB-a\nleft\n", "line 2: found 1 cell"),
        ("a.conll", "Wort\tKlasse\nAda\tB-a\n", "'Klasse' has no B- or I-"),
        ("a.conll", "Ada\tB-a\nleft\t0\n", "'0' is a number"),
        ("a.conll", "Ada\tO\n", "no entity to learn"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', r"2 word\(s\) and 1 tag"),
        ("a.jsonl", '{"text": "Ada left", "label": ["B-a", "O"]}', "expected a list for the whole sentence"),
        ("a.jsonl", '{"tokens": ["Ada", "left"], "label": [[0, 3, "a"]]}', "Spans go with a plain text"),
        ("a.csv", "text,label\nAda,person\n", "--task classification"),
    ],
)
def test_what_is_ambiguous_or_of_another_task_is_refused(load_text, name, content, message):
    with pytest.raises(UserError, match=message):
        load_text(TASK, name, content)


@pytest.mark.parametrize("task", ["classification", "multi_label", "regression"])
def test_other_tasks_name_this_one(load_text, task):
    for name, content in [("a.conll", CONLL), ("a.jsonl", json.dumps({"tokens": WORDS, "tags": TAGS}))]:
        with pytest.raises(UserError, match="--task token_classification"):
            load_text(task, name, content)


def test_a_damaged_file_gives_rows_or_a_message(load_text):
    draw, rows = random.Random(0), 0
    for _ in range(60):
        content = list(CONLL * 2)
        for _ in range(draw.randint(1, 3)):
            content[draw.randrange(len(content))] = draw.choice(["", *"\t\n \0#=[-é\u200b"])
        with suppress(UserError):
            rows += len(load_text(TASK, "a.conll", "".join(content)).train)
    assert rows > 10


def test_each_piece_has_its_words_tag(load_text, bert):
    row = load_text(TASK, "a.conll", CONLL).train[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    texts = defaultdict(list)
    for token, tag in zip(row["input_ids"], row["tags"], strict=True):
        texts[tag[2:]].append(token)
    assert tokenizer.decode(texts["person"]).replace(" ", "") == "AdaKingBob"
    assert tokenizer.decode(texts["place"]).strip() == "Rome" and len(texts["place"]) > 1
    assert [tag for tag in row["tags"] if tag.startswith("B-")] == ["B-person", "B-person", "B-place"]
    assert (row["tags"][0], row["tags"][-1]) == ("", "")


@pytest.mark.parametrize("limit", [4, 12, 30])
def test_a_long_sentence_loses_no_word(load_text, limit):
    whole = load_text(TASK, "a.conll", CONLL * 4).train[0]
    data = load_text(TASK, "a.conll", CONLL * 4, f"--max_length {limit}")
    assert [token for row in data.train for token in row["input_ids"][1:-1]] == whole["input_ids"][1:-1]
    assert [tag for tags in word_tags(data.train) for tag in tags] == TAGS * 4
    assert all(len(row["input_ids"]) <= limit and row["input_ids"][-1] == 2 for row in data.train)
    assert limit == 4 or not any(row["tags"][1].startswith("I-") for row in data.train)


def test_the_delivered_model_scores_what_the_run_reported(tmp_path, bert):
    rows = near_copies(ROWS[TASK])
    flags = f"--task {TASK} --model_name_or_path {bert} --validation_file {write_jsonl(tmp_path / 'held.jsonl', rows)}"
    flags += " --train_file data/names.conll"
    process = Job(tmp_path, f"{flags} --learning_rate 0.01 --max_steps 16 --bf16 false --eval_strategy no").finish()
    question = json.dumps([[TASK, str(process.results / "model"), rows]])
    outside = subprocess.check_output([sys.executable, "-P", KIT / "tests/predict/outside.py"], input=question.encode())
    f1 = json.loads(outside)[0][1]["f1"]
    assert 0.1 < f1 < 1 and process.record["metrics"]["eval_f1"] == pytest.approx(f1)


@pytest.mark.parametrize(("outside", "tags"), [("O", ["B-person", "O"]), ("OUT", ["person", "OUT"])])
def test_bare_tags_mark_entities_only_beside_an_o(load_text, outside, tags):
    data = load_text(TASK, "a.conll", f"Ada person\nleft {outside}\n\nRome place\nfell {outside}\n")
    assert word_tags(data.train)[0] == tags


@pytest.mark.parametrize("ids", ["1 2 3", "2-1 2-2 2-3", "doc doc doc"])
def test_a_column_of_ids_is_not_taken_for_the_words(load_text, bert, ids):
    lines = map(" ".join, zip(ids.split(), "abc", ["O", "O", "B-a"], strict=True))
    tokens = load_text(TASK, "a.conll", "\n".join(lines)).train[0]["input_ids"][1:-1]
    assert transformers.AutoTokenizer.from_pretrained(bert).decode(tokens) == "a b c"
