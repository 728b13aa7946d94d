"""A self-hosted Agent Protocol server, and HTTP for Agentdock agents."""
