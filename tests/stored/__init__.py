"""What releases stored still opens, whole, and what was waiting goes on."""
