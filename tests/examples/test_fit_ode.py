import re
import sys

import numpy as np
import pytest

from examples import fit_ode


def test_the_simulation_has_the_exact_decay_and_keeps_its_atoms():
    times = np.linspace(0, 10, 11)
    amounts = fit_ode.concentrations(fit_ode.TRUTH, times)
    np.testing.assert_allclose(amounts[:, 0], 2 * np.exp(-0.8 * times), rtol=1e-6)
    np.testing.assert_allclose(amounts @ [1, 1, 2], 2)


def test_the_rates_are_recovered_within_their_errors(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fit_ode, "STEPS", 50)
    monkeypatch.setattr(sys, "argv", ["fit_ode.py", "--out", str(tmp_path)])
    fit_ode.main()
    printed = capsys.readouterr().out
    for name, truth in fit_ode.TRUTH.items():
        value, error = map(float, re.search(rf"^{name} = (\S+) ± (\S+)", printed, re.MULTILINE).groups())
        assert value == pytest.approx(truth, abs=3 * error) and error < 0.15 * truth
    assert ".[plot]" in printed or (tmp_path / "fit_ode.png").read_bytes().startswith(b"\x89PNG")
