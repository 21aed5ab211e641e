"""The package's front door."""

import configparser
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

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


@pytest.mark.parametrize(
    ("system", "machine", "python_version", "allowed"),
    [
        ("darwin", "x86_64", "3.13", ["0.45.1"]),
        ("darwin", "x86_64", "3.14", []),
        ("darwin", "arm64", "3.14", ["0.45.1", "0.50.0"]),
        ("linux", "x86_64", "3.11", ["0.45.1", "0.50.0"]),
        ("win32", "AMD64", "3.14", ["0.45.1", "0.50.0"]),
    ],
)
def test_intel_macs_get_only_an_llvmlite_that_has_a_wheel(system, machine, python_version, allowed):
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg")
    platform = {"sys_platform": system, "platform_machine": machine, "python_version": python_version}
    fast = map(Requirement, setup["options.extras_require"]["fast"].strip().splitlines())
    applying = [requirement for requirement in fast if requirement.marker.evaluate(platform)]
    assert [version for r in applying for version in r.specifier.filter(["0.45.1", "0.50.0"])] == allowed
