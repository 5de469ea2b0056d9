"""What the kit asks of an access point and of staging, and the submit lines that the command passes on."""

import json
import os
import sys
import time
from pathlib import Path

import pytest

from htctune.cli.pool import condor
from htctune.cli.submit.request import parse_request
from htctune.errors import UserError
from tests.cli.test_command import MAIN, htctune, on_pool
from tests.harness import KIT, STEP, At
from tests.pool import copy_kit

CHECK = ["check", "--model_name_or_path", "data/model", "image=osdf:///lab/image.sif"]


def note_touches():
    """Counts, from the first step on, each listing of staging and each file that is opened or renamed there."""
    touches = Path(os.environ["STAGING_DIR"]).with_name("touches").open("w", buffering=1)

    def audit(event, arguments):
        if event in ("os.listdir", "os.scandir", "open", "os.rename") and "/staging/" in str(arguments[:2]):
            print(event, file=touches)

    sys.addaudithook(audit)


def let_ten_seconds_pass_with_each_step(progress, *_):
    real = time.monotonic
    time.monotonic = lambda: real() + 10 * progress.trainer.state.global_step
    note_touches()


def test_a_quarter_hour_of_training_writes_to_staging_once_and_lists_nothing(job):
    job.start("--max_steps 99", At(STEP, 1, let_ten_seconds_pass_with_each_step), At(STEP, 90, 9)).wait(-9)
    assert (job.root / "touches").read_text().split() == [
        "open",
        "os.rename",
        "open",
    ]  # run.json, and its folder's sync


def with_get_quotas(folder, table):
    (folder / "get_quotas").write_text(f"#!/bin/sh\ncat <<EOF\n{table}\nEOF\n")
    (folder / "get_quotas").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def test_check_asks_get_quotas_and_walks_nothing(kit, tmp_path):
    (staging := tmp_path / "staging/deep/deeper").mkdir(parents=True)
    staging = staging.parents[1]
    forbid = "sys.addaudithook(lambda e, a: e in ('os.scandir', 'os.listdir') and 'staging/deep' in str(a) and 1 / 0)"
    headings = "Path  Disk_Used(GB)  Disk_Limit(GB)  Files_Used  File_Limit\n/home/ann  39.9  40  8039  N/A"
    for row, code, text in [("13.5 500 12 N/A", 0, "They go to"), ("13.5 100 995 1000", 2, "86.5 GB and 5 items left")]:
        path = with_get_quotas(tmp_path, f"{headings}\n{staging} {row}")
        free = "import shutil; shutil.disk_usage = lambda _: type('Usage', (), {'free': 1e15})"
        output = htctune(kit, *CHECK, code=code, before=f"{forbid}\n{free}", STAGING=str(staging), **path)
        assert text in output and "not checked  quota" not in output
    path = with_get_quotas(tmp_path, "No such path.")
    assert "not checked  quota" in htctune(kit, *CHECK, before=forbid, STAGING=str(staging), **path)


def test_check_computes_on_one_thread_and_stops_reading_in_time(kit):
    (kit / "data/many.csv").write_text("text,label\n" + "some words,a\n" * 5000 + "more words,b\n")
    watch = """
from htctune.cli import main
check = main.run_checks
def watched(*arguments):
    import os, psutil
    from htctune.cli import libraries
    libraries.use_one_thread(), libraries.import_without_torch()
    from htctune.data import preparation
    preparation.SAMPLE_SECONDS = 0
    check(*arguments)
    print("busy threads:", sum(thread.user_time > 0.05 for thread in psutil.Process().threads()))
main.run_checks = watched
"""
    output = htctune(kit, *CHECK, "--train_file", "data/many.csv", before=watch, OMP_NUM_THREADS="8")
    assert "The job checks it" in output and "2,001 rows read" in output and "busy threads: 1" in output


def test_check_steers_large_files_in_both_directions(kit):
    with (kit / "htctune-pack-1.tar").open("wb") as file:
        file.truncate(15_000_000_000)
    output = htctune(kit, *CHECK, "pool=ospool", "inputs=htctune-pack-1.tar", code=2)
    assert "15.0 GB" in output and "inputs=osdf:///ospool/apXX/data/USER/htctune-pack-1.tar" in output

    large = "from htctune.cli import libraries; libraries.import_without_torch()\n"
    large += "from htctune.cli.check import preview; preview.model_facts = lambda _: (7_000_000_000, False)"
    assert "model_to=osdf:///chtc/staging/" in htctune(kit, *CHECK, before=large)
    assert "model_to=" not in htctune(kit, *CHECK, "model_to=osdf:///chtc/staging/a/ann", before=large)
    output = htctune(kit, *CHECK, f"staging={kit}", before=large, code=2)  # for three checkpoints of 84 GB
    assert "So it stays on staging" in output and "relies on its timed checkpoints" in output


@pytest.mark.parametrize(("pool", "epochs", "is_told"), [("ospool", 1e11, True), ("ospool", 3, False)])
def test_check_foresees_a_run_that_is_too_long_for_ospool(kit, pool, epochs, is_told):
    assert ("after 30 starts" in htctune(kit, *CHECK, f"pool={pool}", "--num_train_epochs", epochs)) == is_told


def test_status_tells_a_run_that_is_too_long_for_ospool(desk, job):
    record = job.evict_at(2).record | {"run": "long", "seconds_left": 200 * 3600}
    desk.submit("long", "memory=9000GB", lines=['+JobDurationCategory = "Medium"'])
    (desk.results("long") / "run.json").write_text(json.dumps(record))
    assert "long: This run needs about 200.0 h more" in desk.run(desk.pool.python, "-c", MAIN, "status")


def test_the_command_passes_other_submit_lines_on(desk):
    (desk.folder / "idle.py").write_text("")
    lines = [
        "+ProjectName=My_Lab",
        "MY.Weight=2.5",
        "priority=7",
        "-append",
        "kill_sig = SIGINT",
        "requirements=TARGET.Absent =?= true",
    ]
    on_pool(desk, "submit", "--no-check", "script=idle.py", "gpus=0", *lines)
    assert desk.run("condor_q", "-af", "ProjectName", "Weight", "JobPrio", "RequestGPUs").split() == [
        *("My_Lab", "2.5", "7", "0")
    ]
    assert desk.run("condor_q", "-af", "KillSig").strip() == "SIGINT"
    requirements = desk.run("condor_q", "-af:r", "Requirements")
    assert "TARGET.Absent" in requirements and "MachineAttrMachine0" in requirements


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("gpu_memroy=24GB", "Did you mean gpu_memory="),
        ("want_ospol=true", "Did you mean want_ospool="),
        ("learning_rate=1e-4", "Settings are --flags"),
        ("lr=0.01", "no macro lr="),
        ("model=bert-base-cased", "no macro model="),
        ("want_ospool=maybe", "must be true or false"),
        ("request_memory=9GB", "train.sub sets request_memory itself"),
        ("Environment=A=1", "train.sub sets Environment itself"),
        ("MY.GPUJobLength=long", "train.sub sets [+]GPUJobLength itself"),
        ("getenv=true", "may hold secrets"),
        ("queue=5", "no submit line"),
        ("include command : ls\nx=1", "neither a macro"),
    ],
)
def test_a_line_that_would_not_do_what_it_says_is_refused(monkeypatch, word, message):
    monkeypatch.chdir(KIT)
    with pytest.raises(UserError, match=message):
        parse_request([word])


def test_the_command_decides_on_staging_as_train_sub_does(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_kit(tmp_path / "kit"))
    (tmp_path / "staging").mkdir()
    for folder in ("staging", "absent"):
        monkeypatch.setenv("STAGING", str(tmp_path / folder))
        for words in ("new", "new want_ospool=true", "new want_ospool=no", "new staging=", "new pool=ospool"):
            request = parse_request([*words.split(), "image=a.sif"])
            description = condor.describe(request.macros | {"run": request.run}, look_only=True)
            assert f"STAGING_DIR='{request.staging}'" in description.expand("environment"), (folder, words)


def test_the_command_issues_credentials_before_it_submits(desk):
    (desk.folder / "idle.py").write_text("")
    asks = "import htcondor2; htcondor2.Submit.issue_credentials = lambda _: 'http://127.0.0.1/consent'"
    words = ["submit", "--no-check", "script=idle.py", "pool=local", f"python={desk.pool.python}"]
    assert "Visit http://127.0.0.1/consent" in desk.run(desk.pool.python, "-c", f"{asks}\n{MAIN}", *words, code=2)
    assert not desk.run("condor_q", "-af", "ClusterId").strip()
