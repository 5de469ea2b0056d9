"""A sweep repeats each setting over seeds and folds, and the report ranks their means."""

import csv
import io
import json
import re
import shlex
import shutil

import numpy as np
import pytest
import yaml
from rich.console import Console

from htctune.cli.report.markup import as_latex, as_markdown, print_table
from htctune.cli.report.methods import describe_methods
from htctune.cli.study.reuse import has_work_left
from htctune.cli.study.sweep_file import read_sweep
from htctune.cli.submit.request import Request, parse_request
from htctune.errors import UserError
from htctune.storage.record import Record, Start
from htctune.storage.sweep_membership import SweepMembership
from tests.cli.test_command import htctune
from tests.harness import Job, read_record
from tests.predict.rows import write_csv


def runs_of(folder, **sweep):
    (folder / "s.yaml").write_text(yaml.safe_dump(sweep))
    return {request.run: request.values for request in read_sweep(folder / "s.yaml", parse_request([]), 100).requests}


def test_each_setting_gets_every_seed_and_fold(tmp_path):
    grid = {"batch_size": [8, 16, 32]}
    plain, repeated = (runs_of(tmp_path, grid=grid, samples=2, **more) for more in ({}, {"seeds": 2, "folds": 3}))
    assert repeated == {
        f"{name}-seed{seed}-fold{fold}": values | {"folds": "3", "seed": seed, "fold": fold}
        for name, values in plain.items()
        for seed in ("42", "43")
        for fold in "123"
    }
    assert repeated.keys() < runs_of(tmp_path, grid=grid, samples=2, seeds=3, folds=3).keys()
    assert [values["seed"] for values in runs_of(tmp_path, seeds=2, seed=0).values()] == ["0", "1"]


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"seeds": 0}, "1 or more"),
        ({"seeds": [1, 2]}, "seeds"),
        ({"seeds": 2, "grid": {"seed": [1]}}, "cannot go with `seed`"),
        ({"seeds": 21, "folds": 5}, "105 runs"),
        ({"seeds": None}, "needs `grid:`"),
    ],
)
def test_mistakes_in_a_sweep(tmp_path, sweep, message):
    with pytest.raises(UserError, match=message):
        runs_of(tmp_path, **sweep)


def test_a_sweep_leaves_a_run_at_its_pause(tmp_path, classify, monkeypatch):
    monkeypatch.chdir(Job(tmp_path, classify, staging=False).finish("--pause_at_step 2").folder)
    requests = [
        Request("run", {"pool": "local"}, values) for values in ({"pause_at_step": "2"}, {"pause_at_step": "4"}, {})
    ]
    assert list(map(has_work_left, requests)) == [False, True, True]


@pytest.fixture(scope="module")
def swept(tmp_path_factory, bert):
    root = tmp_path_factory.mktemp("swept")
    sweep = {"model_name_or_path": str(bert), "max_steps": 2, "grid": {"learning_rate": [1e-3, 1e-2]}}
    for name, values in runs_of(root, seeds=2, folds=2, **sweep).items():
        flags = shlex.join(f"--{flag}={value}" for flag, value in values.items())
        folder = Job(root, flags, staging=False, run=name).finish().folder
    return folder


@pytest.fixture
def folder(swept, tmp_path):
    return shutil.copytree(swept, tmp_path / "sandbox")


def table(folder, *flags):
    return json.loads(htctune(folder, "report", "--format=json", "--by=setting", "--sort=loss", *flags))


def test_a_row_has_the_mean_and_spread_of_its_runs(folder):
    records = [read_record(path) for path in (folder / "results").glob("s-*")]
    rows = table(folder)
    assert [(row["state"], row["runs"]) for row in rows] == [("finished", 4)] * 2 and "seed" not in rows[0]
    assert rows[0]["eval_loss"] < rows[1]["eval_loss"]
    for row in rows:
        own = [record for record in records if record["settings"]["learning_rate"] == row["learning_rate"]]
        losses = [record["metrics"]["eval_loss"] for record in own]
        assert (row["eval_loss"], row["eval_loss_sd"]) == pytest.approx((np.mean(losses), np.std(losses, ddof=1)))
    assert f"| {rows[0]['eval_loss']:.3f} (SD " in htctune(folder, "report", "--format=markdown", "--sort=loss")
    page = (folder / "results/report.html").read_text()
    assert page.count('<g stroke="#0072b2"') == page.count('<g stroke="#d55e00"') > 4
    assert len(list(csv.DictReader(io.StringIO(htctune(folder, "report", "--format=csv"))))) == 8


def test_every_table_has_the_interval_of_a_mean_its_rows_and_a_legend(folder):
    row = table(folder)[0]
    assert row["n_eval"] == 120
    assert 0 <= row["eval_accuracy_low"] < row["eval_accuracy"] - 0.05 < row["eval_accuracy_high"] - 0.1 <= 0.9
    texts = [htctune(folder, "report", f"--format={form}") for form in ("markdown", "latex")]
    for text in [*texts, (folder / "results/report.html").read_text()]:
        assert f"({row['eval_accuracy_low']:.2f} to {row['eval_accuracy_high']:.2f})" in text and "interval" in text
        assert "120 validation rows" in text and re.search(r"learning\\?_rate 0.001", text) and " +3" not in text
    assert "restart" not in text.partition("</style>")[2]


def test_a_default_is_shown_by_its_value(folder, bert):
    for run, flags in {"plain": "", "decayed": "--weight_decay 0.1"}.items():
        Job(folder.parent, f"--model_name_or_path {bert} --max_steps 1 {flags}", staging=False, run=run).finish()
    table = htctune(folder, "report", "plain", "decayed", "--format=markdown")
    assert sorted(re.findall(r"^\| (weight.*?) \|", table, re.MULTILINE)) == [r"weight\_decay 0", r"weight\_decay 0.1"]


def test_folds_dispute_the_labels_that_were_swapped(tmp_path, bert):
    rows = [
        {"id": f"r{n}", "text": f"{word} " * 3 + f"{n}", "label": word} for n, word in enumerate(["job", "my"] * 30)
    ]
    rows[4]["label"], rows[7]["label"] = "my", "job"
    flags = (
        f"--model_name_or_path {bert} --train_file {write_csv(tmp_path / 'rows.csv', rows)} --folds 2 --max_steps 30"
    )
    for fold in (1, 2):
        job = Job(tmp_path, f"{flags} --learning_rate 3e-3 --fold {fold}", staging=False, run=f"fold{fold}")
        folder = job.finish().folder
    htctune(folder, "report")
    disputed = (folder / "results/report.html").read_text().partition("Labels to look at again")[2]
    assert "each of 2 folds" in disputed
    htctune(folder, "report", "fold2")
    assert "validated on fold 2 of 2 folds" in (folder / "results/report.html").read_text()
    assert sorted(re.findall(r"<td>(r\d+)</td>", disputed)[:2]) == ["r4", "r7"]


def test_a_setting_that_lacks_a_run_cannot_win(folder):
    best = table(folder)[0]
    shutil.rmtree(folder / "results" / best["run"])
    last = table(folder)[1]
    assert (last["learning_rate"], last["state"]) == (best["learning_rate"], "3 of 4 finished")


def test_a_rerun_and_a_run_on_other_rows_are_not_averaged_in(folder, bert):
    flags = f"--model_name_or_path {bert} --max_steps 2 --learning_rate 0.01 --folds 2 --fold 1"
    Job(folder.parent, flags, staging=False, run="twice").finish()
    Job(folder.parent, f"{flags} --seed 44 --data_seed 1", staging=False, run="other-split").finish()
    assert [row["runs"] for row in table(folder)] == [4, 4, 1, 1]


@pytest.mark.parametrize(
    "data", [{"train": {"images": 9}, "validation": {"images": 3}}, {"held_out": "a tenth", "remarks": 3}, ["cats"]]
)
def test_the_methods_pass_over_what_an_own_script_notes_of_its_data(data):
    assert list(describe_methods([Record("run", "id", {}, data=data)])) == ["Cost"]


@pytest.mark.parametrize("width", [40, 60, 200])
def test_a_terminal_of_any_width_shows_each_number_whole(width):
    table = [["run", "a", "b", "c"], ["first:\nrate 1", *[f"0.{n}\n(0.{n}0 to 0.{n}9)" for n in (1, 2, 3)]]]
    console = Console(width=width, file=io.StringIO())
    print_table(table, "", console)
    assert all(f"(0.{n}0 to 0.{n}9)" in console.file.getvalue() for n in (1, 2, 3))


def test_users_text_stays_text():
    odd = [["a_b"], ["<i>|*$x$ & 5% \\input{x}\n#"]]
    assert as_markdown(odd, "").splitlines()[:3] == [r"| a\_b |", "| --- |", r"| \<i\>\|\*\$x\$ \& 5% \\input{x} # |"]
    assert as_latex(odd, "").splitlines()[4] == (
        r"\textless{}i\textgreater{}\textbar{}*\$x\$ \& 5\% \textbackslash{}input\{x\}\newline \# \\"
    )


def test_the_report_of_an_own_scripts_folds(kit):
    for fold in "12":
        (folder := kit / f"results/x-fold{fold}").mkdir(parents=True)
        record = Record(folder.name, fold, {}, state="finished", step=3, metrics={"eval_gain": int(fold)})
        record.starts = [Start(0, 3, "finished", "host")]
        (folder / "run.json").write_bytes(record.to_json())
        SweepMembership("x", "x-1", 2, {"folds": "2", "fold": fold}).write(folder)
    assert "1.500 (SD 0.707)" in htctune(kit, "report")
    assert "each of 2 folds" in (kit / "results/report.html").read_text()
