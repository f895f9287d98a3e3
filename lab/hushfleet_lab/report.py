"""Findings as a page, and as JSON."""

from matplotlib.axis import Axis
from matplotlib.figure import Figure

from hushfleet.support import pages
from hushfleet_lab.findings import Cell, Findings


def page(findings: Findings, quick: bool) -> str:
    return pages.render(__package__, "report.html", findings=findings, quick=quick, show=show)


def summary(findings: Findings) -> dict[str, object]:
    return {
        "title": findings.title,
        "data": findings.data,
        "comparisons": findings.comparisons,
        "tables": {section.title: section.rows for section in findings.sections if section.rows},
        "readings": findings.readings,
    }


def show(cell: Cell) -> str:
    match cell:
        case None:
            return "-"
        case bool():
            return "yes" if cell else "no"
        case str():
            return cell
    return f"{cell:,.0f}" if abs(cell) >= 1000 else f"{cell:.4g}"


def label_plainly(*axes: Axis) -> None:
    """Label logarithmic axes with plain numbers, since reports do not typeset formulas."""
    for axis in axes:
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")


def with_legend(made: Figure) -> str:
    """The figure as the source of an <img>, with its first panel's legend above it."""
    handles, labels = made.axes[0].get_legend_handles_labels()
    made.legend(
        handles, labels, loc="outside upper center", ncols=len(labels) if len(labels) < 8 else 4
    )
    return pages.svg(made)
