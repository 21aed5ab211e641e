import re
import runpy
import sys
from pathlib import Path

from tests.viz.rendered import needs_graphviz

SCRIPT = Path(__file__).parents[2] / "examples" / "debug_gradients.py"


def run(out, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), "--out", str(out)])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    return capsys.readouterr().out


def test_the_faults_are_found_and_fixed_with_no_graphviz(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    printed = run(tmp_path, monkeypatch, capsys)
    assert "began in the backward pass, in sqrt" in printed
    assert "return np.sqrt(squares + margin).sum()" in printed
    assert "The gradient vanishes" in printed
    assert all(slip in printed for slip in ("became a square", "left over", "rate is too low"))
    assert (printed.count("Findings: 0."), printed.count("No problems found.")) == (2, 1)
    before, after, mended = map(float, re.findall(r"error is (?:still )?(\S+)\.\s", printed))
    assert max(after * 100, mended * 10) < before
    assert "pip install" in printed.splitlines()[-1]


@needs_graphviz
def test_the_pictures_mark_the_fault(tmp_path, monkeypatch, capsys):
    run(tmp_path / "new", monkeypatch, capsys)
    assert "begins here" in (tmp_path / "new" / "nan.svg").read_text("utf-8")
    assert "The gradient vanishes" in (tmp_path / "new" / "vanishing.html").read_text("utf-8")
