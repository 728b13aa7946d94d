"""Agents that run in the host application, and that the hub reads and drives through their protocol."""
