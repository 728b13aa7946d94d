"""A project that a langgraph.json describes."""
