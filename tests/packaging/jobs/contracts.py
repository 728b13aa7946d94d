from agentdock_contracts import parse_agent_event, reduce_agent_events

event = parse_agent_event("""{
    "type": "run.started", "protocolVersion": 1, "eventId": "p-1", "runId": "r", "sessionId": "s",
    "phaseId": "p", "sequence": 1, "logicalSequence": 1, "timestamp": "2030-01-02T03:04:05Z"
}""")
print(reduce_agent_events([event]).status)
