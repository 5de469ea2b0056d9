"""Finds a run's model and data, on disk, in a pack or on the Hub, and pins them to their content."""

import glob
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from htctune.data import archives
from htctune.data.hub import downloading
from htctune.errors import UserError
from htctune.log import log
from htctune.settings import Settings
from htctune.storage.archive import checksum_of, files_in, fingerprint, peek
from htctune.storage.store import MODEL, Store

PACK_PREFIX = "htctune-pack-"
PACK_MANIFEST = "pack.json"
PINS = ("model", "train data", "validation data", "data set")  # their names in a run's identity
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
BUNDLED_SAMPLES = [
    f"data/{name}" for name in "sample.csv chat.jsonl requests.csv minutes.csv names.conll notices.csv".split()
]
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NOTE = "htctune"  # says how a model was trained. It is in tokenizer_config.json, which every form of model has.
ON_BASE = " on "  # between the pins of an adapter and of its base
WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]

Pin = Callable[[Iterable[Path]], str]  # identifies files by their content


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

    @property
    def tokenizer_folder(self) -> Path:
        return self.adapter if self.adapter and (self.adapter / "tokenizer_config.json").is_file() else self.folder

    @property
    def note(self) -> dict[str, Any]:
        return read_json(self.tokenizer_folder / "tokenizer_config.json").get(NOTE) or {}

    def with_weights(self) -> Path:
        """The folder, once the weights are in it. They come last, so that mistakes show before the wait."""
        if self.base:
            return self.base.with_weights()
        if self.archive:
            return archives.unpacked(self.archive, "Copy it again.") / MODEL
        for pattern in WEIGHT_FILES:
            if self.on_hub:
                _download(self.name, self.revision, [pattern])
            if any(self.folder.glob(pattern)):
                return self.folder
        raise UserError(f"The model {self.name} has no weights. Copy its whole folder.")


@dataclass
class DataSource:
    files: dict[str, list[Path]] = field(default_factory=dict)  # by "train" and "validation"
    dataset_revision: str | None = None
    packed_dataset: Path | None = None
    pins: dict[str, str] = field(default_factory=dict)
    # Apart from the others, since a run is not tied to what it is tested on.
    test_files: list[Path] = field(default_factory=list)
    test_pin: str | None = None


@dataclass
class Pack:
    """A model and its data in one archive, made by `htctune pack`."""

    archive: Path
    manifest: dict[str, Any]

    def folder(self) -> Path:
        return archives.unpacked(self.archive, "Pack it again.")


def find_pack(settings: Settings, only_model: bool = False) -> Pack | None:
    """A pack for these settings, in the places where `inputs=` puts one."""
    packs = {}
    for archive in sorted([*Path().glob(f"{PACK_PREFIX}*.tar"), *Path().glob(f"*/{PACK_PREFIX}*.tar")]):
        manifest = read_manifest(archive)
        wanted = pack_contents(settings)
        if all(manifest["for"][name] == wanted[name] for name in wanted if name.startswith("model") or not only_model):
            packs[checksum_of(archive)] = Pack(archive, manifest)
        else:
            log.warning(f"Ignoring {archive}, which was packed for another model or other data.")
    if len(packs) > 1:
        names = " and ".join(str(pack.archive) for pack in packs.values())
        raise UserError(f"{names} are packs for the same settings, with different content. Keep only the one you mean.")
    return next(iter(packs.values()), None)


def read_manifest(archive: Path) -> dict[str, Any]:
    try:
        return json.loads(peek(archive, PACK_MANIFEST))
    except ValueError:
        raise UserError(f"{archive} is damaged. Pack it again.") from None


def pack_contents(settings: Settings) -> dict[str, Any]:
    names = ["model_name_or_path", "model_revision", "train_file", "validation_file"]
    names += ["dataset_name", "dataset_config", "train_split", "validation_split"]
    return {name: getattr(settings, name) for name in names}


def find_model(
    settings: Settings, pinned: dict[str, Any], pack: Pack | None = None, pin: Pin = fingerprint
) -> ModelSource:
    """`pinned` is the identity of the run so far: a run stays with the revision that it began on."""
    name = settings.model_name_or_path
    if pack and not Path(name).expanduser().is_dir():  # what arrives by itself may be newer than the pack
        adapter = pack.folder() / "adapter"
        source = ModelSource(name, pack.manifest["revision"], pack.folder() / "model", pack.manifest["pin"])
        return replace(source, adapter=adapter if adapter.is_dir() else None)
    own_pin, _, base_pin = (pinned.get("model") or "").partition(ON_BASE)
    source = _find(name, _pinned(name, own_pin) or settings.model_revision, pin)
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
    """Rounding a merged model to 4 bits again would undo its training. So its base and its adapter stand in for it."""
    folder = merged.folder / "adapter"
    if not (folder / ADAPTER_CONFIG).is_file():
        raise UserError(f"{merged.name} was merged, and lacks its folder adapter/. Leave load_in_4bit out.")
    base = _as_adapter(ModelSource(merged.name, None, folder, ""), base_pin, None, pin).base
    return replace(merged, adapter=folder, base=base, pin=merged.pin + ON_BASE + (base.pin if base else ""))


def _find(name: str, revision: str | None, pin: Pin) -> ModelSource:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return ModelSource(name, None, folder, pin(model_files(folder)))
    if archives.is_model_archive(name):
        outline = archives.model_without_weights(folder)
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
            base = _find(name, _pinned(name, base_pin) or revision, pin)
        except UserError as error:
            raise UserError(f"{source.name} is an adapter, and needs its base too. {error}") from None
    if (base.folder / ADAPTER_CONFIG).is_file():
        raise UserError(
            f"{source.name} is an adapter for another adapter. Name the merged model in the folder above it."
        )
    return replace(source, folder=base.folder, pin=source.pin + ON_BASE + base.pin, adapter=source.folder, base=base)


def _base_of(adapter: ModelSource) -> tuple[str, str | None]:
    """Its name and revision."""
    try:
        config = json.loads((adapter.folder / ADAPTER_CONFIG).read_bytes())
    except ValueError:
        raise UserError(f"{adapter.name}: {ADAPTER_CONFIG} is cut short or damaged. Copy it again.") from None
    name = config.get("base_model_name_or_path")
    if config.get("peft_type") != "LORA" or not name or not (adapter.folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"{adapter.name} must be a LoRA adapter that names its base, and has {ADAPTER_WEIGHTS}.")
    return name, config.get("revision")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the model has no such file."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError:
        raise UserError(f"{path} is cut short or damaged. Copy it again.") from None


def model_files(folder: Path) -> list[Path]:
    weights = sorted(folder.glob(WEIGHT_FILES[0])) or sorted(folder.glob(WEIGHT_FILES[1]))
    return [path for pattern in [*SMALL_FILES, ADAPTER_WEIGHTS] for path in sorted(folder.glob(pattern))] + weights


def find_data(
    settings: Settings, pinned: dict[str, Any], pack: Pack | None = None, pin: Pin = fingerprint
) -> DataSource:
    source = DataSource()
    for role, pattern in (("train", settings.train_file), ("validation", settings.validation_file)):
        if pattern:
            packed = list(files_in(pack.folder() / role).values()) if pack else []
            source.files[role] = find_files(pattern, f"{role}_file", packed)
            source.pins[f"{role} data"] = pin(source.files[role])
    packed_test = pack.manifest.get("test") if pack else None
    if settings.test_file:
        packed = list(files_in(pack.folder() / "test").values()) if pack and packed_test == settings.test_file else []
        source.test_files = find_files(settings.test_file, "test_file", packed)
        source.test_pin = pin(source.test_files)

    if not (name := settings.dataset_name):
        return source
    if pack and not Path(name).is_dir():
        if settings.test_split not in (None, packed_test):
            raise UserError(f"{pack.archive} lacks the split {settings.test_split}. Pack it again with --test_split.")
        source.packed_dataset, source.pins["data set"] = pack.folder() / "dataset", pack.manifest["data set"]
    elif Path(name).is_dir():
        source.pins["data set"] = pin(files_in(Path(name)).values())
    else:
        from huggingface_hub import dataset_info

        with downloading(f"the data set {name}"):
            source.dataset_revision = _pinned(name, pinned.get("data set")) or dataset_info(name).sha
        source.pins["data set"] = f"{name}@{source.dataset_revision}"
    if settings.test_split:
        source.test_pin = f"{source.pins['data set']} {settings.test_split}"
    return source


def find_files(pattern: str, setting: str, packed: list[Path] | None = None) -> list[Path]:
    if files := _matching_files(pattern) or packed:
        return files
    raise UserError(
        f"{setting}: there is no file {pattern}. Check the path. "
        "A job sees only data/, what inputs= names, and staging."
    )


def _matching_files(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    if path.is_file():
        return [path]
    if pattern in BUNDLED_SAMPLES and (bundled := Path(__file__).parents[2] / pattern).is_file():
        return [bundled]
    matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 (Path.glob refuses absolute patterns)
    return sorted(Path(match) for match in matches if Path(match).is_file())


def _pinned(name: str, pin: str | None) -> str | None:
    pinned_name, _, revision = (pin or "").partition("@")
    return revision if pinned_name == name else None


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with downloading(f"the model {name}"):
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
