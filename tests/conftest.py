"""Settings and fixtures for all the tests."""

import ctypes
import gc
import mmap
import os
import platform
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp.compiler import machine
from tinygrad_bp.compiler.planning.buffers import round_up

os.environ["MPLBACKEND"] = "Agg"  # No windows, here or in the scripts that tests start.
# Each of pytest-xdist's workers has one core, on which BLAS's idle threads would spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("repeatable", derandomize=True, database=None, deadline=None)
    settings.load_profile("repeatable")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk through every test and every imported library.


@pytest.fixture(autouse=True)
def seeded_default_generator():
    bp.manual_seed(0)


@pytest.fixture(params=[False, True], ids=["eager", "compiled"])
def compile(request):
    """Runs a test once for each of fit's two loops."""
    if request.param:
        pytest.importorskip("llvmlite")
    return request.param


ON_X86 = platform.machine() in ("x86_64", "AMD64")


def allocate_before_guard_page(size):
    """Memory that ends where an unreadable page starts, so that code which reads past it crashes the test."""
    end = round_up(size, mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + end), mmap.PAGESIZE, 0) == 0
    return memory[end - size : end]


@pytest.fixture(params=["host", "baseline", "avx2"], scope="module")
def target(request):
    """Compile for this processor, and for narrower ones whose code it can run."""
    pytest.importorskip("llvmlite")
    chosen = machine.host()
    if request.param == "baseline":
        chosen = machine.Target("x86-64" if ON_X86 else "generic", "", 16, 12)
    elif request.param == "avx2":
        if chosen.vector_bytes <= 32:
            pytest.skip("this processor's own vectors are no wider than AVX2's")
        chosen = machine.Target("haswell", "", 32, 12)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "host", lambda: chosen)
        if sys.platform == "linux":
            patch.setattr(machine, "allocate", allocate_before_guard_page)
        yield chosen
