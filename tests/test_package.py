"""The package's front door."""

import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tinygrad_bp as bp


def python(code):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("module", [bp, bp.nn, bp.optim], ids=lambda module: module.__name__)
def test_every_public_name_exists_and_says_what_it_is_for(module):
    assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []


def test_no_extra_or_drawing_library_is_imported_before_it_is_needed():
    heavy = {"graphviz", "llvmlite", "matplotlib", "onnx", "pygraphviz", "sklearn", "tqdm"}
    assert not heavy & set(python("from tinygrad_bp import *; import sys; print(*sys.modules)").split())


def test_no_package_shares_its_name_with_a_public_function():
    packages = {module.name for module in pkgutil.iter_modules(bp.__path__)}
    assert packages & set(bp.__all__) == {"nn", "optim"}


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(bp, "Tensor")


@pytest.mark.parametrize("module", [bp, bp.nn, bp.optim], ids=lambda module: module.__name__)
def test_the_api_reference_has_every_public_name(module):
    words = re.findall(r"\w+", (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8"))
    assert set(module.__all__) <= set(words)
