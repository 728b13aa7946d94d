"""Telling another service that a run has ended."""
