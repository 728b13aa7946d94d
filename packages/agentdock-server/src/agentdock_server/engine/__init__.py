"""Admits runs, does them, and keeps their events."""
