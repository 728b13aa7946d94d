"""Running: admission, the loop and its steps, and following a run."""
