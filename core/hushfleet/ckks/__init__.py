"""Encrypted inference under CKKS, a homomorphic scheme for vectors of real numbers.

    module --tracing--> circuit --planning--> Plan
    x --SecretKey.encrypt--> request --Runner.run--> reply --SecretKey.decrypt--> module(x)

The stack, lowest first:

- `ring`: checked parameters, and SEAL's arithmetic.
- `layout`, `circuit`, `contract`, `wire`, `plan` and `packing`: what both sides must agree on.
- `client` holds the secret key, and `runtime` runs a plan without it.
- `compiler` makes plans. Only its `tracing` knows torch's layers, and a new type of layer starts
  in `compiler/tracing/operations.py`.
"""
