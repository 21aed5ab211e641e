import re
import sys

import numpy as np
import pytest

from examples import char_model

LINE = "Zoë's café 猫 sat on the mat.\n"
BOTH = pytest.mark.parametrize("kind", char_model.MIDDLES)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the example eagerly: a few steps do not repay compiling."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(char_model, "find_spec", lambda name: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["char_model.py", *map(str, arguments)])
        char_model.main()
        return capsys.readouterr().out

    return run


@BOTH
def test_it_learns_a_repeated_line_and_writes_it_again(run, tmp_path, kind):
    (tmp_path / "cat.txt").write_text(LINE * 20, "utf-8-sig", newline="\r\n")  # as Notepad saves it
    printed = run("cat.txt", "--model", kind, "--steps", 80, "--temperature", 0.1)
    assert f"{20 * len(LINE)} characters of {len(set(LINE))} kinds" in printed
    assert LINE * 5 in printed


def test_by_default_both_models_learn_from_the_manual(run):
    printed = run("--steps", 25)
    blind = float(re.search(r"guessing has a loss of (\d\.\d+)", printed)[1])
    losses = dict(re.findall(r"^(\w+): loss .*, (\S+) on the rest", printed, re.MULTILINE))
    assert list(losses) == ["rnn", "attention"] and max(map(float, losses.values())) < blind - 0.5


@BOTH
def test_a_prediction_depends_on_earlier_characters_and_on_no_later_one(kind):
    model = char_model.network(kind, 5).eval()
    scores, changed = model([[0, 1, 2, 3, 4], [0, 1, 4, 3, 4]]).data
    assert np.isclose(scores, changed, atol=1e-6).all(axis=1).tolist() == [True, True, False, False, False]


@BOTH
def test_the_compiled_step_follows_the_eager_one(kind, monkeypatch):
    pytest.importorskip("llvmlite")

    def losses():
        char_model.bp.manual_seed(0)
        return char_model.train(char_model.network(kind, 7), np.arange(99) % 7, 4, np.random.default_rng(0))

    compiled = losses()
    monkeypatch.setattr(char_model, "find_spec", lambda name: None)
    assert compiled == pytest.approx(losses(), rel=1e-4)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_asked_for_and_then_read(tmp_path, encoding):
    (path := tmp_path / "old.txt").write_text("déjà vu " * 40, encoding)
    with pytest.raises(SystemExit, match=f"--encoding.*{encoding}"):
        char_model.read(path, "utf-8-sig")
    assert char_model.read(path, encoding) == "déjà vu " * 40


@pytest.mark.parametrize(
    ("name", "says"), [("none", "Cannot read"), (".", "Cannot read"), ("short", "250"), ("dull", "alike")]
)
def test_a_text_that_cannot_serve_is_explained(run, tmp_path, name, says):
    (tmp_path / "short").write_text("too short")
    (tmp_path / "dull").write_text("a" * 300)
    with pytest.raises(SystemExit, match=says):
        run(name)


@pytest.mark.parametrize("option", ["--seed", "--steps", "--temperature", "--model"])
def test_a_bad_option_is_named(run, capsys, option):
    with pytest.raises(SystemExit):
        run(option, -1)
    assert option in capsys.readouterr().err.splitlines()[-1]
