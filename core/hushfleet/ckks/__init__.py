"""Encrypted inference under CKKS, a homomorphic scheme for vectors of real numbers.

    module --tracing--> circuit --planning--> Plan
    x --SecretKey.encrypt--> request --Runner.run--> reply --SecretKey.decrypt--> module(x)

The stack, lowest first:

- `ring`: checked parameters, automorphisms, and SEAL's NTTs.
- `layout`, `domain`, `finish`, `circuit`, `contract`, `wire` and `plan`: what both sides agree on.
- `packing`, `rotations` and `routing`: a layer as diagonals, and the key switches that reach them.
- `client` holds the secret key, and `runtime` runs a plan without it.
- `compiler` makes plans. Only its `tracing` knows torch's layers, and a new type of layer starts
  in `compiler/tracing/operations.py`.
"""
