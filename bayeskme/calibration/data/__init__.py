"""A run's output and the observation: their parts, layout and summaries."""
