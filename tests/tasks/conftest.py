import pytest

from tests.data.conftest import load  # noqa: F401


@pytest.fixture
def load_text(load, tmp_path, bert):  # noqa: F811
    """The data that a file with this content gives."""

    def load_text(task, name, content, flags=""):
        (tmp_path / name).write_bytes(content.encode())
        return load(bert, flags=f"--task {task} --train_file {tmp_path / name} --validation_share 0 {flags}")[0]

    return load_text
