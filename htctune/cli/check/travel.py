"""Checks that a job will have the files and the token that it needs."""

import fnmatch
import os
from pathlib import Path

from htctune.cli.submit.request import Request
from htctune.data.packs import PACK_PREFIX
from htctune.errors import UserError
from htctune.models.source import ModelSource
from htctune.secrets import read_env_file
from htctune.settings import Settings


def require_travel(request: Request, settings: Settings, model: ModelSource | None) -> None:
    if sends_pack(request):
        return
    names = [settings.model_name_or_path, settings.dataset_name, model.base.name if model and model.base else None]
    folders = [name for name in names if name and Path(name).exists()]
    for name in filter(None, [settings.train_file, settings.validation_file, settings.test_file, *folders]):
        path = Path(os.path.normpath(name))
        if path.is_absolute():  # a job without a container sees this machine's files
            arrives = "python" in request.macros or (request.staging and path.is_relative_to(request.staging))
        else:
            arrives = any(path.is_relative_to(item) or fnmatch.fnmatch(item, name) for item in request.sent)
        if not arrives:
            raise UserError(f"{name} would not reach the job. Move it into data/, or add its relative path to inputs=.")


def require_token(request: Request, model: ModelSource) -> None:
    sends_token = (request.is_set("secrets") or request.is_set("wandb")) and "HF_TOKEN" in read_env_file()
    if not (sends_token or sends_pack(request)):
        raise UserError(f"{model.name} is gated or private. Put HF_TOKEN in .env, and add secrets=true.")


def sends_pack(request: Request) -> bool:
    return any(PACK_PREFIX in name for name in request.inputs)
