"""Machine code on disk. An entry that is used again keeps its inode, since a new one takes its place by renaming."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import pullback.taichi as ti

SCRIPT = """
import pullback.taichi as ti

ti.init()
x = ti.field(ti.f32, 40)

@ti.kernel
def total(factor: ti.template()) -> ti.f32:
    result = 0.0
    for i in x:
        result += factor * i
    return result

assert [total(factor) for factor in range(2, 8)] == [780 * factor for factor in range(2, 8)]
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path / "a 缓存"))
    yield tmp_path / "a 缓存"
    ti.reset()


def ramp(factor, size=40, **options):
    """Runs a kernel in a new runtime, and checks it."""
    ti.init(**options)
    x = ti.field(ti.f32, size)

    @ti.kernel
    def fill():
        for i in x:
            x[i] = factor * i

    fill()
    assert x.to_numpy().tolist() == [factor * i for i in range(size)]


def entries(folder):
    return {path.name: path.stat().st_ino for path in folder.iterdir()}


def test_code_is_used_again(folder):
    ramp(2)
    before = entries(folder)
    ramp(2)
    assert len(before) == 1
    assert entries(folder) == before


def test_what_changes_the_code_changes_the_key(folder):
    ramp(2)
    ramp(3)
    ramp(2, size=41)
    ramp(2, default_fp=ti.f64)
    ramp(2.5, default_fp=ti.f64)
    ramp(2.5)
    assert len(entries(folder)) == 5


@pytest.mark.parametrize(
    "damage",
    [
        lambda contents, other: b"",
        lambda contents, other: contents[:20],
        lambda contents, other: contents[:-1],
        lambda contents, other: contents + b"\0",
        lambda contents, other: contents[:200] + bytes([contents[200] ^ 1]) + contents[201:],
        lambda contents, other: other,
    ],
    ids=["empty", "no_header", "truncated", "extended", "one_bit", "another_entry"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    ramp(2)
    (entry,) = folder.iterdir()
    ramp(3)
    (other,) = set(folder.iterdir()) - {entry}
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole, other.read_bytes()))
    ramp(2)
    assert entry.read_bytes() == whole


def test_it_is_private(folder):
    mask = os.umask(0)
    try:
        ramp(2)
    finally:
        os.umask(mask)
    assert [stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.iterdir())] == [0, 0]


def test_a_folder_that_others_can_write_to_is_not_used(folder):
    folder.mkdir()
    folder.chmod(0o777)
    ramp(2)
    assert entries(folder) == {}


def test_a_folder_that_cannot_be_made_is_no_error(folder):
    folder.write_text("a file")
    ramp(2)
    assert folder.read_text() == "a file"


def test_it_can_be_turned_off(folder):
    ramp(2, offline_cache=False)
    assert not folder.exists()


def test_it_is_bounded_and_keeps_what_is_in_use(folder):
    ramp(2)
    ((favourite, inode),) = entries(folder).items()
    limit = 5 * (folder / favourite).stat().st_size
    (folder / "notes.txt").write_text("not ours")
    for factor in range(3, 15):
        ramp(factor, offline_cache_max_size_of_files=limit)
        ramp(2, offline_cache_max_size_of_files=limit)
    assert (folder / "notes.txt").read_text() == "not ours"
    assert sum(path.stat().st_size for path in folder.iterdir()) <= limit
    assert entries(folder)[favourite] == inode


def test_processes_share_it(folder, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(ti.__file__).parents[2])}
    racers = [subprocess.Popen([sys.executable, script], env=environment) for _ in range(3)]
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    before = entries(folder)
    subprocess.run([sys.executable, script], env=environment, check=True)
    assert len(before) >= 6
    assert entries(folder) == before
