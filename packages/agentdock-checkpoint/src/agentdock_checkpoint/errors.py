"""What the store raises. A driver's own exceptions stop here."""


class CheckpointError(Exception):
    """The database refused an operation, or stored data can't be read."""


class CheckpointUnavailableError(CheckpointError):
    """The database stayed out of reach. A write that raises this may or may not have taken effect."""
