"""The policy language: `role:doctor and (site:leeds or clearance >= 3)`, `2 of (a, b, c)`."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import lark

from hushfleet.access.abe import attributes
from hushfleet.access.abe.attributes import Formula, Gate
from hushfleet.support.errors import InputError

MAX_LENGTH = 8192
MAX_DEPTH = 16
MAX_ROWS = 512

T = TypeVar("T")

# Anything but spaces and ASCII punctuation other than : . _ - . `normal_name` is stricter.
_NAME = r"(?:[\w:.-]|[^\s!-~])+"
_GRAMMAR = rf"""
    ?policy: term | term (AND term)+ -> joined | term (OR term)+ -> joined
    ?term: NAME -> name
         | NAME COMPARISON NAME -> comparison
         | NAME _OF "(" policy ("," policy)* ")" -> threshold
         | "(" policy ")"
    AND: "and"i
    OR: "or"i
    _OF: "of"i
    COMPARISON: /[<>=]=?/
    NAME: /{_NAME}/
    %ignore /\s+/
"""


@dataclass(frozen=True)
class Policy:
    """A parsed policy, as text and as the formula that the encryption enforces."""

    text: str  # canonical: it parses to this same policy
    formula: Formula
    depth: int = 0
    compound: bool = False

    @property
    def bracketed(self) -> str:
        return f"({self.text})" if self.compound else self.text

    def admits(self, held: Iterable[str]) -> bool:
        """Whether these attributes satisfy it. It serves messages, and enforces nothing."""
        return attributes.satisfies(set(attributes.atoms(attributes.normalise(held))), self.formula)


@functools.lru_cache(maxsize=1024)  # a ledger repeats a few policies for thousands of devices
def parse(text: str) -> Policy:
    """Parse a policy, or raise an error that says where it is wrong."""
    if len(text) > MAX_LENGTH:
        raise _refusal(MAX_LENGTH, f"it is longer than {MAX_LENGTH:,} characters")
    try:
        policy: Policy = _parser().parse(text)  # type: ignore[assignment]
    except lark.UnexpectedCharacters as error:
        raise _refusal(error.pos_in_stream or 0, f"{error.char!r} is not allowed") from None
    except lark.UnexpectedToken as error:
        token = error.token
        if token.type == "$END":
            raise _refusal(
                len(text), "it ends too soon" if text.strip() else "it is empty"
            ) from None
        if token.type in ("AND", "OR") and {"AND", "OR"} & set(error.accepts or ()):
            raise _refusal(
                token.start_pos, "'and' and 'or' are mixed", "Add brackets: a or (b and c)."
            ) from None
        raise _refusal(token.start_pos, f"{token.value!r} is not expected") from None
    if len(policy.text) > MAX_LENGTH:
        raise _refusal(len(text), f"written out, it is longer than {MAX_LENGTH:,} characters")
    return policy


def either(*policies: str) -> str:
    """Return the text of a policy that holds when any of these does."""
    return parse(" or ".join(dict.fromkeys(parse(text).bracketed for text in policies))).text


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, start="policy", parser="lalr", lexer="basic", transformer=_Build())


@lark.v_args(inline=True)
class _Build(lark.Transformer[lark.Token, Policy]):
    def name(self, token: lark.Token) -> Policy:
        name = _at(token, attributes.normal_name, token.value)
        return Policy(name, name)

    def comparison(self, token: lark.Token, sign: lark.Token, digits: lark.Token) -> Policy:
        name = self.name(token).text
        operator = sign.replace("==", "=")
        value = _at(digits, attributes.whole_number, digits.value)
        formula = _at(sign, attributes.compare, name, operator, value)
        return Policy(f"{name} {operator} {value}", formula)

    def joined(self, *items: Policy | lark.Token) -> Policy:
        terms = [item for item in items if isinstance(item, Policy)]
        word = next(item for item in items if isinstance(item, lark.Token))
        text = f" {word.lower()} ".join(term.bracketed for term in terms)
        return _gate(word, text, len(terms) if word.type == "AND" else 1, terms, compound=True)

    def threshold(self, digits: lark.Token, *terms: Policy) -> Policy:
        needed = _at(digits, attributes.whole_number, digits.value)
        if not 1 <= needed <= len(terms):
            raise _refusal(digits.start_pos, f"the count must be from 1 to {len(terms)}")
        text = f"{needed} of ({', '.join(term.text for term in terms)})"
        return _gate(digits, text, needed, list(terms), compound=False)


def _gate(at: lark.Token, text: str, needed: int, terms: list[Policy], compound: bool) -> Policy:
    depth = 1 + max(term.depth for term in terms)
    gate = Gate(needed, tuple(term.formula for term in terms))
    if depth > MAX_DEPTH:
        raise _refusal(at.start_pos, f"it nests more than {MAX_DEPTH} deep")
    if sum(1 for _ in attributes.leaves(gate)) > MAX_ROWS:
        raise _refusal(at.start_pos, f"it has more than {MAX_ROWS} rows")
    return Policy(text, gate, depth, compound)


def _at(token: lark.Token, step: Callable[..., T], *args: object) -> T:
    """Run one step of parsing, and give any error the position of its token."""
    try:
        return step(*args)
    except InputError as error:
        raise _refusal(token.start_pos, error.fault, error.hint) from None


def _refusal(index: int | None, cause: str, hint: str = "") -> InputError:
    return InputError(f"the policy is refused at position {(index or 0) + 1}: {cause}", hint)
