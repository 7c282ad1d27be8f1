"""Shortcuts through MXNet's Python, each taken only where the result is the same, bit for bit.

`Estimator(fast_paths=False)` turns them all off, and the plain path is their test oracle.
"""
