"""A formula as a linear secret sharing: one share, or row, for each leaf."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator

from hushfleet.access.abe.attributes import Formula, leaves

# The order of BLS12-381's groups.
ORDER = 0x73EDA753299D7D483339D80809A1D80553BDA402FFFE5BFEFFFFFFFF00000001


def rows(formula: Formula) -> list[tuple[str, int]]:
    """Return each row's attribute u(i), and j(i): how many earlier rows have the same one."""
    uses: Counter[str] = Counter()
    found = []
    for attribute in leaves(formula):
        found.append((attribute, uses[attribute]))
        uses[attribute] += 1
    return found


def share(formula: Formula, secret: int, draw: Callable[[], int]) -> Iterator[int]:
    """Yield each row's share l(i) of the secret. `draw` gives random exponents."""
    if isinstance(formula, str):
        yield secret
        return
    coins = [draw() for _ in range(formula.threshold - 1)]
    count = len(formula.children)
    if formula.threshold == count:  # shares that simply add up need no coefficients to recombine
        shares = [*coins, secret - sum(coins)]
    else:
        polynomial = list(enumerate([secret, *coins]))
        shares = [sum(c * x**k for k, c in polynomial) for x in range(1, count + 1)]
    for child, value in zip(formula.children, shares, strict=True):
        yield from share(child, value % ORDER, draw)


def recombine(formula: Formula, held: Collection[str]) -> dict[int, int] | None:
    """Return the coefficient c(i) of each row in a smallest satisfying set, if there is one."""
    numbers = itertools.count()

    def solve(node: Formula) -> dict[int, int] | None:
        if isinstance(node, str):
            row = next(numbers)
            return {row: 1} if node in held else None
        solved = [(x, found) for x, found in enumerate(map(solve, node.children), 1) if found]
        chosen = dict(sorted(solved, key=lambda pair: len(pair[1]))[: node.threshold])
        if len(chosen) < node.threshold:
            return None
        additive = node.threshold == len(node.children)
        weights = {x: 1 if additive else _lagrange(x, chosen) for x in chosen}
        return {row: c * weights[x] % ORDER for x in chosen for row, c in chosen[x].items()}

    return solve(formula)


def _lagrange(x: int, points: Collection[int]) -> int:
    others = [other for other in points if other != x]
    return math.prod(others) * pow(math.prod(other - x for other in others), -1, ORDER) % ORDER
