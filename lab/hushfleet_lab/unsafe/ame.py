"""Algebraic matrix encryption (the CGAN paper, section 3.9).

A word of n letters is replaced by row W = ceil(n / 2) of its cyclic matrix, less n. The "key" is
n, which the ciphertext shows: `decrypt` takes nothing else.
"""

import string

from hushfleet.support.errors import InputError

# A to M are 1 to 13, and N to Z are -1 to -13.
_NUMBERS = dict(zip(string.ascii_uppercase, [*range(1, 14), *range(-1, -14, -1)], strict=True))
_LETTERS = {number: letter for letter, number in _NUMBERS.items()}


def encrypt(text: str) -> list[list[int]]:
    if unknown := set("".join(text.split())) - _NUMBERS.keys():
        raise InputError(f"the cipher has no number for {min(unknown)!r}", "Use A to Z.")
    return [
        [_NUMBERS[letter] - len(word) for letter in word[turn:] + word[:turn]]
        for word in text.split()
        for turn in [_turn(len(word))]
    ]


def decrypt(words: list[list[int]]) -> str:
    return " ".join(
        "".join(_LETTERS[number + len(word)] for number in word[-turn:] + word[:-turn])
        for word in words
        for turn in [_turn(len(word))]
    )


def _turn(length: int) -> int:
    """Row W of the cyclic matrix is the word, turned left by W - 1."""
    return (length - 1) // 2
