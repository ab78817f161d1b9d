"""Data larger than memory: one pass over batches, into summaries that merge."""
