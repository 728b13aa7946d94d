"""Presents LangGraph graphs and Agentdock agents to agentdock-server."""
