"""Agentdock and four other runtimes, measured side by side. `make bench` runs it; it needs Linux."""
