"""Self-contained HTML reports. Users' text stays text, in the page and in its plots."""

import base64
import contextlib
import io
import threading
from collections.abc import Iterator
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

_COLOURS = ("#1f6f8b", "#e08a1e", "#5b9a4c", "#b8434e", "#7a5ea8", "#7d6b5d", "#cf6fae", "#777777")
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(color=_COLOURS),
    "text.parse_math": False,
    "svg.fonttype": "none",
    "date.converter": "concise",
    "font.size": 9,
    "lines.linewidth": 1.3,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_DRAWING = threading.RLock()


def render(package: str, template: str, **values: object) -> str:
    """Fill a template from the package's `templates` folder. It may extend page.html."""
    loaders = [jinja2.PackageLoader(name) for name in (package, "hushfleet.support")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"count": "{:,}".format, "percent": "{:.1%}".format}
    return environment.get_template(template).render(values)


@contextlib.contextmanager
def style() -> Iterator[None]:
    """Apply the reports' style until a figure is drawn and saved. It also serves as a decorator.

    Matplotlib's settings belong to the whole process, so they are put back afterwards, and only
    one thread draws at a time.
    """
    with _DRAWING, matplotlib.rc_context(_STYLE):
        yield


def figure(panels: int, height: float, *, side_by_side: bool = False) -> tuple[Figure, list[Axes]]:
    """Return a page-wide figure, with its height in inches, and its panels.

    The panels are one above another and share an x axis, unless they are `side_by_side`.
    """
    assert not matplotlib.rcParams["text.parse_math"], "draw inside `pages.style()`"
    made = Figure((9, height), layout="constrained")
    if side_by_side:
        return made, made.subplots(1, panels, squeeze=False)[0].tolist()
    return made, made.subplots(panels, sharex=True, squeeze=False)[:, 0].tolist()


def svg(made: Figure) -> str:
    """Return the figure as the source of an <img>."""
    file = io.BytesIO()
    made.savefig(file, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()
