"""One batch, from its fields to new weights."""
