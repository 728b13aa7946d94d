"""Long-term memory: the items that graphs and clients keep across threads."""
