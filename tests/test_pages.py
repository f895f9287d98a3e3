"""Reports have a style of their own, which the user's figures never get."""

import subprocess
import sys

import matplotlib
import pytest

from hushfleet.support import pages


def test_importing_changes_none_of_matplotlibs_settings():
    code = (
        "import matplotlib; before = repr(matplotlib.rcParams); "
        "import hushfleet.support.pages; assert repr(matplotlib.rcParams) == before"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_style_lasts_only_while_a_report_is_drawn():
    before = repr(matplotlib.rcParams)
    with pages.style():
        figure, [axes] = pages.figure(1, height=1)
        axes.set_title(r"$\not_a_formula$")
        assert pages.svg(figure)
    assert repr(matplotlib.rcParams) == before
    with pytest.raises(AssertionError, match="style"):
        pages.figure(1, height=1)
