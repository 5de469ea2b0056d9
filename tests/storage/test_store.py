import contextlib
import io
import random
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htctune.errors import UserError
from htctune.storage.archive import CACHED_BYTES, TRAILER_BYTES, Damaged, extract_archive, write_archive
from htctune.storage.claim import Claim
from htctune.storage.record import Record, to_json
from htctune.storage.store import MAX_ITEMS, Store, step_of


def make_archive(folder, name="weights"):
    (folder / "content").write_bytes(b"trained")
    with (folder / "a.tar").open("wb") as file:
        write_archive({name: folder / "content"}, file)
    return folder / "a.tar"


@pytest.mark.parametrize("name", ["weights", "données"])  # tar gives the second a header with no checksum of its own
def test_a_flip_or_a_cut_anywhere_is_noticed(tmp_path, name):
    archive = make_archive(tmp_path, name)
    sound = archive.read_bytes()
    for place in [*range(0, len(sound), 23), *range(512, 540), *range(len(sound) - 50, len(sound))]:
        for content in (sound[:place], sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :]):
            archive.write_bytes(content)
            with pytest.raises(Damaged):
                extract_archive(archive, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_plain_tar_opens_an_archive(tmp_path):
    assert subprocess.check_output(["tar", "-xOf", make_archive(tmp_path), "weights"]) == b"trained"


@pytest.mark.parametrize("size", [0, 1, 512, 8704, 8705, CACHED_BYTES + 1])
def test_a_file_and_a_writer_give_the_tar_that_tarfile_would(tmp_path, size):
    content, expected = random.Random(0).randbytes(size), io.BytesIO()
    with tarfile.open(mode="w", fileobj=expected) as tar:
        member = tarfile.TarInfo("weights")
        member.size = size
        tar.addfile(member, io.BytesIO(content))
    (tmp_path / "content").write_bytes(content)
    for name, source in {"file": tmp_path / "content", "writer": lambda file: file.write(content)}.items():
        with (tmp_path / name).open("wb") as file:
            write_archive({"weights": source}, file)
        assert (tmp_path / name).read_bytes()[:-TRAILER_BYTES] == expected.getvalue()
        extract_archive(tmp_path / name, tmp_path / f"{name}-out")
        assert (tmp_path / f"{name}-out/weights").read_bytes() == content


def test_a_member_whose_size_changes_is_not_archived():
    contents = iter([b"short", b"and longer"])
    with pytest.raises(OSError, match="weights changed"):
        write_archive({"weights": lambda file: file.write(next(contents))}, io.BytesIO())


@pytest.mark.parametrize("name", ["../escaped", "{tmp}/escaped", "a/../../escaped"])
def test_extraction_stays_in_its_folder(tmp_path, name):
    with pytest.raises(Damaged):
        extract_archive(make_archive(tmp_path, name.format(tmp=tmp_path)), tmp_path / "out")
    assert not (tmp_path / "escaped").exists()


def test_links_are_not_extracted(tmp_path, monkeypatch):
    def as_link(member):
        member.type, member.linkname = tarfile.SYMTYPE, ".."
        return header(member)

    header = tarfile.TarInfo.tobuf
    monkeypatch.setattr(tarfile.TarInfo, "tobuf", as_link)
    archive = make_archive(tmp_path)
    with pytest.raises(Damaged):
        extract_archive(archive, tmp_path / "out")


def test_a_newer_format_is_refused_and_not_taken_for_damage():
    with pytest.raises(UserError, match="newer htctune"):
        Record.from_json(b'{"format": 99}')


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(["save", "save", "die while saving", "damage", "restart", "old job saves"]), max_size=20)
)
def test_a_restart_always_finds_the_newest_sound_checkpoint(actions):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        store, source = Store(root / "store"), root / "source"
        source.mkdir()
        claims, step, sound = [Claim(store.folder)], 0, {}  # the model: each stored step, and whether it is sound

        for number, action in enumerate([*actions, "restart"]):
            if action == "save":
                step += 1
                (source / "weights").write_text(str(step))
                store.publish(claims[-1], source, step)
                sound = dict(sorted((sound | {step: True}).items())[-2:])
            elif action == "old job saves" and len(claims) > 1:
                assert claims[-2].is_lost()
                with pytest.raises(FileNotFoundError):
                    store.publish(claims[-2], source, step + 5)
            elif action == "damage" and sound:
                newest = store.checkpoints()[0]
                newest.write_bytes([b"", bytes(600), newest.read_bytes()[:600]][number % 3])
                sound[max(sound)] = False
            elif action in ("restart", "die while saving"):
                if action != "restart":
                    (claims[-1].private(store.folder) / f"checkpoint-{step + 1}.tar.part").write_text("half")
                claims.append(Claim(store.folder))
                has_only_damage = sound and not any(sound.values())
                with pytest.raises(UserError) if has_only_damage else contextlib.nullcontext():
                    step = store.restore(claims[-1], "id", root / str(number))
                if has_only_damage:
                    assert len(store.checkpoints()) == len(sound)
                    return
                assert step == max((known for known in sound if sound[known]), default=0)
                assert not step or (root / str(number) / "weights").read_text() == str(step)
                sound = {known: is_sound for known, is_sound in sound.items() if known <= step}
            assert sorted(map(step_of, store.checkpoints())) == sorted(sound)
            assert len(list(store.folder.rglob("*"))) <= MAX_ITEMS - 4  # the rest: two drafts, run.json, prepared data


def test_records_are_strict_json():
    assert to_json({"loss": float("nan")}) == '{"loss": null}\n'
