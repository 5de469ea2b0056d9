"""Finds a model, on disk, in a pack or on the Hub, and pins it: records what identifies its content."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from htctune.data import unpacking
from htctune.data.hub import downloading
from htctune.data.packs import Pack
from htctune.data.sources import Pin, pinned_revision
from htctune.errors import UserError
from htctune.settings import Settings
from htctune.storage.archive import checksum_of, fingerprint
from htctune.storage.store import MODEL, Store

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NOTE = "htctune"  # says how a model was trained. It is in tokenizer_config.json, which every form of model has.
ON_BASE = " on "  # between the pins of an adapter and of its base
WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]


@dataclass
class ModelSource:
    name: str
    revision: str | None  # a commit on the Hub; None for the user's own folder
    folder: Path  # holds the configuration and the tokenizer
    pin: str
    on_hub: bool = False
    adapter: Path | None = None  # the folder of one that is to be merged into the weights
    base: "ModelSource | None" = None  # of an adapter that came without it
    archive: Path | None = None  # which has the weights
    # Set by `load_model`. The export tells by them whether the script has changed the model's layers since.
    loaded_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict, compare=False)

    @property
    def pins(self) -> dict[str, str]:
        """Identifies the model's content, for `job.begin`."""
        return {"model": self.pin}

    @property
    def tokenizer_folder(self) -> Path:
        return self.adapter if self.adapter and (self.adapter / "tokenizer_config.json").is_file() else self.folder

    @property
    def note(self) -> dict[str, Any]:
        return read_json(self.tokenizer_folder / "tokenizer_config.json").get(NOTE) or {}

    def with_weights(self) -> Path:
        """Fetches the weights, and returns their folder. They come last, so that mistakes show before the wait."""
        if self.base:
            return self.base.with_weights()
        if self.archive:
            return unpacking.unpacked(self.archive, "Copy it again.") / MODEL
        for pattern in WEIGHT_FILES:
            if self.on_hub:
                _download(self.name, self.revision, [pattern])
            if any(self.folder.glob(pattern)):
                return self.folder
        raise UserError(f"The model {self.name} has no weights. Copy its whole folder.")


def find_model(
    settings: Settings, pinned: dict[str, Any], pack: Pack | None = None, pin: Pin = fingerprint
) -> ModelSource:
    """Finds the model without fetching its weights. `pinned` is the identity of the run so far."""
    name = settings.model_name_or_path
    if pack and not Path(name).expanduser().is_dir():  # what arrives by itself may be newer than the pack
        adapter = pack.folder() / "adapter"
        source = ModelSource(name, pack.manifest["revision"], pack.folder() / "model", pack.manifest["pin"])
        return replace(source, adapter=adapter if adapter.is_dir() else None)
    own_pin, _, base_pin = (pinned.get("model") or "").partition(ON_BASE)
    source = _find(name, pinned_revision(name, own_pin) or settings.model_revision, pin)
    if (source.folder / ADAPTER_CONFIG).is_file():
        source = _as_adapter(source, base_pin, pack, pin)
    if not (source.folder / "config.json").is_file():
        raise UserError(f"The model {name} has no config.json. Name a model's folder, such as results/RUN/model.")
    if settings.load_in_4bit and source.note.get("load_in_4bit") and not source.adapter:
        source = _taken_apart(source, base_pin, pin)
    if source.base and source.base.pin and source.note.get("base", source.base.pin) != source.base.pin:
        raise UserError(f"{source.base.name} has changed since {name} was trained on it. Put it back as it was.")
    return source


def _taken_apart(merged: ModelSource, base_pin: str, pin: Pin) -> ModelSource:
    """Swaps a merged model for its base and its adapter, since quantizing it again would undo its training."""
    folder = merged.folder / "adapter"
    if not (folder / ADAPTER_CONFIG).is_file():
        raise UserError(f"{merged.name} was merged, and lacks its folder adapter/. Leave load_in_4bit out.")
    base = _as_adapter(ModelSource(merged.name, None, folder, ""), base_pin, None, pin).base
    return replace(merged, adapter=folder, base=base, pin=merged.pin + ON_BASE + (base.pin if base else ""))


def _find(name: str, revision: str | None, pin: Pin) -> ModelSource:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return ModelSource(name, None, folder, pin(model_files(folder)))
    if unpacking.is_model_archive(name):
        outline = unpacking.model_without_weights(folder)
        return ModelSource(name, None, outline, f"archive {checksum_of(folder)}", archive=folder)
    if folder.name == MODEL and (record := Store(folder.parent).read_record()) and record.is_delivered_elsewhere:
        raise UserError(f"The model of {record.run} is in {record.delivered_to}. Name that file.")
    folder = _download(name, revision, [*SMALL_FILES, ADAPTER_WEIGHTS])
    return ModelSource(name, folder.name, folder, f"{name}@{folder.name}", on_hub=True)


def _as_adapter(source: ModelSource, base_pin: str, pack: Pack | None, pin: Pin) -> ModelSource:
    name, revision = _base_of(source)
    if (source.folder / "config.json").is_file():  # its base has come with it
        return replace(source, adapter=source.folder)
    if pack and "base" in pack.manifest and pack.manifest["pin"].startswith(source.pin):
        base = ModelSource(name, revision, pack.folder() / "model", pack.manifest["base"])
    else:
        try:
            base = _find(name, pinned_revision(name, base_pin) or revision, pin)
        except UserError as error:
            raise UserError(f"{source.name} is an adapter, and needs its base too. {error}") from None
    if (base.folder / ADAPTER_CONFIG).is_file():
        raise UserError(
            f"{source.name} is an adapter for another adapter. Name the merged model in the folder above it."
        )
    return replace(source, folder=base.folder, pin=source.pin + ON_BASE + base.pin, adapter=source.folder, base=base)


def _base_of(adapter: ModelSource) -> tuple[str, str | None]:
    """Reads the name and revision of an adapter's base."""
    try:
        config = json.loads((adapter.folder / ADAPTER_CONFIG).read_bytes())
    except ValueError:
        raise UserError(f"{adapter.name}: {ADAPTER_CONFIG} is cut short or damaged. Copy it again.") from None
    name = config.get("base_model_name_or_path")
    if config.get("peft_type") != "LORA" or not name or not (adapter.folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"{adapter.name} must be a LoRA adapter that names its base, and has {ADAPTER_WEIGHTS}.")
    return name, config.get("revision")


def read_json(path: Path) -> dict[str, Any]:
    """Reads one of a model's files. A missing one counts as empty."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError:
        raise UserError(f"{path} is cut short or damaged. Copy it again.") from None


def model_files(folder: Path) -> list[Path]:
    weights = sorted(folder.glob(WEIGHT_FILES[0])) or sorted(folder.glob(WEIGHT_FILES[1]))
    return [path for pattern in [*SMALL_FILES, ADAPTER_WEIGHTS] for path in sorted(folder.glob(pattern))] + weights


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with downloading(f"the model {name}"):
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
