"""The guarantees across processes, on each database, under real signals."""
