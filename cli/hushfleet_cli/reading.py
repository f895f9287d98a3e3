"""The flags that say how to read a data file."""

import functools
from collections.abc import Callable
from typing import Any

import click

_SEPARATORS = {",": ",", ";": ";", "|": "|", "tab": "\t", "space": " "}
_FLAGS: dict[str, dict[str, Any]] = {
    "missing": {"multiple": True, "metavar": "VALUE", "help": "Stands for no value. Repeatable."},
    "decimal": {"type": click.Choice([".", ","]), "help": "The decimal mark."},
    "separator": {"type": click.Choice(list(_SEPARATORS)), "help": "What separates values."},
    "header": {"type": bool, "help": "Whether a row names the columns."},
    "skip": {"type": click.IntRange(0, 10_000), "help": "Lines above the table."},
    "columns": {"metavar": "A,B", "help": "The names, where there is no header."},
    "sheet": {"help": "The sheet of a workbook."},
    "time": {"metavar": "A[,B]", "help": "The time column, or a date and a time column."},
    "time_unit": {
        "type": click.Choice(["s", "ms", "us", "ns", "excel"]),
        "help": "Of a time column that holds numbers.",
    },
    "time_zone": {"help": "Of timestamps that name none.  [default: UTC]"},
    "day_first": {"type": bool, "help": "Whether 01/02/2024 is in February."},
    "pivot": {"type": bool, "help": "Whether sensors that share a column get one each."},
}


def read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags to a command, which gets them as `reading`, a ReadOptions."""

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        from hushfleet.data.options import ReadOptions

        given = {name: value for name in _FLAGS if (value := arguments.pop(name)) is not None}
        for name in given.keys() & {"columns", "time"}:
            given[name] = tuple(part.strip() for part in given[name].split(",") if part)
        if "separator" in given:
            given["separator"] = _SEPARATORS[given["separator"]]
        command(**arguments, reading=ReadOptions(**given))

    for name, flag in reversed(_FLAGS.items()):
        with_options = click.option(f"--{name.replace('_', '-')}", **flag)(with_options)
    return with_options
