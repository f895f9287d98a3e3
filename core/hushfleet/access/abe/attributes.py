"""Attribute names, and the monotone formulas over them that ABE enforces."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from hushfleet.support.errors import InputError

MAX_NAME_LENGTH = 128
MAX_ATTRIBUTES = 256
INTEGER_BITS = 32
KEYWORDS = ("and", "or", "of", "not")
# The cloud's one attribute.
COMPUTE = "role:compute"


@dataclass(frozen=True)
class Gate:
    """A threshold gate: true when at least `threshold` of its children are."""

    threshold: int
    children: tuple["Formula", ...]


Formula: TypeAlias = Gate | str


def all_of(*children: Formula) -> Formula:
    return Gate(len(children), children) if len(children) > 1 else children[0]


def any_of(*children: Formula) -> Formula:
    return Gate(1, children) if len(children) > 1 else children[0]


def leaves(formula: Formula) -> Iterator[str]:
    """Yield the attribute at each leaf, from left to right."""
    if isinstance(formula, str):
        yield formula
    else:
        for child in formula.children:
            yield from leaves(child)


def satisfies(held: Collection[str], formula: Formula) -> bool:
    if isinstance(formula, str):
        return formula in held
    return sum(satisfies(held, child) for child in formula.children) >= formula.threshold


def normal_name(text: str) -> str:
    """Return a name in the one form that all of its spellings share, or raise if it is no name."""
    name = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    if len(name) > MAX_NAME_LENGTH:
        raise InputError(f"a name is longer than {MAX_NAME_LENGTH} characters")
    lettered = all(c in ":._-" or unicodedata.category(c)[0] in "LMN" for c in name)
    if not lettered or not re.match(r"\w", name) or name.endswith(":") or name in KEYWORDS:
        raise InputError(
            f"{text!r} is not an attribute name",
            "A name has letters, digits and : . _ - with no spaces, like role:doctor.",
        )
    return name


def whole_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) >= 2**INTEGER_BITS:
        raise InputError(
            f"{text!r} is not a whole number from 0 to {2**INTEGER_BITS - 1}",
            "For text, write name:value.",
        )
    return int(text)


def normalise(attributes: Iterable[str]) -> tuple[str, ...]:
    """Return attributes in canonical form, sorted: names, and integers written as name=4."""
    if isinstance(attributes, str):
        raise InputError("attributes must be a list of strings, not one string")
    names = set()
    numbers = dict[str, int]()
    for attribute in attributes:
        name, equals, value = (part.strip() for part in str(attribute).partition("="))
        name = normal_name(name)
        if not equals:
            names.add(name)
        elif numbers.setdefault(name, whole_number(value)) != whole_number(value):
            # Their bits would combine: 4 and 3 would pass for 7.
            raise InputError(f"{name!r} is given two values, and can have only one")
    if not 1 <= len(names) + len(numbers) <= MAX_ATTRIBUTES:
        raise InputError(f"give from 1 to {MAX_ATTRIBUTES} attributes")
    return tuple(sorted(names | {f"{name}={value}" for name, value in numbers.items()}))


def atoms(attributes: Iterable[str]) -> list[str]:
    """Return what the scheme sees. An integer becomes its bits, and its side of each power of 2."""
    found = []
    for attribute in attributes:
        name, equals, digits = attribute.partition("=")
        if not equals:
            found.append(name)
            continue
        value = int(digits)
        found += [_bit(name, k, value >> k & 1) for k in range(INTEGER_BITS)]
        found += [_side(name, k, value >= 2**k) for k in range(INTEGER_BITS + 1)]
    return found


def compare(name: str, operator: str, value: int) -> Formula:
    """Return a comparison as a formula over `atoms`, with a leaf for each bit and one more."""
    if operator in ("<", ">"):
        operator, value = operator + "=", value + (1 if operator == ">" else -1)
    if not 0 <= value < 2**INTEGER_BITS:
        raise InputError("no value satisfies this comparison")
    width = value.bit_length()
    if operator == "=":
        return all_of(
            _side(name, width, False), *(_bit(name, k, value >> k & 1) for k in range(width))
        )

    # From the lowest bit up. `None` stands for true, which monotone formulas cannot say.
    above = operator == ">="
    low: Formula | None = None
    for k in range(width):
        better = _bit(name, k, int(above))
        if value >> k & 1 == above:
            low = better if low is None else all_of(better, low)
        elif low is not None:
            low = any_of(better, low)
    side = _side(name, width, above)
    if above:
        return any_of(side, low or _side(name, width, False))
    return side if low is None else all_of(side, low)


def _bit(name: str, k: int, value: int) -> str:
    return f"{name} bit {k} is {value}"


def _side(name: str, k: int, above: bool) -> str:
    return f"{name} {'>=' if above else '<'} 2^{k}"
