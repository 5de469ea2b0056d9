"""`htctune predict` spreads a corpus over the pool, and puts the result together only when it is whole."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.cli.test_command import htctune, on_pool
from tests.harness import KIT, Job, read_record, wait_until
from tests.predict.rows import corpus, predictions, read_table, write_csv, write_jsonl

# Waits to be evicted or killed, once some of its rows are done.
PATIENT = """
    from htctune.predict import predictor
    import os, time

    def predict(self, rows, usual=predictor.Predictor._if_it_fits):
        if job.settings.run[-4:] in ("1of4", "2of4") and job.step > 60 and not job.resume_from:
            job.checkpoints.publisher.wait()
            (job.results / "waits").write_text(str(os.getpid()))
            while not job.stop_signal:
                time.sleep(0.05)
            (job.results / "waits").unlink()
        return usual(self, rows)

    predictor.Predictor._if_it_fits = predict
"""


def same_rows(found, expected):
    """A batch's other rows change a score's last digits."""
    return [row | {"score": pytest.approx(float(row["score"] or 0), 1e-4)} for row in found] == [
        row | {"score": float(row["score"] or 0)} for row in expected
    ]


def test_twenty_files_are_labelled_by_four_jobs_through_an_eviction_and_a_kill(desk, unbroken, tmp_path):
    shutil.copytree(unbroken.results / "model", desk.results("topics") / "model")
    (desk.folder / "data/corpus").mkdir()
    rows = corpus(1000)
    for number in range(20):
        write_csv(desk.folder / f"data/corpus/{number:02}.csv", rows[50 * number : 50 * number + 50])
    script = desk.folder / "predict.py"
    script.write_text(
        script.read_text().replace("\n    rows = htctune.read_input", f"{PATIENT}\n    rows = htctune.read_input")
    )
    words = ["predict", "topics", "data/corpus/*.csv", "--jobs", "4", "run=all", "--token_budget", "300"]
    words += [f"staging={desk.pool.staging}", "--checkpoint_minutes", "0"]
    assert "1,000 rows in 4 shard(s), of which 0 are" in on_pool(desk, *words)

    def waiting(run):
        paths = (desk.pool.folder / "execute").glob(f"dir_*/scratch/results/{run}/waits")
        return next(filter(None, (path.read_text() for path in paths)), None)

    pid = int(wait_until(lambda: waiting("all-1of4"), lambda: desk.log("all-1of4", "err"), pause=0.1))
    assert not Path(psutil.Process(pid).cwd(), "data").exists(), "a job gets its share, and not all of data/"
    assert "of which 4 are finished or in the queue" in on_pool(desk, *words, "--no-check")
    status = desk.run(desk.pool.python, "-c", "from htctune.cli.main import main; main()", "status")
    assert " rows " in status and "all is not whole yet" in status and not desk.results("all/predictions").exists()
    desk.run("condor_vacate_job", "-constraint", 'HtctuneRun == "all-1of4"')
    os.kill(int(wait_until(lambda: waiting("all-2of4"), pause=0.1)), signal.SIGKILL)
    for share in range(1, 5):
        desk.wait_for(f"all-{share}of4", "Job terminated")

    assert "all is whole: all 1,000 rows are in results/all/predictions" in on_pool(desk, *words)
    for share, reason in ((1, "evicted"), (2, "killed")):
        first, second = read_record(desk.results(f"all-{share}of4"))["starts"]
        assert first["reason"] == reason and second["from_step"] > 0
    flags = f"--model_name_or_path {unbroken.results}/model --input_file '{desk.folder}/data/corpus/*.csv'"
    single = Job(tmp_path, flags, script=KIT / "predict.py").finish()
    assert same_rows(predictions(desk.results("all")), predictions(single.results))


def test_a_prediction_whose_jobs_are_made_one_by_one_is_queued_once_and_stops_whole(desk, unbroken):
    shutil.copytree(unbroken.results / "model", desk.results("topics") / "model")
    write_csv(desk.folder / "data/corpus.csv", corpus(30))
    words = ["predict", "topics", "data/corpus.csv", "--jobs", "3", "run=all", "--no-check", "max_materialize=1"]
    on_pool(desk, *words, "requirements=false")
    desk.wait_for("all-1of3", "Job submitted")
    assert "of which 3 are finished or in the queue" in on_pool(desk, *words)
    assert "submit what is missing" not in desk.htctune("status")
    assert "all has stopped" in desk.htctune("stop", "all")
    assert not desk.run("condor_q", "-factory", "-af", "ClusterId").strip() and not desk.log("all-2of3")


# Stands in for the queue: it notes what would be submitted, and the test then runs those jobs itself.
NO_QUEUE = """
import json, pathlib
from htctune.cli.pool import condor
condor.queued_jobs = dict
condor.submit = lambda macros, runs, *_: pathlib.Path("sent.json").write_text(json.dumps([macros, runs]))
"""


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_one_file_is_shared_out_and_only_what_is_missing_is_sent_again(kit, unbroken, tmp_path, form):
    shutil.copytree(unbroken.results / "model", kit / "results/topics/model")
    rows = [row | ({"late": index} if index > 80 else {}) for index, row in enumerate(corpus(90))]
    path = write_jsonl(kit / "corpus.jsonl", rows)
    words = ["predict", "topics", path.name, "--jobs", "3", "--output_format", form, "--no-check", "image=run.sh"]

    def send_and_run(count):
        htctune(kit, *words, before=NO_QUEUE)
        macros, runs = json.loads((kit / "sent.json").read_text())
        for run in runs[:count]:
            sent = [name.replace("\0", run) for name in macros["inputs"].split(",")]

            def transfer(sandbox, sent=sent):
                subprocess.check_call(["cp", "-r", "--parents", *sent, sandbox], cwd=kit)

            recipe = kit / macros["recipe"].replace("\0", run)
            job = Job(tmp_path / run, f"--config {recipe}", staging=False, run=run, script=KIT / "predict.py")
            shutil.copytree(job.finish(prepare=transfer).results, kit / "results" / run, dirs_exist_ok=True)
            assert 20 < len(read_table(kit / sent[-1])) < 40
        return runs

    runs = send_and_run(2)
    whole = kit / "results" / runs[0].removesuffix("-1of3")
    shutil.rmtree(whole / "shares")
    assert send_and_run(1) == runs[2:] and not (whole / "predictions").exists()
    assert "all 90 rows are in" in htctune(kit, "status")
    assert "To start over, give run=" in htctune(kit, *words, "--start_over", code=2)
    flags = f"--model_name_or_path {unbroken.results}/model --input_file {path} --output_format {form}"
    single = Job(tmp_path / "single", flags, script=KIT / "predict.py").finish()
    assert same_rows(predictions(whole), predictions(single.results))


def test_mistakes_show_before_anything_is_written(kit, unbroken):
    shutil.copytree(unbroken.results / "model", kit / "results/topics/model")
    (kit / "a.csv").write_text("id,text\n1,x\n2,y,z\n")
    assert "no model in results/topic/model" in htctune(kit, "predict", "topic", "a.csv", code=2)
    assert "Put the pattern in quotes" in htctune(kit, "predict", "topics", "a.csv", "b.csv", code=2)
    assert "a.csv, line 3" in htctune(kit, "predict", "topics", "a.csv", "image=run.sh", before=NO_QUEUE, code=2)
    flags = ["--model_name_or_path", "results/topics/model", "--input_file", "a.csv", "script=predict.py"]
    output = htctune(kit, "check", *flags, "image=run.sh", code=2)
    assert "a.csv, line 3" in output and "would not reach the job" in output
    assert [path.name for path in (kit / "results").iterdir()] == ["topics"]
