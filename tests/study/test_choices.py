"""What a study submits and chooses. Its runs are real, and are started here in place of a pool's jobs."""

import json
import re
import shlex
import shutil
from dataclasses import replace

import pytest
import yaml

from htctune.cli.runs.clean import find_usage
from htctune.cli.spread.shard_plan import ShardPlan
from htctune.cli.study import dag_scripts, stages
from htctune.cli.study.study_plan import Outcome, Study
from htctune.cli.study.submit_study import study_of
from htctune.cli.study.sweep_file import read_sweep
from htctune.cli.study.watch import describe
from htctune.cli.submit.request import parse_request
from htctune.errors import UserError
from htctune.settings.flags import as_flags
from htctune.storage.record import Record
from tests.cli.test_command import htctune
from tests.harness import KIT, At, Job, read_record
from tests.resume.test_resume import keep_prepared_data

TINY = {"model_name_or_path": "data/model", "max_steps": 8}
RATES = {"grid": {"learning_rate": ["1e-7", "1e-3", "2e-3", "3e-3"]}, "minimize": "loss"}


@pytest.fixture
def kit(kit, monkeypatch):
    """Where `Job` puts a run that has no staging."""
    monkeypatch.chdir(kit := kit.rename(kit.with_name("sandbox")))
    return kit


def sweep_of(kit, *words, **content):
    (kit / "s.yaml").write_text(yaml.safe_dump(content))
    return read_sweep(kit / "s.yaml", parse_request(["pool=local", *words]), 100)


def job_of(kit, request, **options):
    flags = shlex.join(request.script_flags or [f"--{name}={value}" for name, value in request.values.items()])
    return Job(kit.parent, flags, run=request.run, script=kit / request.script, **{"staging": False} | options)


def run_stage(kit, study, stage):
    requests = stages.work_of(study, stage)
    for request in requests:
        job_of(kit, request).finish()
    assert stages.conclude(study, stage)
    return [read_record(kit / "results" / request.run) for request in requests]


def made_up(settings, halving):
    return Study("s", {str(name): [str(name)] for name in range(settings)}, "eval_f1", True, halving, {}, [], {})


@pytest.mark.parametrize(
    ("settings", "halving", "counts"),
    [(9, 3, [9, 3, 1]), (10, 3, [10, 3, 1]), (8, 2, [8, 4, 2, 1]), (2, 5, [2, 1]), (1, 3, [1]), (5, None, [5])],
)
def test_the_rungs(settings, halving, counts):
    search = made_up(settings, halving).search
    assert [stage.settings for stage in search] == counts
    assert [stage.fraction for stage in reversed(search)] == [1 / (halving or 1) ** n for n in range(len(counts))]


@pytest.mark.parametrize(("second", "is_doubtful"), [(0.88, True), (0.7, False)])
def test_a_study_says_when_its_validation_rows_cannot_tell_the_best_apart(kit, second, is_doubtful):
    study = made_up(2, halving=None)
    study.outcomes["finish"] = {"0": Outcome(0.9), "1": Outcome(second)}
    data = {"train": {"rows": 550, "truncated": 0}, "max_length": 9, "held_out": 55}
    metrics = {"eval_f1": 0.9, "eval_f1_low": 0.79, "eval_f1_high": 0.97}
    (kit / "results/0").mkdir(parents=True)
    (kit / "results/0/run.json").write_bytes(Record("0", "id", {}, data=data, metrics=metrics).to_json())
    study.is_finished = True
    text = describe(study)
    assert ("55 validation rows are too few" in text and "`folds: 5`" in text) == is_doubtful


def test_a_tie_goes_to_the_lower_loss_and_the_next_best_stands_in_for_a_failure():
    study = made_up(4, halving=4)
    rung, finish = study.search
    scores = [Outcome(0.5, 2.0), Outcome(0.5, 1.0), Outcome(0.4, 0.1), Outcome(failure="diverged")]
    study.outcomes[rung.name] = dict(zip("0123", scores, strict=True))
    assert study.entrants(finish) == ["1"]
    study.outcomes[finish.name] = {"1": Outcome(failure="diverged")}
    assert study.entrants(finish) == ["0"]
    study.outcomes[finish.name]["0"] = Outcome(0.0)
    assert list(study.verdicts().values()) == ["chosen", "stopped at rung 1", "failed", "failed"]


@pytest.mark.parametrize("name", ["studies/s/study.json", "labels/shares.json"])
def test_a_plan_that_cannot_be_read_hides_no_other_but_stops_a_clean_up(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sound = replace(made_up(2, 2), name="sound", outcomes={"rung-1": {"0": Outcome(0.5)}})
    sound.write()
    (path := tmp_path / "results" / name).parent.mkdir(exist_ok=True)
    for content, message in [('{"name": "s', "is damaged"), ('{"format": 99}', "of a newer htctune")]:
        path.write_text(content)
        assert (Study.all_here(), ShardPlan.all_here()) == ([sound], []) and message in capsys.readouterr().err
        with pytest.raises(UserError, match=message):
            find_usage(None)


def test_means_over_folds_decide_and_only_the_winner_meets_the_test_data(kit):
    grid = {"grid": {"learning_rate": ["1e-7", "3e-3"], "batch_size": [30, 60]}, "minimize": "loss"}
    content = {"model_name_or_path": "data/model", "num_train_epochs": 4, "test_file": "data/sample.csv"}
    sweep = sweep_of(kit, folds=2, halving=4, **content, **grid)
    study = study_of(sweep)
    rung, finish, test = study.stages
    paused = run_stage(kit, study, rung)
    assert {(record["step"], record["max_steps"]) for record in paused} == {(2, 8), (1, 4)}
    assert not any(record["settings"]["test_file"] for record in paused)
    losses = {record["run"]: record["evaluation"]["eval_loss"] for record in paused}
    means = {setting: sum(map(losses.get, runs)) / 2 for setting, runs in study.settings.items()}
    assert {name: outcome.score for name, outcome in study.outcomes["rung-1"].items()} == pytest.approx(means)

    finished = run_stage(kit, study, finish)
    assert [record["run"] for record in finished] == study.settings[min(means, key=means.get)]
    assert not any(record["test"] for record in finished)
    assert ["test_accuracy" in record["metrics"] for record in run_stage(kit, study, test)] == [True, True]
    (path := kit / "results" / finished[0]["run"] / "run.json").write_text(
        path.read_text().replace('"script": "', '"script": "x')
    )
    sweep.note_members()
    shutil.copytree(path.parent, kit / "results/s2")
    study.write()
    *rows, baseline = json.loads(htctune(kit, "report", "s.yaml", "--format=json", "--by=setting"))
    of_folds = [read_record(kit / "results" / record["run"])["metrics"]["baseline_accuracy"] for record in finished]
    assert baseline["test_accuracy"] == pytest.approx(sum(of_folds) / 2)
    assert [(row["outcome"], row["runs"]) for row in rows] == [("chosen", 2), *[("stopped at rung 1", 2)] * 3]
    assert rows[0]["state"] == "finished, with changed code" and "test_file" not in rows[0]


def test_without_halving_the_test_is_a_stage_of_its_own_and_follows_its_file(kit):
    shutil.copy(kit / "data/sample.csv", kit / "data/test.csv")
    sweep = sweep_of(kit, grid={"learning_rate": ["1e-7", "3e-3"]}, test_file="data/test.csv", **TINY)
    study = study_of(sweep)
    finish, test = study.stages
    assert sweep.is_study and [record["test"] for record in run_stage(kit, study, finish)] == [{}, {}]
    study.write()
    htctune(kit, "clean")  # which must leave the checkpoint that the test starts from
    (tested,) = run_stage(kit, study, test)
    assert [tested["run"]] == study.settings[study.chosen] and not stages.work_of(study, test)
    with (kit / "data/test.csv").open("a") as file:
        file.write("One more row.,queue\n")
    assert stages.work_of(study, test)


def test_a_run_that_had_no_job_is_not_taken_for_a_failure(kit):
    study = study_of(sweep_of(kit, halving=2, **RATES, **TINY))
    with pytest.raises(UserError, match="has had no job"):
        stages.conclude(study, study.stages[0])
    with pytest.raises(UserError, match="was removed"):
        dag_scripts.after(study, study.stages[0], "-1002")
    assert not study.outcomes


def test_a_stage_at_which_all_fail_ends_the_study_and_gets_another_try(kit):
    sweep = sweep_of(kit, halving=2, **RATES, **TINY)
    study = study_of(sweep)
    with pytest.raises(UserError, match=r"Every setting has failed at rung 1.*The disk is full"):
        stages.conclude(study, study.stages[0], lambda _: "The disk is full.")
    study.write()
    assert len(stages.work_of(study_of(sweep), study.stages[0])) == 4


def test_choices_stand_but_for_a_retry_and_for_deleted_runs(kit):
    sweep = sweep_of(kit, halving=4, **RATES, **TINY)
    sweep.note_members()
    study = study_of(sweep)
    failed, best, *others = study.settings
    study.outcomes["rung-1"] = {failed: Outcome(failure="full"), best: Outcome(1.0)} | dict.fromkeys(
        others, Outcome(2.0)
    )
    study.outcomes["finish"] = {best: Outcome(0.5)}
    study.write()
    assert study_of(sweep).chosen is None, "scores stand only while their runs do"
    for run in study.values:
        (kit / "results" / run / "run.json").write_bytes(Record(run, run, {}, checkpoint_step=2).to_json())
    assert study_of(sweep).chosen == best
    again = study_of(sweep, retry=True)
    assert (again.chosen, again.contenders) == (None, [failed])
    for score, contender, chosen in ((1.5, best, best), (0.9, failed, None)):
        again.outcomes["rung-1"][failed] = Outcome(score)
        assert (again.contenders, again.chosen) == ([contender], chosen)
    shutil.rmtree(kit / "results" / study.settings[best][0])
    assert best in study_of(sweep).entrants(study.search[0])


def test_the_corpus_is_answered_as_the_test_was(kit, decoder):
    values = {"task": "causal", "model_name_or_path": str(decoder), "max_steps": 1, "max_new_tokens": 3}
    study = study_of(sweep_of(kit, test_file="data/chat.jsonl", predict="data/chat.jsonl", **values))
    study.predict["script"] = "predict.py"
    run_stage(kit, study, study.stages[0])
    assert [request.values["max_new_tokens"] for request in stages.work_of(study, study.stages[-1])] == ["3"]


def test_a_run_with_a_head_start_is_refused(kit):
    sweep = sweep_of(kit, halving=2, **RATES, **TINY)
    job_of(kit, sweep.requests[0]).finish()
    study = study_of(sweep)
    with pytest.raises(UserError, match="has trained past step 2 already"):
        stages.work_of(study, study.stages[0])


def test_a_script_with_a_trainer_of_its_own_is_halved_by_its_own_metric(kit):
    script = (KIT / "examples/image_classification.py").read_text().replace("1e-2", "float(sys.argv[2])")
    (kit / "mine.py").write_text(f"import sys\n{script}")
    study = study_of(sweep_of(kit, "script=mine.py", grid={"rate": ["0", "1e-2"]}, halving=2, maximize="accuracy"))
    rung, finish = study.stages
    assert [record["step"] for record in run_stage(kit, study, rung)] == [16, 16]
    run_stage(kit, study, finish)
    assert study.values[study.settings[study.chosen][0]] == {"rate": "1e-2"}


def test_an_own_scripts_values_become_flags_and_any_change_makes_other_runs(kit):
    values = {"a": "1", "b": ["x", "y"], "c": "true", "d": None, "e": "-1e-3", "f": "false", "g": {"k": "v"}}
    assert as_flags(values) == ["--a", "1", "--b", "x", "y", "--c", "--e=-1e-3", "--f", "false", "--g", '{"k": "v"}']

    def name(*words, **shared):
        return sweep_of(kit, "script=examples/without_trainer.py", *words, grid={"x": [1]}, **shared).requests[0].run

    assert len({name(), name(epochs=2), name("--epochs", "3")}) == 3
    assert name() == name(checkpoint_minutes=5) == name("--checkpoint_minutes", "5")


def test_seeds_in_the_grid_do_not_compete(kit):
    sweep = sweep_of(kit, grid={"seed": [1, 2], "batch_size": [4, 8]})
    assert [len(runs) for runs in sweep.settings.values()] == [2, 2] and not sweep.is_study


def test_a_sweeps_runs_share_prepared_data_if_they_differ_only_in_training(kit, bert):
    grid = {"max_length": [16, 32], "learning_rate": ["1e-3", "1e-2"]}
    sweep = sweep_of(kit, grid=grid, model_name_or_path=str(bert), max_steps=2)
    sweep.note_members()
    reused, outcomes = [], []
    for request in sweep.requests:
        job = job_of(kit, request, staging=True)
        job.starts = iter([request.run])
        process = job.finish(
            "",
            At("htctune.job.run:Run.once", 1, keep_prepared_data),
            prepare=lambda folder: shutil.copytree(kit / "results", folder / "results"),
        )
        reused.append("Using the prepared data" in process.output)
        outcomes.append(process.outcome)
    assert reused == [False, True, False, True]  # the learning rate changes first
    assert outcomes[-1] == job_of(kit, sweep.requests[-1]).finish().outcome
    assert len(list(kit.parent.glob("staging/results/studies/s/prepared-*.tar"))) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"halving": 1}, "2 or more"),
        ({"maximise": "accuracy"}, "did you mean `maximize:`"),
        ({"halving": "half"}, "whole number"),
        ({"maximize": "test_accuracy"}, "no longer tested fairly"),
        ({"maximize": "loss"}, "would choose the worst"),
        ({"maximize": "acuracy"}, "There are .*accuracy"),
        ({"maximize": "accuracy", "minimize": "loss"}, "not both"),
        ({"halving": 2, "start_over": True}, "Leave out start_over"),
        ({"halving": 2, "grid": {"metric_for_best_model": ["loss", "accuracy"]}}, "watch different scores"),
        ({"grid": {"halving": [3]}}, "indentation"),
        ({"grid": {"folds": [3]}}, "indentation"),
        ({"predict": ["a.csv", "b.csv"]}, "a single value"),
        ({"predict": {"input_file": "a.csv", "jobs": 0}}, "1 to 1000"),
        ({"seeds": 10**9}, "at most 10,000"),
    ],
    ids=str,
)
def test_mistakes_in_the_file(kit, content, message):
    with pytest.raises(UserError, match=message):
        study_of(sweep_of(kit, **{"grid": {"batch_size": [4, 8]}} | content))


def test_a_dry_run_counts_jobs_steps_and_room_and_writes_nothing(kit, tmp_path):
    grid = {"learning_rate": ["1e-4", "1e-3", "1e-2"], "batch_size": [4, 6, 12]}
    data = {"predict": "data/sample.csv", "test_file": "data/sample.csv", "num_train_epochs": 3}
    sweep_of(kit, model_name_or_path="data/model", grid=grid, seeds=2, halving=3, **data)
    before = set(kit.rglob("*"))
    words = ["sweep", "s.yaml", "--dry-run", "image=run.sh", f"staging={tmp_path}"]
    output = htctune(kit, *words, PYTHONDONTWRITEBYTECODE="1")
    assert "In all: 29 jobs, and about 252 steps, or 26% of the full grid's." in output  # of 6 * (81 + 54 + 27)
    assert output.count("pause_at_step: ") == 18 and "test_file: " not in output  # as the first stage sends them
    assert re.search(r"Room on staging: at most \d+.\d MB, in 162 items", output) and set(kit.rglob("*")) == before


def test_mistakes_that_would_show_at_the_end_show_before_the_wait(kit):
    def problems(*words, **content):
        sweep_of(kit, *words, halving=2, **content)
        return htctune(kit, "sweep", "s.yaml", "--dry-run", "image=run.sh", *words, code=2)

    (kit / "corpus.csv").write_text("body\nMy job is held.\n")
    output = problems(grid={"data_seed": [1, 2]}, predict="corpus.csv", **TINY)
    assert re.search("problem +predict .*corpus.csv", output) and "scored on other rows" in output
    assert "chooses by validation scores" in problems(validation_share=0, **RATES, **TINY)
    sweep_of(kit, "script=examples/without_trainer.py", halving=2, grid={"rate": [1, 2]}, maximize="gain")
    output = htctune(kit, "sweep", "s.yaml", "--dry-run", "image=run.sh", "script=examples/without_trainer.py")
    assert re.search("not checked +study .* has to report eval_gain, and to read each flag.* Halving needs", output)
