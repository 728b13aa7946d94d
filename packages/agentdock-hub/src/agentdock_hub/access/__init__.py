"""Who may report, and who may review."""
