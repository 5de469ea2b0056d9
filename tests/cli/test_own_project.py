"""The kit as a guest in a user's project: what `init` writes, what travels with a job, and what `check` says."""

import os
import re
import subprocess
import sys
import zipfile

import pytest
import torch

from htctune.cli.examples import EXAMPLES
from htctune.job.named_files import named_paths
from htctune.job.wheels import NAMED, unpack
from htctune.secrets import redact_flags
from tests.cli.test_command import htctune, installed, sources  # noqa: F401
from tests.harness import KIT, At, Job, read_record

LOOP = KIT / "examples/without_trainer.py"
STEP = "htctune.job.job:BaseJob.end_step"
OUR_IMAGE = "image=htctune-0123456789ab.sif"
TRAIN = """
import argparse, time
from pathlib import Path

import shout
import yaml
from lab.counting import count

import htctune

job = htctune.start()
parser = argparse.ArgumentParser()
parser.add_argument("--config", default="configs/base.yaml")
config = yaml.safe_load(Path(parser.parse_args().config).read_text())
job.begin(config)
total = int((job.resume_from / "total").read_text()) if job.resume_from else 0
for path in sorted(Path(config["corpus"]).iterdir())[job.step :]:
    total += count(shout.loud(path.read_text()))
    while job.step == 1000 and not (job.resume_from or job.stop_signal):
        (job.results / "metrics.jsonl").write_text("waiting\\n")
        time.sleep(0.05)
    job.end_step(lambda folder: (folder / "total").write_text(str(total)))
job.finish(metrics={"eval_total": total})
"""
PROJECT = {
    "train.py": TRAIN,
    "run.sh": "echo the user's own\n",
    "Makefile": "all:\n",
    "requirements.txt": "shout\n",
    "requirements-extra.txt": "shout  # ours\n",
    "lab/__init__.py": "",
    "lab/counting.py": "from . import letters\n\ncount = letters.count\n",
    "lab/letters.py": "def count(text):\n    return text.count('A')\n",
    "lab/plots.py": "import matplotlib\n",
    "configs/base.yaml": "corpus: texts  # one for each letter\noutput_dir: old\n",
    "old/model.bin": "",
    "texts/0.txt": "aa",
}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


def write_wheel(folder, name, code="", requires=(), tag="py3-none-any", version="1.0"):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-{tag}.whl", "w") as wheel:
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        lines += [f"Requires-Dist: {each}" for each in requires]
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines) + "\n")
        wheel.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        wheel.writestr(f"{name}.py", code)


def index_in(folder):
    """The variables that make pip use a folder of made-up packages, and nothing else."""
    write_wheel(folder, "shout", "from capitals import loud", ["capitals", "torch>=2", "numpy"])
    write_wheel(folder, "capitals", "loud = str.upper")
    write_wheel(folder, "ancient", requires=["torch<2"])
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder), "XDG_CACHE_HOME": str(folder / "cache")}


@pytest.fixture
def project(tmp_path):
    folder = write_files(tmp_path / "project", PROJECT | {".gitignore": "*.bin\nlogs/"})
    folder.joinpath(OUR_IMAGE.partition("=")[2]).touch()
    return folder


@pytest.fixture
def check(project, tmp_path):
    htctune(project, "init")
    variables = index_in(tmp_path / "index") | {"PYTHONSAFEPATH": "1"}
    return lambda *words, code=0: " ".join(htctune(project, "check", *words, code=code, **variables).split())


def test_init_names_every_clash_and_changes_only_gitignore(project):
    output = htctune(project, "init")
    for name in ("train.py", "run.sh", "Makefile", "requirements-extra.txt"):
        assert f"You have a {name} of your own" in output
    assert all((project / name).read_text() == content for name, content in PROJECT.items())
    assert (
        (project / ".gitignore").read_text().startswith("*.bin\nlogs/\n# htctune: secrets, results and caches\n.env\n")
    )
    new = {path.name for path in project.iterdir()} - {name.partition("/")[0] for name in PROJECT}
    assert new == {
        "htctune",
        "submit",
        "train.sub",
        "predict.py",
        ".env.example",
        ".gitignore",
        ".kit.json",
        OUR_IMAGE[6:],
    }
    assert (project / "htctune/kit/requirements.txt").read_text() == (KIT / "requirements.txt").read_text()
    assert os.access(project / "htctune/kit/run.sh", os.X_OK)

    before = {path: path.read_bytes() for path in project.rglob("*") if path.is_file()}
    assert "Wrote 0 file(s)" in htctune(project, "init", PYTHONSAFEPATH="1")
    for _ in range(2):
        assert "Updated 0 file(s) and removed 0" in htctune(project, "init", "--upgrade", PYTHONSAFEPATH="1")
    assert before == {path: path.read_bytes() for path in project.rglob("*") if path.is_file()}


def test_a_new_folder_also_gets_samples_and_an_upgrade_keeps_them(tmp_path):
    htctune(tmp_path, "init", "new")
    assert "Updated 0 file(s) and removed 0" in htctune(tmp_path, "init", "new", "--upgrade")
    assert all((tmp_path / "new" / name).exists() for name in ("recipes/demo.yaml", "data/sample.csv", "Makefile"))
    assert not any((tmp_path / "new" / name).exists() for name in ("tests", "benchmarks", "LICENSE", ".github"))


def test_check_lists_what_travels_and_fetches_it_once(check, tmp_path):
    output = check(OUR_IMAGE)
    assert "travel with the job: capitals 1.0, shout 1.0." in output and "matplotlib" not in output
    assert "travel with the job too: configs/base.yaml, texts." in output
    for wheel in tmp_path.glob("index/*.whl"):
        wheel.unlink()
    assert "shout 1.0" in check(OUR_IMAGE)


@pytest.mark.parametrize(
    ("files", "words", "message"),
    [
        ({"requirements-extra.txt": ""}, [], "train.py, line 5, imports shout, which the job would lack. Add shout to"),
        ({"lab/letters.py": "import cv2"}, [], "lab/letters.py, line 1, imports cv2.*opencv-python-headless"),
        ({"requirements-extra.txt": "shout\nancient"}, [], "would replace one that the slot has.*torch<2"),
        ({"requirements-extra.txt": "torch==2.0.0"}, [], "would replace one that the slot has"),
        ({"requirements-extra.txt": "shuot"}, [], "No matching distribution found for shuot"),
        ({"requirements-extra.txt": "shout=1"}, [], "'shout=1' is no requirement"),
        ({"results/old/model/config.json": ""}, ["old"], "results/old/model is not of this kit"),
        ({"requirements-extra.txt": "-e ."}, [], "could change unnoticed"),
        ({"../outside.csv": ""}, ["--data", "../outside.csv"], "outside.csv would not reach the job"),
        ({"../x.py": "import htctune"}, ["script=../x.py"], "script= must lie inside this folder"),
        ({}, ["requirements.txt"], "is a file, and stands where the run's name belongs"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_check_finds_what_would_hold_the_job(check, project, files, words, message):
    write_files(project, files)
    assert re.search(message, check(OUR_IMAGE, *words, code=2))


@pytest.mark.parametrize("older_wheel", [False, True])
def test_a_release_without_a_wheel_is_built_if_it_is_plain_python(project, check, tmp_path, older_wheel):
    if older_wheel:
        write_wheel(tmp_path / "index", "rare", version="0.1")
    backend = "import shutil\ndef build_wheel(to, *_, **__):\n    return shutil.copy(NAME, to).rpartition('/')[2]\n"
    files = {"pyproject.toml": "[build-system]\nrequires = []\nbuild-backend = 'make'\nbackend-path = ['.']"}
    source = write_files(tmp_path / "rare-1.0", files | {"make.py": f"NAME = 'rare-1.0-py3-none-any.whl'\n{backend}"})
    write_wheel(source, "rare")
    subprocess.run(["tar", "-czf", "index/rare-1.0.tar.gz", source.name], cwd=tmp_path, check=True)
    (project / "requirements-extra.txt").write_text("shout\nrare\n")
    assert "rare 1.0" in check(OUR_IMAGE)


def test_check_warns_of_a_mistyped_file_and_of_a_script_that_never_saves(check, project):
    (project / "half.py").write_text("import htctune\njob = htctune.start()\ntrainer.train()\n")
    output = check(OUR_IMAGE, "script=half.py", "--config", "configs/nope.yaml", "--output", "new.json")
    assert "never calls job.train" in output and "no file configs/nope.yaml" in output and "new.json" not in output


def test_patterns_lists_and_a_configs_own_base_are_found(tmp_path, monkeypatch):
    files = dict.fromkeys(["x/1.txt", "x/2.txt", "a", "b", "c/base.yaml", *(f"many/{n}.wav" for n in range(101))], "")
    monkeypatch.chdir(write_files(tmp_path, files | {"c/own.yaml": "base: base.yaml\nclips: 'many/*.wav'"}))
    flags = ["--files", "x/*.txt", "--both", "a,b", "--config", "c/own.yaml", "--prompt", "a, and so on", "--mark", "*"]
    found = ["x/1.txt", "x/2.txt", "a", "b", "c/own.yaml", "many", "c/base.yaml"]
    assert list(map(str, named_paths(tmp_path / "s.py", flags))) == found


def test_a_flag_that_the_script_declares_reaches_it(tmp_path):
    script = tmp_path / "s.py"
    script.write_text(
        "import argparse, htctune\njob = htctune.start()\nparser = argparse.ArgumentParser()\n"
        "parser.add_argument('--deterministic', action='store_true')\nparser.add_argument('-w', '--workers')\n"
        "print(parser.parse_args(), job.settings.deterministic, job.settings.use_wandb)"
    )
    output = Job(tmp_path, "--deterministic -w 4 --checkpoint_minutes 1", script=script).finish().output
    assert "Namespace(deterministic=True, workers='4') True False" in output


DROPOUT = """
import sys, torch, transformers, htctune
job = htctune.start()
from_folder = transformers.AutoModelForSequenceClassification.from_pretrained
model = from_folder(sys.argv[1], hidden_dropout_prob=float(sys.argv[2]))
rows = [{"input_ids": torch.tensor([1, 5]), "labels": 0}] * 4
job.train(transformers.Trainer(model, transformers.TrainingArguments(max_steps=2), train_dataset=rows))
"""


def test_a_finished_run_does_not_take_on_flags_that_it_was_not_trained_with(tmp_path, bert):
    (tmp_path / "s.py").write_text(DROPOUT)
    job = Job(tmp_path, str(bert), staging=False, script=tmp_path / "s.py")
    job.finish("0.1")
    assert "model's hidden_dropout_prob: was 0.1, is now 0.5" in job.start("0.5").wait(2).output
    again = job.finish("0.1 --more")
    assert "were taken with other flags" in again.output and again.record["flags"] == [str(bert), "0.1"]


def test_only_inputs_are_found_among_the_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, dict.fromkeys(["a", "b", "c", "out/x", ".env", "results/x", "s.py"], "")))
    flags = [
        "--files",
        "a",
        "./b",
        "--also=c",
        "--output_dir",
        "out",
        "--env",
        ".env",
        "--in",
        "results",
        "x" * 999,
        ".",
    ]
    assert list(map(str, named_paths(tmp_path / "s.py", flags))) == ["a", "b", "c"]


def test_the_slot_keeps_its_own_packages_and_refuses_those_of_another_python(tmp_path, capsys):
    for name in ("numpy", "pytest", "new"):
        write_wheel(tmp_path, name)
    write_wheel(tmp_path, "compiled", "wrong", tag="cp399-cp399-manylinux2014_x86_64")
    (tmp_path / NAMED).write_text("pytest")
    with pytest.raises(SystemExit, match="2"):
        unpack(tmp_path, tmp_path / "to")
    assert "compiled was built for another Python. Submit with image_python=3." in capsys.readouterr().err
    write_wheel(tmp_path, "compiled", "right", tag="cp38-abi3-manylinux2014_x86_64")
    unpack(tmp_path, tmp_path / "to")
    assert {path.name: path.read_text() for path in tmp_path.glob("to/*.py")} == {
        "compiled.py": "right",
        "new.py": "",
        "pytest.py": "",
    }


def test_a_project_runs_at_the_first_submit_and_resumes(pool, sources):  # noqa: F811
    files = PROJECT | {f"texts/{number}.txt": "aa" for number in range(2000)}
    command, desk = installed(pool, sources, "wheel", lambda folder: write_files(folder, files))
    variables = [f"{name}={value}" for name, value in index_in(desk.folder / ".index").items()]
    desk.run("env", *variables, *command, "submit", "mine", "pool=local", f"python={pool.python}", "gpus=0")
    desk.wait_until_training("mine")
    desk.run("condor_vacate_job", "-constraint", 'HtctuneRun == "mine"')
    desk.wait_for("mine", "Job terminated.")
    record = read_record(desk.results("mine"))
    assert [start["from_step"] for start in record["starts"]] == [0, 1001] and record["metrics"] == {"eval_total": 4000}
    assert all((desk.folder / name).read_text() == content for name, content in files.items())


def test_the_example_loop_ends_with_an_unbroken_runs_bytes_and_records_its_flags(tmp_path):
    job, whole = (Job(tmp_path / name, "--epochs 3", script=LOOP) for name in ("evicted", "whole"))
    for steps in (10, 54, 70):  # the second ends an epoch
        job.start("", At(STEP, steps)).wait(143)
    last, unbroken = job.finish(), whole.finish()
    assert (last.results / "model.pt").read_bytes() == (unbroken.results / "model.pt").read_bytes()
    assert torch.load(last.results / "model.pt") and last.record["metrics"]["eval_accuracy"] > 0.9
    assert last.record["flags"] == ["--epochs", "3"] and len(last.record["starts"]) == 4


def test_a_secret_among_the_flags_is_not_recorded():
    flags = "--hub_token abc --api-key=def --max_tokens 5 --token --next".split()
    assert redact_flags(flags) == "--hub_token <hidden> --api-key=<hidden> --max_tokens 5 --token --next".split()


def test_a_scripts_own_help_works_and_leaves_nothing_behind(tmp_path):
    output = subprocess.check_output([sys.executable, KIT / "tests/word_count.py", "-h"], cwd=tmp_path, text=True)
    assert "word_count.py RUN [flags]" in output and "show this help message" in output
    assert not list(tmp_path.iterdir())


def test_each_commands_help_has_an_example(tmp_path):
    from typer.testing import CliRunner

    from htctune.cli.main import app

    for name, example in EXAMPLES.items():
        output = CliRunner().invoke(app, [name, "--help"]).output
        assert example in output and ("gpu_memory=" in output or name not in ("submit", "sweep", "check"))


@pytest.mark.parametrize(
    ("before", "arguments", "message"),
    [
        ("transformers.__version__ = '4.57.1'", "", "job.train needs transformers 5.17 to 5.27, and this is 4.57.1.\n"),
        ("", ", resume_from_checkpoint='out/checkpoint-5'", "Leave resume_from_checkpoint out."),
    ],
)
def test_job_train_says_what_it_cannot_do(tmp_path, before, arguments, message):
    trainer = "types.SimpleNamespace(args=types.SimpleNamespace(output_dir='out'))"
    script = f"import types, transformers, htctune\n{before}\nhtctune.start().train({trainer}{arguments})"
    assert message in Job(tmp_path, script=write_files(tmp_path, {"s.py": script}) / "s.py").start().wait(2).output
