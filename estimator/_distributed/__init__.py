"""Messages among the workers of a run on several machines. It knows no run and no handler."""
