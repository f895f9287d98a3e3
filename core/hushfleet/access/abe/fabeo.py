"""FABEO (Riepel and Wee, CCS 2022) on BLS12-381, as a passively secure key encapsulation.

The master secret is x = ab, with public A = g1^a and B = g2^b, and the shared value is
K = pair(g1, g2)^(xs) = pair(A^s, B). The library writes groups additively, so P^k is `P * k` here.
"""

import functools
import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from py_arkworks_bls12381 import GT, G1Point, G2Point, Scalar

from hushfleet.access.abe import sharing
from hushfleet.access.abe.attributes import Formula
from hushfleet.support.errors import IntegrityError
from hushfleet.support.formats import Versioned

Draw: TypeAlias = Callable[[], int]
P = TypeVar("P", G1Point, G2Point)


class Points(Versioned, frozen=True):
    """A public key, a user's key or a ciphertext: compressed points of each group."""

    g1: tuple[bytes, ...]
    g2: tuple[bytes, ...]

    def first(self, index: int) -> G1Point:
        return _point(G1Point, self.g1, index)

    def second(self, index: int) -> G2Point:
        return _point(G2Point, self.g2, index)


def random_exponent() -> int:
    return 1 + secrets.randbelow(sharing.ORDER - 1)


def setup() -> tuple[bytes, Points]:
    a = Scalar(random_exponent())
    b = Scalar(random_exponent())
    return (a * b).to_le_bytes(), _points([G1Point() * a], [G2Point() * b])


def cp_key(master: bytes, atoms: Sequence[str]) -> Points:
    """k(u) = H(u)^r for each attribute, then k1 = g1^x h^r; and k3 = g2^r."""
    r = Scalar(random_exponent())
    k1 = G1Point() * Scalar.from_le_bytes(master) + _h() * r
    return _points([*(_hash("CP", u) * r for u in atoms), k1], [G2Point() * r])


def cp_seal(public: Points, formula: Formula, draw: Draw) -> tuple[Points, bytes]:
    """e(i) = h^l(i) H(u(i))^t(j(i)), where l shares s; and e(j) = g2^t(j), then e1 = g2^s."""
    s = draw()
    return _shared_rows("CP", _h(), formula, s, draw, [G2Point() * Scalar(s)]), _secret(public, s)


def cp_open(key: Points, atoms: Sequence[str], sealed: Points, formula: Formula) -> bytes | None:
    """K = pair(k1, e1) prod_j pair(prod_i k(u(i))^c(i), e(j)) / pair(prod_i e(i)^c(i), k3)"""
    terms = _recombined(sealed, formula, key, atoms)
    if terms is None:
        return None
    row_sum, by_use, uses = terms
    return _pairings([key.first(-1), -row_sum, *by_use], [sealed.second(-1), key.second(0), *uses])


def kp_key(master: bytes, formula: Formula) -> Points:
    """k(i) = g1^l(i) H(u(i))^r(j(i)), where l shares x; and k(j) = g2^r(j)."""
    x = int.from_bytes(master, "little")
    return _shared_rows("KP", G1Point(), formula, x, random_exponent, [])


def kp_seal(public: Points, atoms: Sequence[str], draw: Draw) -> tuple[Points, bytes]:
    """e(u) = H(u)^s for each attribute; and e1 = g2^s."""
    s = draw()
    sealed = _points([_hash("KP", u) * Scalar(s) for u in atoms], [G2Point() * Scalar(s)])
    return sealed, _secret(public, s)


def kp_open(key: Points, formula: Formula, sealed: Points, atoms: Sequence[str]) -> bytes | None:
    """K = pair(prod_i k(i)^c(i), e1) / prod_j pair(prod_i e(u(i))^c(i), k(j))"""
    terms = _recombined(key, formula, sealed, atoms)
    if terms is None:
        return None
    row_sum, by_use, uses = terms
    return _pairings([row_sum, *(-point for point in by_use)], [sealed.second(0), *uses])


def _shared_rows(
    mode: str, base: G1Point, formula: Formula, secret: int, draw: Draw, more: list[G2Point]
) -> Points:
    # One exponent for each use of an attribute. With a single one, a key for B alone would open
    # (A or B) and (A or C).
    rows = sharing.rows(formula)
    t = [Scalar(draw()) for _ in range(1 + max(j for _, j in rows))]
    shares = map(Scalar, sharing.share(formula, secret, draw))
    g1 = [base * share + _hash(mode, u) * t[j] for share, (u, j) in zip(shares, rows, strict=True)]
    return _points(g1, [*(G2Point() * exponent for exponent in t), *more])


def _recombined(
    with_rows: Points, formula: Formula, with_atoms: Points, atoms: Sequence[str]
) -> tuple[G1Point, list[G1Point], list[G2Point]] | None:
    """The rows' product, and for each use j the attributes' product and the rows' point j."""
    index = {u: number for number, u in enumerate(atoms)}
    coefficients = sharing.recombine(formula, index)
    if coefficients is None:
        return None
    rows = sharing.rows(formula)
    row_sum = G1Point.identity()
    by_use: dict[int, G1Point] = defaultdict(G1Point.identity)
    for i, c in coefficients.items():
        u, j = rows[i]
        row = with_rows.first(i)
        atom = with_atoms.first(index[u])
        row_sum += row if c == 1 else row * Scalar(c)
        by_use[j] += atom if c == 1 else atom * Scalar(c)
    return row_sum, list(by_use.values()), [with_rows.second(j) for j in by_use]


def _secret(public: Points, s: int) -> bytes:
    return _pairings([public.first(0) * Scalar(s)], [public.second(0)])


def _pairings(g1: list[G1Point], g2: list[G2Point]) -> bytes:
    return str(GT.multi_pairing(g1, g2)).encode()  # its text is its only serialisation


def _hash(tag: str, text: str) -> G1Point:
    domain = f"HUSHFLEET-V1-FABEO-{tag}_BLS12381G1_XMD:SHA-256_SSWU_RO_"
    return G1Point.hash_to_curve(text.encode(), domain.encode())


@functools.cache
def _h() -> G1Point:
    """Under a tag of its own: a key for an attribute that hashed to h would reveal g1^x."""
    return _hash("BASE", "")


def _points(g1: list[G1Point], g2: list[G2Point]) -> Points:
    return Points(*(tuple(p.to_compressed_bytes() for p in group) for group in (g1, g2)))


def _point(group: type[P], encoded: tuple[bytes, ...], index: int) -> P:
    try:
        point = group.from_compressed_bytes(encoded[index])
    except (ValueError, IndexError):
        raise IntegrityError("a curve point is missing or damaged") from None
    if point == group.identity():
        raise IntegrityError("a curve point is the identity")
    return point
