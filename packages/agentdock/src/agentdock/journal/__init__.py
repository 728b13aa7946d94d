"""A session's journal: what is stored, and the state and events that follow from it."""
