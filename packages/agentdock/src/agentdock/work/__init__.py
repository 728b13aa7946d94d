"""Work that goes on without its caller: submitted runs, signals, and the worker that takes them."""
