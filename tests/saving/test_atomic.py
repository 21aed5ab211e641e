import os
import subprocess
import sys

import pytest

import tinygrad_bp as bp
from tinygrad_bp import nn

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, links and permissions")
writers = pytest.mark.parametrize(("write", "name"), [(bp.save, "net.npz"), (bp.export, "net.py")])

# The kernel kills the process when its file reaches 100 kB, in the middle of a write.
KILLED = """
import resource, signal, sys
import tinygrad_bp as bp
signal.signal(signal.SIGXFSZ, signal.{action})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
bp.{function}(bp.nn.Linear(150, 150), sys.argv[1])
"""


def interrupted(write, path, action):
    code = KILLED.format(function=write.__name__, action=action)
    return subprocess.run([sys.executable, "-B", "-c", code, path], capture_output=True, text=True)


@posix
@writers
def test_a_process_killed_while_writing_leaves_the_old_file_whole(write, name, tmp_path):
    write(nn.Linear(1, 1), tmp_path / name)
    old = (tmp_path / name).read_bytes()
    assert interrupted(write, tmp_path / name, "SIG_DFL").returncode < 0
    assert [draft.stat().st_size for draft in tmp_path.glob(".*.tmp")] == [100_000]
    assert (tmp_path / name).read_bytes() == old


@posix
@writers
def test_a_full_disk_leaves_the_old_file_and_no_other(write, name, tmp_path):
    (tmp_path / name).write_text("old")
    assert "File too large" in interrupted(write, tmp_path / name, "SIG_IGN").stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@posix
@writers
def test_permissions_are_those_of_an_ordinary_write(write, name, tmp_path):
    path, ordinary = tmp_path / name, tmp_path / "ordinary"
    ordinary.touch()
    write(nn.Linear(1, 1), path)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o600)
    write(nn.Linear(1, 1), path)
    assert path.stat().st_mode & 0o777 == 0o600


@posix
def test_a_link_is_written_through(tmp_path):
    (tmp_path / "latest").symlink_to("run1.npz")
    bp.save(nn.Linear(1, 4), tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink() and bp.load(tmp_path / "run1.npz").out_features == 4


@pytest.mark.parametrize("name", ["net", "net.model", "翼 长.npz", "n" * 250])
def test_the_path_is_used_as_given(name, tmp_path):
    bp.save(nn.Linear(1, 1), str(tmp_path / name))
    assert os.listdir(tmp_path) == [name]


def test_errors_name_the_users_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"net\.npz"):
        bp.save(nn.Linear(1, 1), tmp_path / "absent" / "net.npz")
    with pytest.raises(IsADirectoryError, match="name of a file"):
        bp.save(nn.Linear(1, 1), tmp_path)
