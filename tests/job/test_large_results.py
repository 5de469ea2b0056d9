"""A model of over 1 GB stays on staging, and the kit finds it there. In these tests, any model is that large."""

import subprocess
import sys
from pathlib import Path

import pytest

from htctune.cli.check.preview import model_facts
from htctune.cli.runs.clean import find_usage
from htctune.cli.spread.of_a_model import ShardedPrediction, request_to_predict
from htctune.errors import UserError
from htctune.models.source import find_model
from htctune.settings import Settings
from htctune.storage.inventory import Inventory
from tests.harness import KIT, At, Job, outcome
from tests.pool import copy_kit
from tests.predict.rows import predictions, read_table


def _lower_the_limit(*_):
    sys.modules["htctune.job.outputs.delivery"].LARGE_FILE_BYTES = 1000


LARGE = At("htctune.job.run:Run.deliver", 1, _lower_the_limit)
SAMPLE = KIT / "data/sample.csv"
together = pytest.mark.xdist_group("large-results")


def in_a_slot(folder):
    return {"_CONDOR_SCRATCH_DIR": str(folder), "HF_HOME": str(folder / "hf")}


def source_of(name):
    return find_model(Settings("run", model_name_or_path=str(name)), {})


@pytest.fixture(scope="module")
def staged(tmp_path_factory, classify):
    root = tmp_path_factory.mktemp("staged")
    return Job(root, f"{classify} --test_file {SAMPLE}", **in_a_slot(root)).finish("", LARGE)


@together
def test_it_stays_on_staging_as_one_archive_and_the_record_says_where(staged, unbroken, tmp_path):
    archive = Path(staged.record["delivered_to"])
    assert archive.parent == staged.folder.parent / "staging/results/run" and f"is in {archive}." in staged.output
    assert not list(staged.results.glob("model*")) and unbroken.record["delivered_to"] == "results/run/model"
    subprocess.run(["tar", "-xf", archive], cwd=tmp_path, check=True)
    (tmp_path / "metrics.jsonl").write_text((staged.results / "metrics.jsonl").read_text())
    assert outcome(tmp_path) == unbroken.outcome


@together
def test_the_archive_predicts_and_starts_a_new_run(staged, unbroken, tmp_path):
    flags, slot = f"--model_name_or_path {staged.record['delivered_to']}", in_a_slot(tmp_path)
    labelled = Job(tmp_path / "labels", f"{flags} --input_file {SAMPLE}", script=KIT / "predict.py", **slot).finish()
    tested = read_table(staged.results / "test_predictions.csv")
    assert [row["prediction"] for row in predictions(labelled.results)] == [row["prediction"] for row in tested]

    again = Job(tmp_path / "again", "--max_steps 2", **slot).finish(flags)
    from_folder = Job(tmp_path / "folder", "--max_steps 2").finish(f"--model_name_or_path {unbroken.results}/model")
    assert again.outcome == from_folder.outcome


@together
def test_the_command_finds_it_without_unpacking_its_weights(staged, unbroken, tmp_path, monkeypatch):
    kit, archive = copy_kit(tmp_path / "kit"), Path(staged.record["delivered_to"])
    (kit / "results").mkdir(exist_ok=True)
    (kit / "results/run").symlink_to(staged.results)
    monkeypatch.chdir(kit)
    source = ShardedPrediction("run", "data/sample.csv", request_to_predict([])).source
    assert source.archive == archive and not list(source.folder.glob("*.safetensors"))
    assert model_facts(source) == model_facts(source_of(unbroken.results / "model"))
    with pytest.raises(UserError, match=f"is in {archive}"):
        source_of("results/run/model")
    usage = {path: each.is_spare for each in find_usage(None) for path in each.paths}
    assert usage == {archive: False, archive.with_name("checkpoint-21.tar"): True}

    whole = archive.read_bytes()
    archive.rename(earlier := archive.with_name("model-earlier.tar"))
    archive.write_bytes(whole[:-1])
    usage = {path: each.is_spare for each in find_usage(None) for path in each.paths}
    earlier.replace(archive)
    assert usage == dict.fromkeys([archive, earlier, archive.with_name("checkpoint-21.tar")], False)
    with pytest.raises(UserError, match=f"It has delivered {archive}"):
        Inventory(staged.results).require_checkpoint(0)


@together
def test_a_damaged_archive_is_refused(staged, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path))
    content = bytearray(Path(staged.record["delivered_to"]).read_bytes())
    (tmp_path / "cut.tar").write_bytes(content[: len(content) // 2])
    content[len(content) // 2] ^= 1
    (tmp_path / "changed.tar").write_bytes(content)
    for name in ("cut.tar", "changed.tar"):
        with pytest.raises(UserError, match="Copy it again"):
            source_of(tmp_path / name).with_weights()


@pytest.mark.parametrize("options", [{"HTCTUNE_MODEL_URL": "home"}, {"staging": False}])
def test_it_comes_home_if_asked_to_or_if_there_is_no_staging(classify, tmp_path, options):
    process = Job(tmp_path, f"{classify} --max_steps 1", **in_a_slot(tmp_path), **options).finish("", LARGE)
    assert process.record["delivered_to"] == "results/run/model" and process.outcome


def test_clean_frees_the_checkpoint_only_once_it_has_verified_the_archive(classify, tmp_path, monkeypatch):
    process = Job(tmp_path, classify, **in_a_slot(tmp_path)).finish("", LARGE)
    monkeypatch.chdir(process.folder)
    assert [path.name for usage in find_usage(None) if usage.is_spare for path in usage.paths] == ["checkpoint-21.tar"]
    content = bytearray((archive := Path(process.record["delivered_to"])).read_bytes())
    content[len(content) // 2] ^= 1
    archive.write_bytes(content)
    assert not any(usage.is_spare for usage in find_usage(None))
