"""Every use of a name that Paddle keeps private, and the Python side's allowances for its versions.

Each function says what it is for. tests/contract checks every such name, so that a new Paddle fails
there first.
"""
