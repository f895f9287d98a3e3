"""A model's weights: one safetensors file, which for a user's module also holds its graph.

A tensor's name can hold its role, which says what training may do to it. One with no role is
trained. So a job's history can be replayed from the file alone, without PyTorch.
"""

import enum
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from hushfleet.support.arrays import Floats

MODULE = "encoder.module."  # what the names of a module's tensors begin with, in the file
CLOUD = "cloud."
FROZEN = "frozen."  # in a cloud model: the release that it reads the latents of


class Role(enum.StrEnum):
    TRAINED = "trained"
    RUNNING = "running"  # BatchNorm's statistics, which are averaged and take no momentum
    FIXED = "fixed"  # a frozen parameter, or any other buffer
    SOLVED = "solved"  # by least squares, and not by gradient descent
    CONSTANT = "constant"  # no part of the module's state_dict


CHANGING = Role.TRAINED, Role.RUNNING
GRAPH = f"{Role.CONSTANT}:graph"


def stored_name(role: Role, name: str) -> str:
    """Return the name of one of a module's tensors. PyTorch allows no dot in it."""
    return f"{role}:{name.replace('.', '/')}"


def role_of(name: str) -> Role | None:
    """Return the role in a tensor's name, or None if it has none."""
    role, colon, _ = name.rpartition(".")[2].partition(":")
    return Role(role) if colon and role in list(Role) else None


def is_summed(name: str) -> bool:
    """Whether a tensor is part of a round's update."""
    return role_of(name) in (None, *CHANGING) and not name.startswith(FROZEN)


def summed(weights: bytes) -> dict[str, NDArray[Any]]:
    """Return the arrays that are part of a round's update, in order of name."""
    named = safetensors.numpy.load(weights)
    return {name: named[name] for name in sorted(named) if is_summed(name)}


def flatten(weights: bytes) -> Floats:
    """Lay the summed arrays end to end."""
    return np.concatenate([array.ravel() for array in summed(weights).values()])


def unflatten(vector: Floats, like: bytes) -> bytes:
    """Undo `flatten`, taking the names, the shapes and the other arrays from other weights."""
    named = safetensors.numpy.load(like)
    values = vector.astype(np.float32)
    start = 0
    for name in sorted(filter(is_summed, named)):
        end = start + named[name].size
        named[name] = values[start:end].reshape(named[name].shape)
        if name.endswith("running_var"):  # rounding, or a lie, could take it below zero
            named[name] = named[name].clip(min=0)
        start = end
    return safetensors.numpy.save(named)


def same_device_stage(first: bytes, second: bytes) -> bool:
    """Whether two models differ in nothing but their cloud stages."""

    def device_part(weights: bytes) -> bytes:
        named = safetensors.numpy.load(weights).items()
        return safetensors.numpy.save({n: a for n, a in named if not n.startswith(CLOUD)})

    return device_part(first) == device_part(second)


def state_dict(weights: bytes) -> dict[str, NDArray[Any]]:
    """Return a user's module's weights under its own names, or else the whole model's."""
    named = safetensors.numpy.load(weights)
    if MODULE + GRAPH not in named:
        return named
    return {
        name.partition(":")[2].replace("/", "."): array
        for name, array in named.items()
        if role_of(name) not in (None, Role.CONSTANT)
    }
