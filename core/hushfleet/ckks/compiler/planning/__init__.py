"""From a circuit to its packing, primes and scales, at the least cost that meets its error."""
