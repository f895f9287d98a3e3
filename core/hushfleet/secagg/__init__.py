"""Secure aggregation: a server learns the sum of its clients' vectors, and no single one."""
