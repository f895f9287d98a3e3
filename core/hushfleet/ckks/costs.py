"""Milliseconds for each operation on one core. The planner only needs their proportions."""

import math

# What a byte is worth in computing time: a request or reply crosses a network, and keys do so once.
MS_PER_BYTE = 1 / 40_000
MS_PER_KEY_BYTE = 1 / 4_000_000


def _pass(degree: int) -> float:
    return degree / 8192


def _transform(degree: int) -> float:
    return 0.055 * _pass(degree) * math.log2(degree) / 13


def unpack(degree: int, level: int) -> float:
    return (0.02 + 0.025 * _pass(degree)) * level


def key_switch(degree: int, level: int) -> float:
    return 1.38 * _transform(degree) * (level + 1) * (level + 2)


def plain_product(degree: int, level: int, parts: int) -> float:
    return 0.025 * _pass(degree) * level * parts


def matrix_product(degree: int, level: int, parts: int, inputs: int, outputs: int) -> float:
    copies = 0.004 * inputs + 0.016 * outputs
    return (0.0004 * inputs * outputs + copies) * _pass(degree) * level * parts


def product(degree: int, level: int) -> float:
    return 0.06 * _pass(degree) * level


def rescale(degree: int, level: int) -> float:
    return 2.4 * _transform(degree) * level


def reply(degree: int, level: int, parts: int) -> float:
    return 1.5 * _transform(degree) * level * parts
