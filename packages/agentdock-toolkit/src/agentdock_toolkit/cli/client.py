"""Drives a conversation from a terminal or a script."""

import asyncio
import signal
import sys
from collections.abc import Awaitable
from contextlib import nullcontext

from rich.text import Text

from agentdock import AgentDockError, ApprovalDecision, InvalidArgumentError, RunHandle, RunResult, Usage

from ..agent import Agent
from ..conversation import Conversation
from ..evals.reports import describe_usage
from .activity import Activity
from .markdown import Blocks
from .options import Exit
from .process import handling
from .review import decide, show_request
from .terminal import Keyboard, is_interactive, make_console, say
from .text import harmless, harmless_json, one_line

_HELP = """\
Enter sends, and Alt-Enter starts a new line.
Ctrl-C stops a run and keeps the conversation. Ctrl-D or /exit leaves.
/new starts a new conversation. After leaving, --continue opens the last one."""
_WAITS = "The run waits for approval. To decide, run agentdock-agent --continue in a terminal."


class Client:
    """With `json`, or when standard output isn't a terminal, that gets only the events or the answer."""

    def __init__(self, agent: Agent, *, json: bool) -> None:
        self._agent = agent
        self._conversation: Conversation = agent
        self._json = json
        self._on_screen = sys.stdout.isatty() and not json
        self._console = make_console(stderr=not self._on_screen)
        self._activity = Activity(self._console, answers=self._on_screen)
        self._keyboard = Keyboard(self._console) if is_interactive(self._console) and not json else None
        self._interrupted = asyncio.Event()
        self._total = Usage()

    async def once(self, prompt: str, *, resume: bool) -> Exit:
        """Finish what the conversation left open, and then run the prompt."""
        if not prompt and await self._agent.last_conversation() is None:
            raise InvalidArgumentError("There is no conversation to continue for this name and workspace.")
        result = await self._continue_last() if resume else None
        if prompt and (result is None or result.status in ("completed", "failed")):
            result = await self._turn(self._conversation.stream(prompt))
        elif prompt:
            say(self._console, "The new prompt wasn't sent.", "yellow")
        if result is None:
            say(self._console, "No run is unfinished. Give a prompt to go on.")
            return Exit.completed
        if not self._on_screen and not self._json and result.status == "completed":
            print(harmless(result.text), flush=True)
        return Exit[result.status]

    async def chat(self, *, resume: bool, model: str) -> Exit:
        assert self._keyboard is not None
        facts = (self._agent.name, model, str(self._agent.workspace.root))
        title = Text(" · ", "bold").join(one_line(fact) for fact in facts)
        self._console.print(title, no_wrap=True, overflow="ellipsis")
        say(self._console, "Ctrl-C stops a run, Ctrl-D leaves, /help says more.", "dim")
        result = None
        while True:
            try:
                if resume:
                    resume = False
                    result = await self._continue_last(recap=True)
                # A run is left waiting only by Ctrl-D at its question.
                if result and result.status == "waiting_for_approval":
                    return Exit.waiting_for_approval
                self._console.print()
                result = await self._handle_line(await self._keyboard.prompt())
            except KeyboardInterrupt:
                continue
            except EOFError:
                return Exit.completed
            except AgentDockError as error:
                say(self._console, str(error), "red")

    async def _handle_line(self, line: str) -> RunResult | None:
        match line.strip():
            case "/exit" | "/quit":
                raise EOFError
            case "/help":
                say(self._console, _HELP)
            case "/new":
                self._conversation = self._agent.conversation()
                say(self._console, "This is a new conversation.", "dim")
            case text if text:
                return await self._turn(self._conversation.stream(line))
        return None

    async def _continue_last(self, *, recap: bool = False) -> RunResult | None:
        """Go to the last conversation, and finish its open run."""
        last = await self._agent.last_conversation()
        session = await self._agent.dock.get_session(last.session_id) if last else None
        if last is None or session is None:
            say(self._console, "There is no earlier conversation, so this is a new one.", "dim")
            return None
        self._conversation, messages = last, session.messages
        if recap and (prompts := [message for message in messages if message.role == "user"]):
            self._console.print()
            self._console.print(one_line(f"> {prompts[-1].text}", "cyan"), no_wrap=True, overflow="ellipsis")
        if (run := await last.open_run()) is None:
            if recap and messages and messages[-1].role == "assistant":
                blocks = Blocks()
                self._activity.write([*blocks.feed(messages[-1].text), *blocks.finish()])
            return None
        if run.status == "running":
            say(self._console, "The run is unfinished. If its process died, it goes on in a moment.", "dim")
        return await self._turn(last.recover_stream())

    async def _turn(self, start: Awaitable[RunHandle]) -> RunResult:
        """Show a run, and ask for decisions until it ends or nobody is there to give them."""
        self._interrupted = asyncio.Event()
        # A reader of events is told of the end, whichever signal brings it.
        signals = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP] if self._json else [signal.SIGINT]
        self._activity.forget()
        with handling(self._interrupted.set, *signals):
            result = await self._follow(start)
            while result.status == "waiting_for_approval":
                decisions = await self._unless_interrupted(self._review(result))
                if self._interrupted.is_set():
                    await self._conversation.stop(result.run_id)
                    result = await self._conversation.recover(result.run_id)
                elif decisions:
                    result = await self._follow(self._conversation.resume_stream(result.run_id, decisions))
                else:
                    break
        self._show_result(result)
        return result

    async def _review(self, result: RunResult) -> list[ApprovalDecision]:
        """A decision for each request, or none at all."""
        decisions = []
        try:
            for request in [] if self._json else result.approval_requests:
                rows = await show_request(self._console, self._agent.workspace, request)
                if self._keyboard:
                    decisions.append(await decide(self._console, self._keyboard, request, rows))
        except KeyboardInterrupt:
            self._interrupted.set()
        except EOFError:
            return []
        return decisions

    async def _unless_interrupted(self, review: Awaitable[list[ApprovalDecision]]) -> list[ApprovalDecision]:
        asking, interrupt = asyncio.ensure_future(review), asyncio.create_task(self._interrupted.wait())
        try:
            await asyncio.wait([asking, interrupt], return_when=asyncio.FIRST_COMPLETED)
        finally:
            interrupt.cancel()
            asking.cancel()
            # The line editor has to give the terminal back.
            await asyncio.gather(asking, return_exceptions=True)
        return [] if asking.cancelled() else asking.result()

    async def _follow(self, start: Awaitable[RunHandle]) -> RunResult:
        """Show a run until it ends or waits."""
        with self._keyboard.without_echo() if self._keyboard else nullcontext():
            async with nullcontext() if self._json else self._activity.live("Starting"):
                run = await start
                stopper = asyncio.create_task(self._stop_if_interrupted(run.run_id))
                try:
                    async for event in run:
                        if self._json:
                            print(harmless_json(event.model_dump_json()), flush=True)
                        else:
                            self._activity.show(event)
                    return await run.result()
                finally:
                    stopper.cancel()

    async def _stop_if_interrupted(self, run_id: str) -> None:
        await self._interrupted.wait()
        self._activity.status = "Stopping"
        await self._conversation.stop(run_id)

    def _show_result(self, result: RunResult) -> None:
        if self._json:
            if result.status == "waiting_for_approval":
                say(self._console, _WAITS)
            return
        self._console.print()
        match result.status:
            case "failed":
                say(self._console, f"The run failed ({result.error_code}). {result.error}", "red")
            case "cancelled":
                say(self._console, "Stopped. The conversation is kept.", "yellow")
            case "waiting_for_approval":
                say(self._console, _WAITS, "yellow")
            case _ if result.finish_reason in ("length", "content_filter"):
                say(self._console, f"The answer was cut off ({result.finish_reason}).", "yellow")
        earlier, self._total = self._total.requests, self._total + result.usage
        total = f" (so far: {describe_usage(self._total)})" if earlier else ""
        self._console.print(Text(describe_usage(result.usage) + total, "dim"))
