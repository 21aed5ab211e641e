import re
import sys
from importlib.util import find_spec

import pytest

from examples import convnet

pytest.importorskip("sklearn")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["convnet.py", "--out", str(tmp_path), *map(str, arguments)])
        convnet.main()
        return capsys.readouterr().out

    return run


def test_it_reads_98_percent_of_unseen_digits_and_draws_its_filters(run, tmp_path):
    printed = run("--seed", 1, "--epochs", 5)
    assert int(re.search(r"(\d+) of 450 test images", printed)[1]) >= 0.98 * 450
    if find_spec("matplotlib"):
        assert {path.name for path in tmp_path.iterdir()} == {"convnet.png", "convnet_filters.png"}


def test_no_test_image_is_trained_on():
    images, test_images, *_ = convnet.digits(0)
    assert not {image.tobytes() for image in images} & {image.tobytes() for image in test_images}


@pytest.mark.parametrize("option", ["--seed", "--epochs"])
def test_a_bad_option_is_named(run, capsys, option):
    with pytest.raises(SystemExit):
        run(option, -1)
    assert option in capsys.readouterr().err.splitlines()[-1]
