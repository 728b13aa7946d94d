"""Replicas under random kills, freezes, stops and database crashes. Run `python -m chaos --help`."""
