"""Defining tools."""
