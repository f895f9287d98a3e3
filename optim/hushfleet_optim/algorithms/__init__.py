"""The metaheuristics, one to a file. `swarm` says what they share."""

from hushfleet_optim.algorithms import (
    eagle,
    elboa,
    hawks,
    hummingbird,
    ladybug,
    tunicate,
    uniform,
    whale,
)
from hushfleet_optim.algorithms.swarm import Algorithm

DEFAULT = "elboa"
ALGORITHMS: dict[str, Algorithm] = {
    "elboa": elboa.search,
    "elboa-paper": elboa.as_published,
    "ladybug": ladybug.search,
    "hummingbird": hummingbird.search,
    "whale": whale.search,
    "hawks": hawks.search,
    "eagle": eagle.search,
    "tunicate": tunicate.search,
    "random": uniform.search,
}
