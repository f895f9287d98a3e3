"""Self-contained HTML reports. Users' text stays text, in the page and in its plots."""

import base64
import io

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

_COLOURS = ("#1f6f8b", "#e08a1e", "#5b9a4c", "#b8434e", "#7a5ea8", "#7d6b5d", "#cf6fae", "#777777")
matplotlib.rcParams.update(
    {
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
)


def render(package: str, template: str, **values: object) -> str:
    """Fill a template from the package's `templates` folder. It may extend page.html."""
    loaders = [jinja2.PackageLoader(name) for name in (package, "hushfleet.support")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"count": "{:,}".format, "percent": "{:.1%}".format}
    return environment.get_template(template).render(values)


def figure(panels: int, height: float) -> tuple[Figure, list[Axes]]:
    """A page-wide figure of panels, one above another, with its height in inches."""
    made = Figure((9, height), layout="constrained")
    axes = made.subplots(panels, sharex=True, squeeze=False)[:, 0].tolist()
    return made, axes


def svg(made: Figure) -> str:
    """The figure as the source of an <img>."""
    file = io.BytesIO()
    made.savefig(file, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()
