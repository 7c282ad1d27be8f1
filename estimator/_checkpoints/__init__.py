"""Checkpoints: their files, what they hold, and how a run takes them up again."""
