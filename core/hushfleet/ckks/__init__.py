"""Encrypted inference.

module --trace--> circuit --precision, packing, chain, design, planner--> Plan
x --SecretKey.encrypt--> request --Runner.run--> reply --SecretKey.decrypt--> module(x)
"""
