"""Sessions in the store: their indexes, leases, readers and deletion."""
