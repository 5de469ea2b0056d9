"""The htctune command, as a user runs it."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
import yaml

from htctune.cli.kit import kit_files
from htctune.cli.runs.status import explain_hold
from htctune.cli.runs.views import JobEvent
from htctune.cli.study.sweep_file import read_sweep
from htctune.cli.submit.request import parse_request
from htctune.errors import UserError
from tests.harness import KIT, QUICK_START, Job, read_record, wait_until
from tests.image_kit import serve_registry
from tests.pool import Desk
from tests.servers import Service

MAIN = "from htctune.cli.main import main; main()"


def htctune(folder, *words, code=0, before="", **variables):
    """Without a pool. torch is importable, and must stay unused."""
    watch = "import atexit, sys; atexit.register(lambda: sys.modules.get('torch') and print('imported torch'))"
    command = [sys.executable, "-c", f"{QUICK_START}{watch}\n{before}\n{MAIN}", *map(str, words)]
    environment = os.environ | {"CONDOR_CONFIG": os.devnull} | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.returncode == code and "Traceback" not in output and "imported torch" not in output, output
    return done.stdout if code == 0 else output


def on_pool(desk, *words, code=0):
    return desk.run(desk.pool.python, "-c", MAIN, *words, f"python={desk.pool.python}", "pool=local", code=code)


def test_check_shows_every_mistake_at_once(kit, tmp_path):
    (kit / ".env").mkdir()  # a virtual environment
    (kit / "mine.csv").write_text("review,label\nx,1\n")
    with serve_registry(tmp_path / "registry") as host:
        words = ["--learning_rat", "1", "--train_file", "mine.csv", "--model_name_or_path", "data/model", "-w"]
        output = htctune(kit, "check", *words, f"image=docker://{host}/absent:1", "staging=/absent", code=2)
    problems = {line.split()[1] for line in output.splitlines() if line.startswith("problem")}
    assert problems == {"image", "request", "settings", "inputs", "data", "W&B", "checkpoints"}
    assert "Did you mean learning_rate?" in output and "make push-container" in output
    assert not (kit / "results").exists()


def test_check_shows_a_row_and_does_not_fail_on_what_it_cannot_reach(kit, decoder, hub):
    shutil.copytree(decoder, kit / "data/decoder")
    flags = ["--task", "causal", "--max_length", "24", "image=osdf:///lab/image.sif", "--model_name_or_path"]
    output = htctune(kit, "check", *flags, "data/decoder")
    assert "<|im_start|>user\\n" in output and "trained on: " in output and "100% are truncated to 24" in output
    assert "gpu_memory=2GB" in output and output.count("not checked") == 2  # the image and the pool
    hub.status = 503
    assert "not checked  model" in htctune(kit, "check", *flags, "lab/model", **hub.environment)


def test_check_knows_the_quota_and_a_reused_name(kit, tmp_path):
    job = Job(tmp_path, f"--model_name_or_path {kit}/data/model")
    job.evict_at(2)
    words = ["check", "run", "--model_name_or_path", "data/model", f"staging={tmp_path}/staging", "image=run.sh"]
    assert "run has reached step 2" in htctune(kit, *words)
    output = htctune(kit, *words, "--seed", "1", code=2, STAGING_QUOTA_GB="0.001")
    assert "seed: was the default, is now 1" in output and "on staging, whose quota has" in output


def test_check_finds_a_request_that_no_slot_matches(desk):
    output = on_pool(desk, "check", "--model_name_or_path", "data/model", "gpu_memory=80GB", code=2)
    assert "No slot matches gpu_memory=80GB. The most on offer is gpu_memory=43GB." in output


def test_without_the_bindings_all_but_the_queue_works(kit):
    no_wheel = {"before": "sys.modules['htcondor2'] = None"}
    flags = ["--model_name_or_path", "data/model"]
    assert "not checked  request" in htctune(kit, "check", *flags, "image=run.sh", **no_wheel)
    assert "Finished at step 2" in htctune(kit, "submit", "--local", *flags, "--max_steps", "2", **no_wheel)
    (run,) = (path.name for path in (kit / "results").iterdir())
    assert run.count("-") == 2  # a memorable name
    assert "finished  2/2" in htctune(kit, "status", **no_wheel)
    assert run in htctune(kit, "report", **no_wheel)
    assert "only for Linux" in htctune(kit, "submit", *flags, code=75, **no_wheel)


def test_a_dry_run_shows_the_job_and_writes_nothing(kit):
    before = set(kit.iterdir())
    output = htctune(kit, "submit", "mine", "--dry-run", "--no-check", "image=a.sif", "memory=9GB", "--seed", "3")
    assert "request_memory = 9GB" in output and "seed: '3'" in output and "/mine.yaml'" in output
    assert set(kit.iterdir()) == before


def test_a_pack_needs_no_network(kit, hub, bert, unbroken, tmp_path):
    commit = hub.push(bert)
    (tmp_path / "set").mkdir()
    shutil.copy(KIT / "data/sample.csv", tmp_path / "set/train.csv")
    flags = ["--model_name_or_path", "lab/model", "--dataset_name", "../set"]
    for _ in range(2):
        htctune(kit, "pack", *flags, "--to", tmp_path, **hub.environment)
    (pack,) = tmp_path.glob("htctune-pack-*.tar")

    with Service().serving() as network:
        network.status = 500
        routes = dict.fromkeys(["HF_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], network.url)
        job = Job(tmp_path / "job", " ".join(flags), HF_HOME=str(tmp_path / "empty"), **routes)
        options = {"prepare": lambda folder: shutil.copy(pack, folder), "through_run_sh": True}
        process = job.finish("--learning_rate 0.01 --num_train_epochs 3 --logging_steps 2", **options)
    assert not network.requests
    assert process.outcome == unbroken.outcome and process.record["identity"]["model"] == f"lab/model@{commit}"


def test_values_arrive_as_typed_and_a_queued_run_is_frozen_and_not_doubled(desk):
    odd = "a 'b' \"c\" $(Cluster) $$(Machine) #d"
    (desk.folder / "data/odd name.csv").write_text(
        (KIT / "data/sample.csv").read_text().replace("text", '"' + odd.replace('"', '""') + '"', 1)
    )
    staging = desk.pool.staging / "it's $(Cluster)"
    desk.run("mkdir", staging)
    words = ["submit", "odd", "--no-check", "--model_name_or_path", "data/model", f"staging={staging}"]
    words += ["--train_file", "data/odd name.csv", "--text_column", odd]
    desk.run("git", "init", "-q")
    desk.run("git", "-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "-qm", "a", "--allow-empty")
    on_pool(desk, *words)
    (desk.folder / "train.py").write_text("an edit that would break the job")
    assert "is in the queue already" in on_pool(desk, *words, code=2)
    desk.wait_for("odd", "Job terminated.")
    record = read_record(staging / "results/odd")
    assert (record["settings"]["text_column"], record["state"]) == (odd, "finished")
    assert record["commit"] == desk.run("git", "rev-parse", "HEAD").strip()

    (desk.folder / "echo.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    flags = ["--note", odd.replace("$$", "$"), "", "x\\y"]
    on_pool(desk, "submit", "echo", "script=echo.py", *flags)
    desk.wait_for("echo", "Job terminated.")
    assert json.loads(desk.log("echo", "out")) == ["echo", *flags]


def test_status_explains_an_idle_job(desk):
    desk.submit("greedy", "memory=9000GB")
    output = desk.run(desk.pool.python, "-c", MAIN, "status")
    assert "greedy has been idle" in output and "No slot matches memory=9000GB" in output


def test_a_job_that_was_submitted_on_hold_can_be_stopped(desk):
    desk.submit("parked", "hold=true")
    assert "parked has stopped" in desk.run(desk.pool.python, "-c", MAIN, "stop", "parked")


@pytest.mark.parametrize(
    ("code", "subcode", "advice"),
    [(1, 0, "condor_release 7.0"), (34, 102, "RequestMemory"), (34, 104, "RequestDisk"), (3, 45, "container")],
)
def test_a_hold_comes_with_its_fix(code, subcode, advice):
    assert advice in explain_hold(
        "run", JobEvent("7.0", "held", 0, {"HoldReasonCode": code, "HoldReasonSubCode": subcode})
    )


def test_a_sampled_sweep_is_seeded_and_capped(tmp_path):
    def runs(**extra):
        grid = {name: list(range(1, 1001)) for name in ("seed", "batch_size", "max_length")}
        (tmp_path / "s.yaml").write_text(yaml.safe_dump({"grid": grid, "warmup_steps": 3} | extra))
        return [
            (request.run, request.values)
            for request in read_sweep(tmp_path / "s.yaml", parse_request([]), 100).requests
        ]

    assert runs(samples=3) == runs(samples=5)[:3] != runs(samples=3, sample_seed=1)
    assert runs(samples=1)[0][1]["warmup_steps"] == "3"
    with pytest.raises(UserError, match="1,000,000,000 runs, and the cap is 100"):
        runs()


def test_users_text_stays_text_in_a_report(tmp_path, classify):
    odd = "=1+1 <script>[red]"
    (tmp_path / "odd.csv").write_text((KIT / "data/sample.csv").read_text().replace("text", odd, 1))
    Job(tmp_path, classify, staging=False, run="plain").finish()
    job = Job(tmp_path, f"{classify} --train_file ../odd.csv --text_column '{odd}' --seed 1", staging=False, run="odd")
    job.evict_at(10)
    folder = job.finish().folder
    assert odd in htctune(folder, "report")
    rows = list(csv.DictReader(io.StringIO(htctune(folder, "report", "--format", "csv", "--sort", "loss"))))
    assert {row["text_column"] for row in rows} == {"text", f"'{odd}"} and "batch_size" not in rows[0]
    assert float(rows[0]["eval_loss"]) < float(rows[1]["eval_loss"])
    page = (folder / "results/report.html").read_text()
    assert "<script>" not in page and "http" not in page and page.count("odd restarted at step 10") == 3


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A wheel and a git repository of the project as it stands."""
    folder = tmp_path_factory.mktemp("sources")
    for name, source in kit_files().items():
        (folder / "repository" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, folder / "repository" / name)
    git = ["git", "-C", folder / "repository", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "a"]):
        subprocess.run([*git, *command], check=True)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, folder / "repository"]
    subprocess.run(build, check=True, capture_output=True)
    return {"wheel": next(folder.glob("*.whl")), "git": f"git+file://{folder}/repository"}


def installed(pool, sources, source, prepare=lambda project: None):
    """The command, and a kit that it has written."""
    root = Path(tempfile.mkdtemp(dir=pool.root))
    root.chmod(0o755)
    site, home = root / "site", root / "home"
    install = ["install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, sources[source]]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    (home / "kit").mkdir(parents=True)
    prepare(home / "kit")
    command = ["env", f"PYTHONPATH={site}", pool.python, site / "bin/htctune"]
    Desk(pool, home).run(*command, "init", "kit")
    desk = Desk(pool, home / "kit")
    assert (site / "htctune/kit/train.sub").read_bytes() == (desk.folder / "train.sub").read_bytes()
    return command, desk


def test_a_command_from_git_writes_the_kit_that_the_wheel_has(pool, sources):
    _, desk = installed(pool, sources, "git")
    with zipfile.ZipFile(sources["wheel"]) as wheel:
        names = [name for name in wheel.namelist() if name.startswith("htctune/") and "/kit/" not in name]
    assert len(names) > 200 and [name for name in names if not (desk.folder / name).exists()] == []


def test_an_installed_command_runs_a_sweep_on_the_pool(pool, bert, sources):
    command, desk = installed(pool, sources, "wheel")
    shutil.copytree(bert, desk.folder / "data/model")
    grid = {"learning_rate": ["1e-6", "1e-2"], "batch_size": [8, 16]}
    (desk.folder / "lr.yaml").write_text(
        yaml.safe_dump({"model_name_or_path": "data/model", "max_steps": 120, "grid": grid})
    )
    desk.linger(only_if="(args.learning_rate, job.settings.batch_size) == (1e-6, 8)")  # the first run
    staging = pool.staging
    sweep = [*command, "sweep", "lr.yaml", "pool=local", f"python={pool.python}", f"staging={staging}"]
    submitted = desk.run(*sweep).splitlines()[-1]
    runs = [word.strip(",") for word in submitted.split() if word.startswith("lr-")]
    cluster = submitted.split("cluster ")[1].split(".")[0]
    assert len(runs) == 4 and len(list((desk.folder / ".frozen").iterdir())) == 1
    desk.run("condor_hold", f"{cluster}.3")
    desk.wait_until_training(runs[0])
    desk.run("condor_vacate_job", f"{cluster}.0")
    desk.wait_for(runs[0], "Job was evicted")

    lines = desk.run(*command, "status").splitlines()
    assert any(line.startswith(runs[0]) and "/120" in line and "CPU" in line for line in lines), lines
    assert f"{runs[3]} is held. It was held by hand." in map(str.strip, lines)
    assert f"Fix: condor_release {cluster}.3" in map(str.strip, lines)
    desk.run("condor_rm", f"{cluster}.3")
    wait_until(lambda: "Job was aborted" in desk.log(runs[3]), pause=0.1)
    assert f"Submitted {runs[3]} as" in desk.run(*sweep, "--no-check")
    assert desk.run(*command, "status", "--watch").count("finished") == 4
    assert "4 are finished" in desk.run(*sweep, "--no-check")

    ranked = json.loads(desk.run(*command, "report", "--format", "json", "--sort", "accuracy").rpartition("]")[0] + "]")
    assert [row["eval_accuracy"] for row in ranked] == sorted((row["eval_accuracy"] for row in ranked), reverse=True)
    records = {run: read_record(desk.results(run)) for run in runs}
    assert {row["run"]: (row["learning_rate"], row["eval_loss"]) for row in ranked} == {
        run: (record["settings"]["learning_rate"], record["metrics"]["eval_loss"]) for run, record in records.items()
    }
    assert len(records[runs[0]]["starts"]) == 2
    assert {path.name for path in (staging / "results" / runs[0]).iterdir()} == {"checkpoint-120.tar", "run.json"}
