import json
import shlex
import tempfile
from pathlib import Path

import pytest

from htctune.data.preparation import prepare
from htctune.data.reader import Reader
from htctune.data.sources import find_data
from htctune.models.source import find_model
from htctune.storage.migrations import NEW_RUN
from htctune.tasks import TASKS
from htctune.tasks.model_tokenization import ModelTokenization
from tests.flags import read_settings


@pytest.fixture
def load(tmp_path):
    def load(model, rows=None, flags="", rules=NEW_RUN):
        if rows is not None:
            (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
            flags = f"--train_file {tmp_path}/rows.jsonl --validation_share 0 {flags}"
        settings = read_settings(["run", "--model_name_or_path", str(model), *shlex.split(flags)])
        task, folder = TASKS[settings.task](settings), Path(tempfile.mkdtemp(dir=tmp_path))
        tokenization = ModelTokenization(find_model(settings, {}), task, rules)
        prepare(Reader(find_data(settings, {}), task, rules), tokenization, folder)
        data = tokenization.open_data(folder)
        data.log_summary(settings)
        return data, tokenization.tokenizer

    return load
