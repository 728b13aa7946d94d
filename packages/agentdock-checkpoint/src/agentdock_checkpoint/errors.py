"""What the store raises. A driver's own exceptions stop here."""


class CheckpointError(Exception):
    """The database refused an operation, or stored data can't be read."""


class CheckpointUnavailableError(CheckpointError):
    """The database stayed out of reach. A write that raises this may or may not have taken effect."""


def check_durability(needed: list[str]) -> None:
    """Refuse a server that lacks the `needed` settings. An adapter calls this as it connects."""
    if needed:
        raise CheckpointError(
            "The database can lose writes that it has acknowledged, and then a tool could run twice. Set "
            f"{', '.join(f'`{setting}`' for setting in needed)} on the server. To accept such losses, pass "
            "durable=False, or add durable=false to the URL's options."
        )


def check_schema_version(found: int, *, supported: int) -> None:
    """Refuse a database that a later release has migrated. An adapter calls this as it connects."""
    if found > supported:
        raise CheckpointError(
            f"The database has schema version {found}, and this release of Agentdock knows only up to "
            f"{supported}. Upgrade Agentdock's packages."
        )
