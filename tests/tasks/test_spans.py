"""Entities are spans of the user's own text, in any script, and tags that mark no entities stay as they are."""

import json
import re
import subprocess
import sys

import pytest
import torch
import transformers

from htctune.data.formats.files import read_file
from htctune.data.rows import ReadOptions
from htctune.data.words import find_words, joined
from htctune.errors import UserError
from htctune.storage.migrations import rules_of_begun_run
from tests import tiny
from tests.harness import KIT, Job
from tests.predict.rows import predictions, read_table, write_jsonl
from tests.tiny import CASES

TASK = "token_classification"
TEXT = "Mira works at Harbour Bank."
NAMES = ["B-PER", "O", "O", "B-ORG", "I-ORG", "O"]


def tags_in(data):
    return [[tag for tag, begins in zip(row["tags"], row["begins_word"], strict=True) if begins] for row in data.train]


def trained_by_heart(folder, model, path):
    flags = f"--task {TASK} --model_name_or_path {model} --train_file {path} --validation_share 0 --bf16 false"
    return Job(folder / "train", f"{flags} --learning_rate 0.01 --max_steps 80").finish().results / "model"


def predicted(folder, model, path):
    flags = f"--model_name_or_path {model} --input_file {path} --output_format jsonl"
    return predictions(Job(folder / "predict", flags, script=KIT / "predict.py").finish().results)


def by_the_card(model, texts):
    """Runs the model card's code in a new process, once for each text."""
    code = re.search(r"```python\n(.*?)```", (model / "README.md").read_text(), re.DOTALL)[1]
    setup, _, use = re.sub("folder = .*", f"folder = {str(model)!r}", code, count=1).partition('text = "Your text"')
    script = setup + "".join(f"text = {text!r}{use}" for text in texts)
    return list(map(eval, subprocess.check_output([sys.executable, "-P", "-c", script], text=True).splitlines()))


def as_the_card_prints(row):
    return [(*entity.split(": ", 1), *span) for entity, span in zip(row["entities"], row["offsets"], strict=True)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("AT&T's cafe\u0301", ["AT", "&", "T", "'", "s", "cafe\u0301"]),
        ("小明用GPU2。", ["小", "明", "用", "GPU2", "。"]),
        ("Co\u00adla \u200b -", ["Co\u00adla", "-"]),
        ("コーヒーを", ["コ", "ー", "ヒ", "ー", "を"]),
        ("ที่นี่", ["ที่", "นี่"]),
        ("서울에서 दिल्ली", ["서울에서", "दिल्ली"]),
    ],
)
def test_the_words_of_each_script(text, words):
    assert [text[start:end] for start, end in find_words(text, None)] == words


def test_words_are_joined_as_their_script_does():
    assert joined(["北京", "大学", "of", "art"]) == ("北京大学 of art", [(0, 2), (2, 4), (5, 7), (8, 11)])


@pytest.mark.parametrize(
    "fields",
    [
        {"label": [[14, 26, "ORG"], [0, 4, "PER"]]},
        {"labels": [[0, 5, "PER"], [13, 26, "ORG"], [13, 26, "ORG"]]},
        {"label": '[[0, 4, "PER"], [14, 26, "ORG"]]'},
        {
            "entities": [
                {"start_offset": s, "end_offset": e, "label": k} for s, e, k in [(0, 4, "PER"), (14, 26, "ORG")]
            ]
        },
        {"label": [{"start": s, "end": e, "labels": [k]} for s, e, k in [(0, 4, "PER"), (14, 26, "ORG")]]},
        {
            "tokens": [{"text": "Mira", "start": 0, "end": 4, "id": 0}],
            "spans": [{"start": 0, "end": 4, "label": "PER"}, {"start": 14, "end": 26, "label": "ORG"}],
            "answer": "accept",
        },
    ],
    ids=lambda fields: str(fields)[:25],
)
def test_each_tools_spans_give_the_same_tags(load, bert, fields):
    data, _ = load(bert, [{"text": TEXT} | fields], f"--task {TASK}")
    assert tags_in(data) == [NAMES] and not data.summary["remarks"]


def test_prodigy_keeps_only_what_was_accepted(load, bert):
    span = {"spans": [{"start": 0, "end": 4, "label": "PER"}]}
    rows = [span | {"answer": "accept"}, {"answer": "accept"}, span | {"answer": "reject"}, {"answer": "ignore"}]
    data, _ = load(bert, [{"text": "Mira left"} | row for row in rows], f"--task {TASK}")
    assert tags_in(data) == [["B-PER", "O"], ["O", "O"]]


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([[14, 26, "ORG"], [14, 21, "LOC"]], "overlaps another"),
        ([[14, 99, "ORG"]], "lies outside the text of 27"),
        ([[0, 3, "PER"]], "inside a word, as in 4 of 4 rows"),
        ([[0, "PER"]], "expected a span"),
    ],
)
def test_spans_that_cannot_be_right_are_refused(load, bert, spans, message):
    with pytest.raises(UserError, match=message):
        load(bert, [{"text": TEXT, "label": spans}] * 4, f"--task {TASK}")


def test_the_spans_of_doccano_come_back_as_they_went_in(tmp_path, bert):
    rows = predicted(tmp_path, trained_by_heart(tmp_path, bert, CASES / "spans.jsonl"), CASES / "spans.jsonl")
    assert [row["offsets"] for row in rows] == [[span[:2] for span in row["label"]] for row in rows]
    assert rows[0]["entities"] == ["PER: Mira", "ORG: Harbour Bank"]


def test_names_keep_their_characters_and_the_card_gives_the_same(tmp_path, bert):
    texts = [row["text"] for row in read_table(CASES / "names-corpus.csv")]
    names = [["Maeve O'Connell", "Winston-Salem", "U.S."], ["AT&T", "Rolls-Royce", "St. Louis"]]
    rows = [
        {"text": text, "label": [[text.index(name), text.index(name) + len(name), "name"] for name in own]}
        for text, own in zip(texts, names, strict=True)
    ]
    model = trained_by_heart(tmp_path, bert, write_jsonl(tmp_path / "spans.jsonl", rows))
    texts += [row["text"] for row in read_table(CASES / "names-plain.csv")] + ["\r\n ".join(texts * 9)]
    found = predicted(tmp_path, model, write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in texts]))
    assert [row["entities"] for row in found[:2]] == [[f"name: {name}" for name in own] for own in names]
    assert len(found[-1]["entities"]) > 20 and by_the_card(model, texts) == list(map(as_the_card_prints, found))


def test_chinese_names_are_found_in_plain_text(tmp_path, bert):
    first, _ = predicted(tmp_path, trained_by_heart(tmp_path, bert, CASES / "zh-chars.jsonl"), CASES / "zh-corpus.csv")
    assert as_the_card_prints(first) == [("PER", "小明", 0, 2), ("LOC", "北京", 6, 8)]


def test_segmented_chinese_is_trained_as_a_plain_text_is_predicted(load, bert):
    rows = [{"tokens": ["小明", "去", "北京"], "tags": ["B-PER", "O", "B-LOC"]}]
    for rules, text in {3: "小 明 去 北 京", 2: "小明 去 北京"}.items():
        data, tokenizer = load(bert, rows, f"--task {TASK}", rules_of_begun_run(rules, {}))
        assert tokenizer.decode(data.train[0]["input_ids"][1:-1]) == text and tags_in(data) == [rows[0]["tags"]]


def test_parts_of_speech_come_out_as_they_went_in_and_are_scored_by_word(tmp_path, bert):
    model = trained_by_heart(tmp_path, bert, CASES / "word-classes.conll")
    assert list(json.loads((model / "config.json").read_text())["label2id"]) == ["ADJ", "NOUN", "VERB"]
    (path := tmp_path / "held.conll").write_text("Big ADJ\nred ADJ\ndogs NOUN\nbark NOUN\n. ADJ\n")
    (row,) = predicted(tmp_path, model, path)
    assert row["prediction"][:4] == ["ADJ", "ADJ", "NOUN", "VERB"] and "entities" not in row
    metrics = json.loads(next(tmp_path.glob("predict/**/run.json")).read_text())["metrics"]
    assert metrics["test_accuracy"] == (3 + (row["prediction"][4] == "ADJ")) / 5
    assert by_the_card(model, ["Big red dogs bark."]) == [list(zip(row["words"], row["prediction"], strict=True))]


def test_a_run_that_began_on_parts_of_speech_as_entities_goes_on_so(load, bert):
    flags = f"--task {TASK} --train_file {CASES}/word-classes.conll --validation_share 0"
    assert tags_in(load(bert, flags=flags, rules=rules_of_begun_run(2, {}))[0])[0][:2] == ["B-ADJ", "I-ADJ"]


def test_residues_are_tagged_with_the_tokenizer_of_esm(tmp_path):
    (folder := tmp_path / "esm").mkdir()
    (folder / "vocab.txt").write_text(
        "\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTIDPKQNFYMHWC", "<mask>"])
    )
    transformers.EsmTokenizer(str(folder / "vocab.txt")).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.EsmConfig(vocab_size=25, pad_token_id=1, mask_token_id=24, **tiny.SIZE)
    transformers.EsmForMaskedLM(config).save_pretrained(folder)
    model = trained_by_heart(tmp_path, folder, CASES / "residues.conll")
    rows = predicted(tmp_path, model, write_jsonl(tmp_path / "plain.jsonl", [{"text": "MKLAEG"}, {"text": "MVITG"}]))
    assert ["".join(row["prediction"]) for row in rows] == ["CCHHHC", "CEEEC"]
    assert by_the_card(model, ["MKLAEG"]) == [list(zip("MKLAEG", "CCHHHC", strict=True))]


def sentences(path, label="tags"):
    return [tuple(row.cells.values()) for row in read_file(path, [{"words": "tokens", "label": label}], ReadOptions())]


@pytest.mark.parametrize("name", ["two-layers.conll", "source-comments.tsv"])
def test_the_main_layer_is_read(name):
    assert sentences(CASES / name)[0] == ("Harbour Bank hired Mira .".split(), "B-ORG I-ORG O B-PER O".split())


@pytest.mark.parametrize(
    "content",
    [
        "#1 NNP B-NP O\nAda NNP I-NP B-PER\n",
        '"#1"\t"O"\n"Ada"\t"B-PER"\n',
        "# newdoc\n#1 O\nAda B-PER\n",
        "#begin document (a); part 000\na 0 0 #1 O\na 0 1 Ada B-PER\n\n#end document\n",
        "# id 17\tdomain=en\n#1 _ _ O\nAda _ _ B-PER\n",
        "# a comment on its own\n\n1\t#1\tO\t-\tme\n2\tAda\tB-PER\t-\tme\n",
    ],
)
def test_comments_ids_and_chunks_are_passed_over(tmp_path, content):
    (tmp_path / "a.conll").write_text(content)
    assert sentences(tmp_path / "a.conll") == [(["#1", "Ada"], ["O", "B-PER"])]


def test_conllu_gives_its_words_and_parts_of_speech(tmp_path):
    lines = ["1-2 zum _ _ _", "1 zu zu ADP APPR", "2 dem der DET ART", "2.1 x _ _ _", "3 # # SYM XY"]
    body = "".join("\t".join([*line.split(), *"_____"]) + "\n" for line in lines)
    (path := tmp_path / "a.conllu").write_text(f"# newdoc\n# text = zum #\n{body}\n")
    assert sentences(path) == [(["zu", "dem", "#"], ["ADP", "DET", "SYM"])]
    assert sentences(path, "xpos")[0][1] == ["APPR", "ART", "XY"]


def test_sentences_that_are_not_annotated_are_dropped(load, bert):
    rows = [{"tokens": ["a", "b"], "tags": tags} for tags in (["DET", "NOUN"], ["_", "_"], ["DET", "?"])]
    assert tags_in(load(bert, rows, f"--task {TASK} --missing_values ?")[0]) == [["DET", "NOUN"]]
