import pytest

from .deployment import Site


@pytest.fixture
async def site(database, provider, tmp_path):
    """A deployment on each database. Whatever the test did, no effect may be repeated or unapproved."""
    site = Site(database, provider, tmp_path)
    yield site
    await site.close()
    assert site.ledger.repeated() == []
    assert site.ledger.unapproved() == []
