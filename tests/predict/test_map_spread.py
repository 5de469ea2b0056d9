"""`htctune map` cuts a corpus for a user's function, and puts together what one job would have written."""

import datetime
import json
import os
import shlex
import shutil
import signal
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.cli.test_command import htctune, on_pool
from tests.harness import Job, read_record, wait_until
from tests.predict.rows import predictions, write_csv
from tests.predict.test_map import EXPECTED, LENGTHS, ROWS, SEEN, write_script

# Stands in for the queue: it notes what would be submitted, and the test then runs those jobs itself.
NO_QUEUE = """
import json, pathlib
from htctune.cli.pool import condor
condor.queued_jobs = dict
condor.submit = lambda macros, runs, _, flags: pathlib.Path("sent.json").write_text(json.dumps([macros, runs, flags]))
"""


@pytest.fixture
def spread(kit, tmp_path_factory):
    def send_and_run(*words):
        """Returns the command's output, and each shard's process."""
        output = htctune(kit, *words, "--no-check", "image=htctune-0123456789ab.sif", before=NO_QUEUE)
        macros, runs, flags = json.loads((kit / "sent.json").read_text())
        processes = []
        for run, own in zip(runs, flags, strict=True):
            sent = [name.replace("\0", run) for name in macros["inputs"].split(",")] + [f"results/{run}"]
            job = Job(tmp_path_factory.mktemp(run), shlex.join(own), False, run, kit / macros["script"])

            def transfer(sandbox, sent=sent):
                subprocess.check_call(["cp", "-r", "--parents", *sent, sandbox], cwd=kit)

            processes.append(job.start(prepare=transfer).wait(None))
            shutil.copytree(processes[-1].results, kit / "results" / run, dirs_exist_ok=True)
        return output, processes

    return send_and_run


def test_a_failing_row_is_named_by_its_own_file_and_only_its_shard_is_sent_again(kit, spread):
    write_csv(kit / "a.csv", ROWS[:50]), write_csv(kit / "b.csv", ROWS[50:])
    (kit / "prompt.txt").write_text("x")
    write_script(kit / "mine.py", f"open('prompt.txt'), [1 / (row['id'] != '00060') for row in rows]\n{LENGTHS}")
    words = ["map", "mine.py", "?.csv", "--jobs", "3", "run=all", "--prompt", "prompt.txt", "--output_format", "jsonl"]
    _, shards = spread(*words)
    assert [shard.code for shard in shards] == [0, 2, 0] and "b.csv, line 12: Zero" in shards[1].output
    assert len(list(shards[0].folder.glob("results/all/shares/*"))) == 1
    assert "all is not whole yet" in htctune(kit, "status") and not (kit / "results/all/predictions").exists()

    write_script(kit / "mine.py")
    output, (shard,) = spread("submit", "all-2of3")
    assert "that it imports has changed" in output and shard.record["starts"][-1]["from_step"] > 0
    assert "all 100 rows are in" in htctune(kit, *words) and predictions(kit / "results/all") == EXPECTED
    assert "freed" in htctune(kit, "clean", "all") and not (kit / "results/all/shares").exists()
    write_script(kit / "mine.py", SEEN)
    assert "give run= a new name" in htctune(kit, *words, code=2)
    (kit / "prompt.txt").write_text("y")
    assert "file prompt.txt: was" in htctune(kit, *words, code=2)


def test_shards_keep_their_cells_and_their_results_get_one_type(kit, spread):
    rows = [{"n": n, "day": datetime.date(2020, 1, n), "sound": bytes([255, n])} for n in range(1, 7)]
    pq.write_table(pa.Table.from_pylist(rows), kit / "a.parquet")
    body = "return [{'seen': repr(row), 'v': [1.0, 0.1] if row['n'] > 4 else None} for row in rows]"
    write_script(kit / "mine.py", body)
    spread(
        "map", "mine.py", "a.parquet", "--jobs", "3", "run=all", "--output_format=parquet", "--keep_columns=n,day,sound"
    )
    assert "all 6 rows are in" in htctune(kit, "status")
    table = pq.read_table(kit / "results/all/predictions")
    assert table.drop("v").to_pylist() == [row | {"seen": repr(row)} for row in rows]
    assert table["v"].type == pa.list_(pa.float64(), 2)


def test_shards_with_different_keys_are_not_put_together(kit, spread):
    write_csv(kit / "a.csv", ROWS)
    write_script(kit / "mine.py", "return [{job.settings.run: 1} for row in rows]")
    spread("map", "mine.py", "a.csv", "--jobs", "2", "run=all")
    assert "have the keys ['all-1of2']" in htctune(kit, "status") and not (kit / "results/all/predictions").exists()


def test_a_name_is_free_as_long_as_no_row_has_an_answer(kit, spread):
    write_csv(kit / "a.csv", ROWS)
    write_script(kit / "mine.py", f"assert sys.argv[2] == 'right'\n{LENGTHS}")
    words = ["map", "mine.py", "a.csv", "--jobs", "2", "run=all", "--output_format", "jsonl", "--word"]
    assert [shard.code for shard in spread(*words, "wrong")[1]] == [2, 2]
    spread(*words, "right")
    assert "all 100 rows are in" in htctune(kit, "status") and predictions(kit / "results/all") == EXPECTED


def test_mistakes_show_before_the_wait(kit):
    write_script(kit / "mine.py")
    (kit / "a.csv").write_text("id,text\n1,x\n2,y,z\n")
    write_csv(kit / "b.csv", ROWS)

    def refusal(*words):
        return htctune(kit, *words, "image=htctune-0123456789ab.sif", before=NO_QUEUE, code=2)

    assert "does not call htctune.start(htctune.MapSettings)" in refusal("map", "train.py", "b.csv")
    assert "Put the pattern in quotes" in refusal("map", "mine.py", "a.csv", "b.csv")
    assert "a.csv, line 3" in refusal("map", "mine.py", "a.csv", "--no-check")
    assert "expected the columns 'name'" in refusal("map", "mine.py", "b.csv", "--keep_columns", "name", "--no-check")
    assert "a.csv, line 3" in refusal("check", "script=mine.py", "--input_file", "a.csv")
    assert "Did you mean --output_format?" in refusal("map", "mine.py", "b.csv", "--output_fromat", "parquet")
    assert not (kit / "results").exists()


def test_it_runs_here_too(kit):
    write_script(kit / "mine.py"), write_csv(kit / "a.csv", ROWS)
    htctune(kit, "map", "mine.py", "a.csv", "--local", "run=all", "--output_format", "jsonl")
    assert predictions(kit / "results/all") == EXPECTED


# Waits to be evicted or killed, once some of its rows are done.
PATIENT = """
if job.settings.run[-4:] in ("1of3", "2of3") and job.step > 100 and not job.resume_from and not job.stop_signal:
    job.checkpoints.publisher.wait()
    (job.results / "waits").write_text(str(os.getpid()))
    while not job.stop_signal:
        time.sleep(0.05)
    (job.results / "waits").unlink()
return [{"content": open(row["file"]).read(), "folder": row["file"].split("/")[-2]} for row in rows]
"""


def test_two_thousand_files_travel_as_three_archives_through_an_eviction_and_a_kill(desk):
    names = [f"clips/{number // 500}/{number:04}.wav" for number in range(2000)]
    for name in names:
        (desk.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (desk.folder / name).write_text(name)
    write_script(desk.folder / "mine.py", PATIENT, "batch_size=50")
    words = ["map", "mine.py", "clips/*/*.wav", "--jobs", "3", "run=all", "gpus=0", "--checkpoint_minutes", "0"]
    words += [f"staging={desk.pool.staging}/files"]
    desk.run("mkdir", desk.pool.staging / "files")
    assert "2,000 rows in 3 shard(s)" in on_pool(desk, *words)

    def waiting(run):
        paths = (desk.pool.folder / "execute").glob(f"dir_*/scratch/results/{run}/waits")
        return next(filter(None, (path.read_text() for path in paths)), None)

    wait_until(lambda: waiting("all-1of3"), lambda: desk.log("all-1of3", "err"), pause=0.1)
    desk.run("condor_vacate_job", "-constraint", 'HtctuneRun == "all-1of3"')
    os.kill(int(wait_until(lambda: waiting("all-2of3"), pause=0.1)), signal.SIGKILL)
    for shard in (1, 2, 3):
        desk.wait_for(f"all-{shard}of3", "Job terminated")
    assert "all 2,000 rows are in" in on_pool(desk, *words)
    assert predictions(desk.results("all")) == [{"file": name, "content": name, "folder": name[6]} for name in names]
    reasons = [read_record(desk.results(f"all-{shard}of3"))["starts"][0]["reason"] for shard in (1, 2, 3)]
    assert reasons == ["evicted", "killed", "finished"] and len(list((desk.pool.staging / "files").rglob("*"))) < 25
