"""Encrypted inference.

module --trace--> circuit --precision, packing, planner--> Plan
x --SecretKey.encrypt--> request --Runner.run--> reply --SecretKey.decrypt--> module(x)
"""
