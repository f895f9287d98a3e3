"""A user's own module as data, so that devices can train it without being sent any code.

`capture` makes a `Graph` of it on the owner's machine. `interpreter` checks a graph against
`operators`, and runs it.
"""
