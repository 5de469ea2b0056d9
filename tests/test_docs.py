"""The docs name only things that exist, and the tutorial works as written."""

import re
import subprocess
import sys
from dataclasses import fields

import pytest
import typer
from transformers import TrainingArguments

from htctune.cli.main import app
from htctune.cli.submit.request import MACROS
from htctune.settings.flags import OWN_FIELDS, declared_in
from htctune.settings.mapping import MapSettings
from htctune.settings.prediction import FIELDS
from htctune.tasks import TASKS
from tests.harness import KIT, read_record
from tests.predict.rows import predictions

PAGES = [KIT / "README.md", KIT / "CHANGELOG.md", KIT / "data/README.md", *sorted((KIT / "docs").glob("*.md"))]
SOURCE = "".join(
    path.read_text() for folder in ("htctune", "benchmarks", "examples") for path in (KIT / folder).rglob("*.py")
)
MAKEFILES = (KIT / "Makefile").read_text() + (KIT / "scripts/image.mk").read_text()
SUBMIT_FILES = "".join(path.read_text() for path in [KIT / "train.sub", *KIT.glob("submit/**/*.sub")])
COMMAND = typer.main.get_command(app)
COMMAND_FLAGS = {
    flag
    for command in [COMMAND, *COMMAND.commands.values()]
    for parameter in command.params
    for flag in [*parameter.opts, *parameter.secondary_opts]
}
PARSED_FLAGS = set(re.findall(r'add_argument\(\s*"(--[\w-]+)"', SOURCE))  # of the benchmarks and the self-test
OTHER_PROGRAMS_FLAGS = {
    "all",
    "external",
    "upgrade",
    "requirement",
    "best",
    "latest",
    "flag",
    "your_flag",
    "help",
    "dropout",
    "layers",
    "augment",
    "hub_token",
}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).strip().lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_files_flags_and_targets_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), (target, anchor)
    for name in re.findall(
        r"(?<![\w/])(?:htctune|recipes|scripts|examples|tests|benchmarks|docs|submit)/[\w/-]+\.\w+", text
    ):
        name = name.removeprefix("htctune/kit/")  # where `init` puts a file whose name a project has taken
        assert (KIT / name).exists() or name in ("submit/NAME.sub", "submit/POOL.sub"), name
    settings = {
        *OWN_FIELDS,
        *FIELDS,
        *declared_in(MapSettings),
        *(field.name for field in fields(TrainingArguments)),
        "config",
        *OTHER_PROGRAMS_FLAGS,
    }
    for flag in re.findall(r"(?<![\w-])--([a-z][\w-]*)", text):
        assert flag in settings or f"--{flag}" in COMMAND_FLAGS | PARSED_FLAGS, flag
    for target in re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE):
        assert f"\n{target}:" in MAKEFILES, target


def test_every_macro_is_in_train_sub_and_on_the_pools_page():
    for macro in MACROS:
        assert f"$({macro}" in SUBMIT_FILES or macro in ("sends_packages", "image_python")  # of the command alone
        assert f"`{macro}=" in (KIT / "docs/pools.md").read_text()


def test_the_troubleshooting_page_quotes_real_messages():
    code = SOURCE + SUBMIT_FILES + "".join(path.read_text() for path in [KIT / "run.sh", *KIT.glob("htctune/*/*.sh")])
    quoted = re.findall(r"^\| `([^`]+)`", (KIT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert len(quoted) > 20 and [message for message in quoted if message not in code] == []


def test_the_settings_page_is_current():
    page = subprocess.check_output([sys.executable, KIT / "scripts/settings_page.py"], text=True)
    assert page == (KIT / "docs/settings.md").read_text(), "run `make docs`"


def test_the_tutorial(desk, hub, bert, decoder):
    """Runs each block in the shell that `make pool` opens, with tiny models under the real ones' names."""
    hub.push(bert, TASKS["classification"].default_model), hub.push(decoder, TASKS["causal"].default_model)
    python = desk.pool.python
    shell = ["env", "HTCTUNE_POOL=local", f"HTCTUNE_PYTHON={python}", f"HF_ENDPOINT={hub.url}", "bash", "-euc"]
    commands = (
        f'python() {{ {python} "$@"; }}; htctune() {{ python -c \'from htctune.cli.main import *; main()\' "$@"; }}'
    )
    blocks = re.findall(r"```sh\n(.*?)```", (KIT / "docs/tutorial.md").read_text(), re.DOTALL)
    desk.linger(only_if='job.settings.run == "demo"')
    for block in blocks:
        if "†" not in block and "make " not in block:
            if "condor_vacate_job" in block:
                desk.wait_until_training("demo")
            if "htctune stop" in block:
                desk.wait_until_training("long")
            desk.run(*shell, f"{commands}\n{block}")
    states = {path.parent.name: read_record(path.parent)["state"] for path in desk.folder.glob("results/*/run.json")}
    assert states.pop("long") == "stopped" and list(desk.folder.glob("results/long-step-*/model/config.json"))
    assert len(states) == 10 and set(states.values()) == {"finished"}
    assert "test_accuracy" in read_record(desk.results("tickets"))["metrics"]
    assert len(predictions(desk.results("sorted"))) == 80
    assert "evicted" in [start["reason"] for start in read_record(desk.results("demo"))["starts"]]
