"""What wrapped clients report, and what they are told."""
