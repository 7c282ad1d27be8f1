"""Runs the callbacks of other libraries."""
