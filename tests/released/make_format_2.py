"""Makes format-2.tar.gz: what release 0.2.0 stored, written by that release itself. Needs the git history.

python -m tests.released.make_format_2
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests import tiny
from tests.predict.rows import corpus, write_csv
from tests.released.make import FLAGS

RELEASE = "5f62277"
ARCHIVE = Path(__file__).with_name("format-2.tar.gz")
STUDY = "model_name_or_path: data/model\nmax_steps: 4\nhalving: 2\ngrid:\n  learning_rate: [1e-3, 1e-2]\n"
KEPT = ["data/model", "corpus.csv", "s.yaml", "results"]

# That release's command, which runs each job here in place of queueing it. One share of `half` is never run.
COMMAND = """
import os, subprocess, sys
from htctune.access import cli, condor
from htctune.access.study import dag, stages, steps
from htctune.access.submit import Frozen

def submit(macros, runs, *_):
    for run in (run for run in runs if run != "half-2of2"):
        words = ["./run.sh", run, "--config", macros["recipe"].replace(condor.EACH_RUN, run)]
        subprocess.run(words, env=os.environ | {"HTCTUNE_SCRIPT": macros["script"]}, check=True)

def submit_study(study, left):
    for stage in left:
        (frozen := Frozen(requests := stages.work_of(study, stage))).write()
        submit(frozen.macros(), [request.run for request in requests])
        stages.conclude(study, stage)
    study.write(), steps.finish(study), study.write()

condor.queued_jobs, condor.jobs_here, condor.submit, dag.submit = dict, lambda *_: {}, submit, submit_study
cli.main()
"""


def main():
    with tempfile.TemporaryDirectory() as name:
        kit = Path(name)
        source = subprocess.check_output(["git", "archive", RELEASE], cwd=Path(__file__).parents[2])
        subprocess.run(["tar", "-x"], input=source, cwd=kit, check=True)
        tiny.SIZE.update(hidden_size=8, intermediate_size=8, num_hidden_layers=1)
        tiny.make_bert(kit / "data/model")
        (kit / "s.yaml").write_text(STUDY)
        write_csv(kit / "corpus.csv", corpus(24))
        environment = os.environ | {"PYTHONPATH": name, "HTCTUNE_PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}

        def python(*words):
            subprocess.run([sys.executable, *words], cwd=kit, env=environment, check=True)

        python("train.py", "finished", *FLAGS.split(), "--test_file", "data/sample.csv")
        python("train.py", "paused", *FLAGS.split(), "--pause_at_step", "10")
        for run in ("whole", "half"):
            python("-c", COMMAND, "predict", "finished", "corpus.csv", "--jobs", "2", f"run={run}", "--no-check")
        python("-c", COMMAND, "status")
        python("-c", COMMAND, "sweep", "s.yaml", "pool=local", "--no-check")
        python("-c", COMMAND, "pack", *FLAGS.split())

        with tarfile.open(ARCHIVE, "w:gz") as archive:
            for path in [*(kit / name for name in KEPT), *kit.glob("htctune-pack-*.tar")]:
                archive.add(path, path.relative_to(kit))


if __name__ == "__main__":
    main()
