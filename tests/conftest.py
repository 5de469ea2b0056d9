import os
import shutil
import signal

os.environ |= {"TQDM_DISABLE": "1", "TOKENIZERS_PARALLELISM": "false", "WANDB_ERROR_REPORTING": "false"}
for name in ("STAGING", "STAGING_DIR", "HF_TOKEN", "WANDB_API_KEY", "HTCTUNE_POOL", "HTCTUNE_PYTHON"):
    os.environ.pop(name, None)
if "GPU-" in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
    os.environ["HTCTUNE_GPUS"] = "1"  # in a slot, the tests keep to its cards, and take one unless they ask for two

import pytest  # noqa: E402
import torch  # noqa: E402

from tests import tiny  # noqa: E402
from tests.harness import Job  # noqa: E402
from tests.pool import copy_kit, running_pool  # noqa: E402
from tests.servers import Hub  # noqa: E402

POOL_OF_FILE = {"test_pool.py": 2, "test_dag.py": 2, "test_docs.py": 2, "test_any_pool.py": 3}
# What `make test` runs, apart from the tests in these files that need a pool. `make test-all` runs most others.
QUICK = """
    data/ settings/ storage/ resume/test_guard.py resume/test_resume.py test_docs.py test_promises.py test_shape.py
    predict/test_corpus.py predict/test_map.py predict/test_predict.py predict/test_scores.py tasks/test_causal.py
    tasks/test_classification.py tasks/test_every_task.py tasks/test_multi_label.py tasks/test_regression.py
    tasks/test_token_classification.py trainer/test_flat.py trainer/test_kernels.py trainer/test_micro_batches.py
    trainer/test_output_head.py
""".split()
# What `make test-long` runs, since .ci/run has no time for it. Each takes a minute or more of two cores.
LONG = """
    test_benchmarks.py models/test_quantization.py test_docs.py::test_the_tutorial test_pool.py::test_the_demo_falls
    test_any_pool.py::test_a_save_of_25 cli/test_command.py::test_an_installed_command_runs
    cli/test_daily.py::test_a_finished_run_is_safe cli/test_daily.py::test_export_takes_the_best
    cli/test_daily.py::test_the_log_of_a_killed cli/test_daily.py::test_a_merged_model_replaces
    data/test_data.py::test_public_files gpu/test_training.py::test_each_task_learns
    job/test_slot.py::test_an_unknown_uid job/test_lives.py::test_random_projects
    models/test_delivered.py::test_classifiers_of_each_family models/test_delivered.py::test_chat_models_of_each_family
    selftest/test_selftest.py::test_a_resume_that_goes_wrong study/test_dag.py::test_an_own_scripts_study
    trainer/test_fsdp.py::test_evicted_and_killed trainer/test_hooks.py::test_the_copy_gives
""".split()

torch.set_num_threads(1)
# A shell's background job ignores Ctrl-C, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(tuple(LONG)):
            item.add_marker(pytest.mark.long)
        elif "pool" not in item.fixturenames and item.nodeid.removeprefix("tests/").startswith(tuple(QUICK)):
            item.add_marker(pytest.mark.quick)
        if "pool" in item.fixturenames:  # three workers run them, each on a pool of its own and for about as long
            item.add_marker(pytest.mark.xdist_group(f"pool-{POOL_OF_FILE.get(item.path.name, 1)}"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny.make_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def decoder(tmp_path_factory):
    return tiny.make_decoder(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return tiny.make_encoder_decoder(tmp_path_factory.mktemp("t5"))


@pytest.fixture(scope="session")
def bart(tmp_path_factory):
    return tiny.make_encoder_decoder(tmp_path_factory.mktemp("bart"), "Bart")


@pytest.fixture(scope="session")
def classify(bert):
    """Three epochs of seven steps each."""
    return f"--model_name_or_path {bert} --learning_rate 0.01 --num_train_epochs 3 --logging_steps 2"


@pytest.fixture(scope="session")
def unbroken(classify, tmp_path_factory):
    return Job(tmp_path_factory.mktemp("unbroken"), classify).finish()


@pytest.fixture
def job(classify, tmp_path):
    return Job(tmp_path / "job", classify)


@pytest.fixture
def kit(tmp_path, bert):
    folder = copy_kit(tmp_path / "kit")
    shutil.copytree(bert, folder / "data/model")
    return folder


@pytest.fixture
def hub(tmp_path):
    with Hub().serving() as hub:
        hub.environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_XET": "1"}
        yield hub


@pytest.fixture(scope="session")
def pool():
    with running_pool() as pool:
        yield pool


@pytest.fixture
def desk(pool, bert):
    desk = pool.new_desk(bert)
    yield desk
    desk.run("condor_rm", "-all", code=None)
