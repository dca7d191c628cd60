"""Where a graph can go."""
