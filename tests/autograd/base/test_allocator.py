"""The process's allocator is left alone until a large step needs it tuned."""

import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import mmap, sys
import numpy as np
from tinygrad_bp import *

def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE

(Value(np.ones((int(sys.argv[1]), 100))) @ np.ones(100)).sum().backward()
before = resident()
arrays = [np.ones(2**20) for _ in range(10)]
del arrays[:-1]
print(round((resident() - before) / 2**23))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
@pytest.mark.parametrize(("rows", "arrays_kept"), [(10, 1), (1000, 10)])
def test_freed_memory_is_kept_for_reuse_only_after_a_large_step(rows, arrays_kept):
    settings = ("MALLOC_", "GLIBC_TUNABLES", "LD_PRELOAD")
    environment = {name: text for name, text in os.environ.items() if not name.startswith(settings)}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, str(rows)], env=environment)
    assert int(output) == arrays_kept
