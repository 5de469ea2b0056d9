"""A Hub that is busy, down or unwilling. The clients are the real ones, and the Hub stands on loopback."""

import shutil
import signal
import socket
import time
from email.utils import formatdate

import huggingface_hub
import pytest

from htctune.data import hub as patience
from htctune.errors import MachineError, UserError, explain, fetching
from htctune.models.source import find_model
from htctune.settings import Settings
from tests.harness import KIT, Job

MODEL = Settings("run", model_name_or_path="lab/model")


class Clock:
    """Lets a wait of minutes pass at once."""

    def __init__(self):
        self.now, self.pauses, self.time = 0, [], time.time

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        self.pauses.append(seconds)


@pytest.fixture
def clock(hub, bert, tmp_path, monkeypatch):
    """Also points this process's client at the Hub."""
    hub.push(bert), hub.push(bert, "lab/gated")
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path / "cache")}
    for name, value in (settings | {"HF_HUB_DISABLE_XET": False, "HF_HUB_OFFLINE": False}).items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(patience, "time", clock := Clock())
    yield clock
    huggingface_hub.close_session()


@pytest.mark.parametrize("route", ["/revision/main", "/tree/", "/config.json", "/model.safetensors"])
@pytest.mark.parametrize("status", [429, 503])
def test_each_route_of_a_model_waits_as_asked(hub, clock, bert, route, status):
    hub.fail(route, status, {"Retry-After": "100"}, times=7)  # the library by itself tries six times at most
    weights = find_model(MODEL, {}).with_weights() / "model.safetensors"
    assert weights.read_bytes() == (bert / "model.safetensors").read_bytes()
    assert len(clock.pauses) == 7 and all(100 <= pause <= 110 for pause in clock.pauses)
    assert not [path for path, _ in hub.requests if "xet" in path]


@pytest.mark.parametrize("form", ["date", "rate limit"])
def test_the_other_ways_to_ask_for_a_wait(hub, clock, form):
    date = {"Retry-After": formatdate(time.time() + 260, usegmt=True)}
    hub.fail("/revision/", 429, date if form == "date" else {"RateLimit": '"api";r=0;t=250'})
    find_model(MODEL, {})
    assert len(clock.pauses) == 1 and 200 < clock.pauses[0] < 290


@pytest.mark.parametrize(
    ("status", "headers", "waits", "message"),
    [
        (429, {"Retry-After": "200"}, (600, 900), "rate limit"),
        (429, {"Retry-After": "86400"}, (0, 0), "rate limit"),
        (429, {"Retry-After": "soon"}, (60, 125), "rate limit"),
        (503, {}, (60, 125), r"unreachable or busy \(it answers 503\)"),
        (None, {}, (5, 11), "unreachable or busy"),
        (403, {}, (0, 0), "this machine's network forbids it"),
    ],
)
def test_the_wait_is_bounded_and_then_another_machine_is_tried(hub, clock, status, headers, waits, message):
    hub.fail("/", status, headers, times=1000)
    with pytest.raises(MachineError, match=f"Cannot download the model lab/model: .*{message}"):
        find_model(MODEL, {})
    assert waits[0] <= clock.now <= waits[1]


def test_a_dropped_connection_is_tried_again(hub, clock):
    hub.fail("/revision/", None, times=2)
    assert find_model(MODEL, {}).on_hub and len(clock.pauses) == 2


def test_the_cache_serves_a_laptop_without_a_network(hub, clock):
    cached = find_model(MODEL, {})
    hub.fail("/", None, times=1000)
    assert find_model(MODEL, {}) == cached


def test_a_hub_that_never_answers_is_given_up(hub, clock, monkeypatch):
    monkeypatch.setattr(patience, "MAX_SILENCE", 0.05)
    hub.is_silent = True
    with pytest.raises(MachineError, match="unreachable"):
        find_model(MODEL, {})


@pytest.mark.parametrize(
    ("name", "revision", "refusal", "message"),
    [
        ("lab/mispelt", None, None, "Cannot find the model lab/mispelt"),
        ("./no/such/folder", None, None, "Cannot find the model ./no/such/folder"),
        ("lab/gated", None, None, "is gated"),
        ("lab/model", "v2", None, "no such revision"),
        ("lab/model", "9" * 40, None, "no such revision"),
        ("lab/model", None, (401, "Invalid credentials in Authorization header"), "Invalid credentials.*HF_TOKEN"),
        ("lab/model", None, (403, "The token lacks access to gated repositories"), "The token lacks.*HF_TOKEN"),
    ],
)
def test_a_mistake_is_named_at_once(hub, clock, name, revision, refusal, message):
    if refusal:
        hub.fail("/", refusal[0], {"X-Error-Message": refusal[1]})
    with pytest.raises(UserError, match=message):
        find_model(Settings("run", model_name_or_path=name, model_revision=revision), {})
    assert not clock.pauses


def test_only_the_hubs_connections_are_blamed_on_the_hub():
    with pytest.raises(BrokenPipeError), fetching("a model"):
        raise BrokenPipeError
    with pytest.raises(ConnectionError) as raised, socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        socket.create_connection(unused.getsockname())
    assert explain(raised.value) is None and explain(ConnectionError("my database")) is None
    with pytest.raises(MachineError, match="unreachable or busy"), fetching("a data set"):
        raise RuntimeError("Task error: CAS Client Error: HTTP status client error (429 Too Many Requests)")


@pytest.fixture
def job_on_the_hub(hub, bert, tmp_path):
    """Its data set needs a card to be read rightly: without it, the test rows would be trained on too."""
    (folder := tmp_path / "set").mkdir()
    for name in ("first.csv", "second.csv"):
        shutil.copy(KIT / "data/sample.csv", folder / name)
    (folder / "README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: first.csv\n---\n")
    hub.push(bert), hub.push(folder, "lab/set")
    flags = "--model_name_or_path lab/model --dataset_name lab/set --learning_rate 0.01 --logging_steps 2"
    flags += " --num_train_epochs 3"
    return Job(tmp_path / "job", flags, **hub.environment | {"HF_HUB_DISABLE_XET": "0"})


def test_a_busy_hub_only_delays_a_job(hub, job_on_the_hub, unbroken):
    routes = [
        "api/datasets/lab/set/tree",
        "README.md",
        "dataset_infos.json",
        "first.csv",
        "api/datasets",
        "safetensors",
    ]
    for route in routes:
        hub.fail(route, 429, {"Retry-After": "1"})
    process = job_on_the_hub.finish(through_run_sh=True)
    assert process.outcome == unbroken.outcome
    assert process.output.count("rate limit. Trying again in 1 s") == len(routes)


def test_a_job_that_waits_for_the_hub_can_be_evicted(hub, job_on_the_hub):
    hub.fail("model.safetensors", 503, {"Retry-After": "800"})
    process = job_on_the_hub.start(through_run_sh=True).wait_for("Trying again in 13 min")
    process.send(signal.SIGTERM)
    assert process.wait(143).record["starts"][0]["reason"] == "evicted"


@pytest.mark.parametrize(
    ("route", "status", "code", "message"),
    [
        ("dataset_infos.json", 429, 75, "Cannot download the data set lab/set: the Hub's rate limit"),
        ("first.csv", 503, 75, "Cannot download the data set lab/set: the Hub is unreachable or busy"),
        ("/datasets/lab/set/resolve", 401, 2, "Cannot find the data set lab/set"),
    ],
)
def test_whose_fault_a_data_set_is(hub, job_on_the_hub, route, status, code, message):
    hub.fail(route, status, {"Retry-After": "9999"} | ({"X-Error-Code": "RepoNotFound"} if code == 2 else {}), 99)
    output = job_on_the_hub.start(through_run_sh=True).wait(code).output
    assert message in output and "Traceback" not in output


def test_a_users_own_script_waits_too(hub, bert, tmp_path):
    hub.push(bert)
    hub.fail("config.json", 429, {"Retry-After": "1"})
    hub.fail("tokenizer.json", 429, {"Retry-After": "9999"})
    lines = ["from huggingface_hub import hf_hub_download", "import htctune", "htctune.start()"]
    lines += [f"print(hf_hub_download('lab/model', '{name}'))" for name in ("config.json", "tokenizer.json")]
    (tmp_path / "mine.py").write_text("\n".join(lines))
    output = Job(tmp_path, script=tmp_path / "mine.py", **hub.environment).start(through_run_sh=True).wait(75).output
    assert "Trying again in 1 s" in output and "/config.json" in output and "rate limit has not lifted" in output


def test_the_patience_outlasts_the_librarys_client(hub, clock):
    patience.be_patient()
    huggingface_hub.close_session()  # as the library does after a failed connection
    hub.fail("/revision/main", 503, {"Retry-After": "100"}, times=2)
    assert huggingface_hub.HfApi(hub.url).model_info("lab/model", revision="main").sha and len(clock.pauses) == 2


def test_a_file_that_is_too_large_for_http_gets_advice_that_a_job_can_follow(hub, clock, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "MAX_HTTP_DOWNLOAD_SIZE", 50_000)
    with pytest.raises(UserError, match="which a job cannot download"):
        find_model(MODEL, {}).with_weights()
