"""Several labels for a text are read in each of their forms, and come home as independent scores."""

import csv

import pytest
from datasets import ClassLabel, Dataset, Features, List, Value

from htctune.errors import UserError
from tests.harness import KIT, Job, ask_pipeline, events
from tests.predict.rows import near_copy

SAMPLE = KIT / "data/requests.csv"


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.csv", "text,label\nx,a;b\ny,\nz,b\n", ""),
        ("a.csv", 'text,labels\nx,"a, b,"\ny, \nz,b\n', ""),
        ("a.tsv", "x\ta|b\ny\t\nz\tB\n", "--columns text,label"),
        ("a.csv", "text,label\nx,\"['a', 'b']\"\ny,[]\nz,['b']\n", ""),
        ("a.csv", "text,label\nx,['a' 'b']\ny,[]\nz,[b]\n", ""),
        ("a.tsv", "text\tlabel\nx\t('a', 'b')\ny\t()\nz\t('b',)\n", ""),
        ("a.tsv", "text\tlabel\nx\t{'b', 'a'}\ny\tset()\nz\t{'b'}\n", ""),
        ("a.tsv", "text\tlabel\nx\t{a,b}\ny\t{}\nz\t{b}\n", ""),
        ("a.tsv", 'text\tlabel\nx\tc("a", "b")\ny\t\nz\tb\n', ""),
        ("a.jsonl", '{"text":"x","label":["a","b"]}{"text":"y","label":[]}{"text":"z","label":"b"}', ""),
        ("a.csv", "b,text,A\n1,x,TRUE\n0,y,\n1.0,z,no\n", "--label_columns a,b"),
    ],
)
def test_each_form_gives_the_same_rows(load_text, name, content, flags):
    data = load_text("multi_label", name, content, flags)
    assert (data.labels, list(data.train["classes"])) == (["a", "b"], [["a", "b"], [], ["b"]])
    assert data.summary["label_counts"] == {"a": 1, "b": 2, "(no label)": 1}


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ('text,label\nx,"a, b; c"\n', "", "line 2.*two kinds of separator"),
        ('text,label\nx,"[0, 1, 0]"\n', "", "line 2.*--label_columns"),
        ("text,label\nx,[0. 1. 0.]\n", "", "line 2.*--label_columns"),
        ('text,label\nx,"{""choices"": [""a"", ""b""]}"\n', "", "line 2.*cannot read the list"),
        ('text,label\nx,"health (body, mind), work"\n', "", "line 2.*inside brackets"),
        ("text,a,b\nx,1,2\n", "--label_columns a,b", "line 2, column 'b': expected 0 or 1"),
        ("text,a,b\nx,1,0\n", "", "--label_columns"),
        ("text,label\nx,\ny,\n", "", "two or more labels"),
        ("text,label\n" + "".join(f"x,{n / 7}\n" for n in range(20)), "", "--task regression"),
        ("tokens,tags\nx,O\n", "", "--task token_classification"),
    ],
)
def test_what_is_ambiguous_or_of_another_task_is_refused(load_text, content, flags, message):
    with pytest.raises(UserError, match=message):
        load_text("multi_label", "a.csv", content, flags)


def test_brackets_inside_labels_stay(load_text):
    data = load_text("multi_label", "a.csv", "text,label\nx,(a) work;pay (low)\ny,joy/rage\n")
    assert data.labels == ["(a) work", "joy/rage", "pay (low)"]


def test_early_stopping_waits_while_f1_is_still_zero(tmp_path, bert):
    rows = tmp_path / "rows.csv"
    rows.write_text("text,label\n" + "held,a\nidle,b\nrunning,c\ndone,d\n" * 4)
    flags = f"--task multi_label --model_name_or_path {bert} --train_file {rows} --fit_head false"
    flags += f" --validation_file {near_copy(rows, tmp_path)}"
    flags += " --learning_rate 0.005 --max_steps 100 --eval_steps 2 --early_stopping_patience 2"
    process = Job(tmp_path, flags).finish()
    scores = [event["eval_micro_f1"] for event in events(process.results) if "eval_micro_f1" in event]
    assert scores[:3] == [0, 0, 0] and process.record["metrics"]["eval_micro_f1"] == max(scores) > 0
    assert "stopped early" in process.output


def test_a_data_set_brings_its_names(load, tmp_path, bert):
    features = Features({"text": Value("string"), "labels": List(ClassLabel(names=["joy", "fear"]))})
    rows = Dataset.from_dict({"text": ["x", "y", "z"], "labels": [[0, 1], [], [1]]}, features)
    rows.to_parquet(tmp_path / "set/train.parquet")
    data, _ = load(bert, flags=f"--task multi_label --dataset_name {tmp_path}/set --validation_share 0")
    assert (data.labels, list(data.train["classes"])) == (["joy", "fear"], [["fear", "joy"], [], ["fear"]])


@pytest.mark.parametrize("seed", range(3))
def test_each_label_stays_in_training(load, bert, seed):
    rows = [{"text": f"row {n}", "label": [f"l{n % 6}", f"l{n // 2}"] * (n < 20)} for n in range(40)]
    data, _ = load(bert, rows, f"--task multi_label --validation_share 0.7 --data_seed {seed}")
    assert len(data.validation) == 28
    assert {label for labels in data.train["classes"] for label in labels} == set(data.labels)


def test_pipeline_gives_independent_scores_and_the_runs_metrics(tmp_path, bert):
    held = near_copy(SAMPLE, tmp_path)
    flags = f"--task multi_label --model_name_or_path {bert} --train_file {SAMPLE} --validation_file {held}"
    process = Job(tmp_path, f"{flags} --learning_rate 0.01 --max_steps 50 --bf16 false --eval_strategy no").finish()
    with held.open() as file:
        texts, cells = zip(*list(csv.reader(file))[1:], strict=True)
    answers = ask_pipeline("text-classification", process.results / "model", texts, top_k=None)
    guesses = {(n, each["label"]) for n, answer in enumerate(answers) for each in answer if each["score"] > 0.5}
    truths = {(n, label) for n, cell in enumerate(cells) for label in cell.split(";") if label}

    def f1(*labels):
        true, guessed = ({pair for pair in pairs if pair[1] in labels} for pairs in (truths, guesses))
        return 2 * len(true & guessed) / (len(true) + len(guessed))

    labels, metrics = {label for _, label in truths}, process.record["metrics"]
    assert len(guesses) > len({n for n, _ in guesses})
    assert metrics["eval_micro_f1"] == pytest.approx(f1(*labels))
    assert metrics["eval_macro_f1"] == pytest.approx(sum(map(f1, labels)) / len(labels))


def test_early_stopping_waits_while_every_row_gets_the_usual_label(tmp_path, bert):
    rows = tmp_path / "rows.csv"
    rows.write_text("text,label\n" + "held,a\nidle,a\nrunning,a;b\ndone,c\n" * 4)
    flags = f"--task multi_label --model_name_or_path {bert} --train_file {rows} --fit_head false"
    flags += f" --validation_file {near_copy(rows, tmp_path)}"
    job = Job(tmp_path, f"{flags} --learning_rate 1e-5 --max_steps 5 --eval_steps 1 --early_stopping_patience 2")
    job.evict_at(2)
    process = job.finish()
    assert process.record["step"] == 5 and process.record["metrics"]["eval_micro_f1"] == pytest.approx(2 / 3)
    assert "micro_f1 never rose above that of guessing" in process.output
