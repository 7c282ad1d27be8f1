"""Shortcuts through MXNet's Python, each taken only where the result is the same, bit for bit."""
