"""Compares what is stored with what the tools did and what the users were told."""

from collections import Counter

from agentdock import AgentDockError
from faults.shop import answer


async def audit(agent, ledger, provider, clients, sessions, counts):
    """The violations of each kind."""
    transcripts, stuck = {}, []
    for session_id in sessions:
        try:
            options = {"on_busy": "wait", "on_pending_approval": "supersede"}
            last = await agent.run("last", session_id=session_id, **options)
            if last.text != answer("last"):
                stuck.append(f"{session_id}: {last.error}")
            transcripts[session_id] = (await agent.get_session(session_id)).messages
        except AgentDockError as error:
            stuck.append(f"{session_id}: {error}")
    runs = await _runs(agent)
    stuck += [run.run_id for run in runs.values() if run.status not in ("completed", "cancelled", "failed")]

    def is_kept(result):
        transcript, run = transcripts.get(result.session_id, ()), runs.get(result.run_id)
        has_status = run and result.status in ("waiting_for_approval", run.status)
        return has_status and all(message in transcript for message in result.messages)

    ours = [run for run in runs.values() if run.run_id.startswith("o")]
    counts.update(Counter(f"runs {run.error_code or run.status}".replace("run_", "") for run in ours))
    counts["stops"] = len(set(clients.stopped))
    counts["acknowledgements"] = len(clients.acknowledged)
    counts["tool effects"] = sum(bool(line["key"]) for line in ledger.lines())
    counts["refunds"] = ledger.count(None, "refund")
    counts["outcomes unknown"] = sum(
        part.type == "tool-result" and part.error_code == "tool_outcome_unknown"
        for transcript in transcripts.values()
        for message in transcript
        for part in message.content
    )
    failures = [
        f"{run.run_id}: {run.error_code}" for run in ours if run.error_code not in (None, "run_abandoned")
    ]
    return {
        "repeated effects": ledger.repeated(),
        "unapproved effects": ledger.unapproved(),
        "lost acknowledged turns": [
            f"{each.run_id}, told {each.error or each.status}"
            for each in clients.acknowledged
            if not is_kept(each)
        ],
        "stuck sessions": stuck,
        "approvals used twice": [
            approval_id
            for approval_id, calls in clients.resumes.items()
            if sum(
                call.done() and call.exception() is None and bool(call.result().messages) for call in calls
            )
            > 1
        ],
        "results without an effect": _unfounded(ledger, clients.acknowledged),
        "stops that didn't hold": [
            run_id
            for run_id in set(clients.stopped) - clients.unstarted
            if run_id not in runs or runs[run_id].status != "cancelled"
        ],
        "invalid model requests": provider.refusals,
        "unexpected errors": clients.errors + failures,
    }


async def _runs(agent):
    runs, cursor = {}, None
    while True:
        page = await agent.list_runs(limit=1000, cursor=cursor)
        runs |= {run.run_id: run for run in page.items}
        if (cursor := page.next_cursor) is None:
            return runs


def _unfounded(ledger, results):
    effects = {(line["order"], line["what"]) for line in ledger.lines()}
    claims = {(result.run_id, each.name) for result in results for each in result.tool_results}
    return sorted(claim for claim in claims - effects if claim[1] != "delegate")
