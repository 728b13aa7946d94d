"""One scenario, run against `langgraph dev` and against ours."""
