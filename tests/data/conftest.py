import json
import shlex
import tempfile
from pathlib import Path

import pytest

from htctune.data.preparation import load_data, prepare
from htctune.data.sources import find_data
from htctune.data.tokenization import Tokenization
from htctune.models.source import find_model
from htctune.tasks import TASKS, read_settings


@pytest.fixture
def load(tmp_path):
    def load(model, rows=None, flags="", old_run=None):
        if rows is not None:
            (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
            flags = f"--train_file {tmp_path}/rows.jsonl --validation_share 0 {flags}"
        settings = read_settings(["run", "--model_name_or_path", str(model), *shlex.split(flags)])
        settings.old_run, folder = old_run, Path(tempfile.mkdtemp(dir=tmp_path))
        encoder = Tokenization(find_model(settings, {}), settings, TASKS[settings.task])
        prepare(settings, find_data(settings, {}), encoder, folder)
        return load_data(folder, settings, encoder), encoder.tokenizer

    return load
