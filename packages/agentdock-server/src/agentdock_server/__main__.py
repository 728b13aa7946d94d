"""`python -m agentdock_server` is the `agentdock-server` command."""

from .cli import main

if __name__ == "__main__":
    main()
