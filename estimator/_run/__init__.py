"""What a run knows: its position, its handlers, its metrics and its limits."""
