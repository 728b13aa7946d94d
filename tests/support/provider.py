"""A strict local HTTP provider for tests."""
