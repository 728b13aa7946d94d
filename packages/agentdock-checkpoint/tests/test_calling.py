"""Calling functions that may be sync, and running work in the background."""

import asyncio
import contextvars
import logging
import subprocess
import sys
import threading

import pytest

from agentdock_checkpoint.coordination import Tasks, call, calling, in_thread, run_all
from support.agents import until

tenant = contextvars.ContextVar("tenant", default=None)


async def double(number):
    return number * 2


def raising(error):
    raise error


@pytest.mark.parametrize("function", [double, lambda number: number * 2, lambda number: double(number)])
async def test_a_function_may_be_sync_or_async_or_return_an_awaitable(function):
    assert await call(function, number=2) == 4


@pytest.mark.parametrize(
    ("error", "kind", "text"),
    [
        (KeyError("mine"), KeyError, "mine"),
        (StopIteration(), RuntimeError, "function raised StopIteration"),
        (SystemExit(1), RuntimeError, "sys.exit"),
    ],
)
async def test_whatever_a_sync_function_raises_reaches_its_caller(error, kind, text):
    with pytest.raises(kind, match=text):
        await call(raising, error)


async def test_calls_in_turn_share_a_thread_but_not_their_context_variables():
    tenant.set("acme")
    assert len({await call(threading.current_thread) for _ in range(50)}) == 1
    await call(tenant.set, "other")
    assert await call(tenant.get) == "acme"


async def test_no_sync_call_waits_for_another():
    everyone = threading.Barrier(60, timeout=60)
    assert sorted(await run_all([call(everyone.wait) for _ in range(60)])) == list(range(60))


async def test_threads_that_end_when_idle_lose_no_call(monkeypatch):
    monkeypatch.setattr(calling, "_IDLE_SECONDS", 0.0001)
    threads = {await in_thread(threading.current_thread) for _ in range(300)}
    await until(lambda: not any(thread.is_alive() for thread in threads))


def test_calls_work_after_a_fork_and_a_stuck_one_does_not_hold_up_the_exit():
    script = """
import asyncio, os, threading
from agentdock_checkpoint.coordination import call

async def give_up():
    await asyncio.wait([asyncio.create_task(call(threading.Event().wait))], timeout=0.01)

asyncio.run(call(int))
if os.fork() == 0:
    os._exit(asyncio.run(asyncio.wait_for(call(lambda: 7), 30)))
asyncio.run(give_up())
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"7\n"


async def test_a_task_gets_its_starters_context_variables_only_when_given_them():
    tenant.set("acme")
    tasks = Tasks()
    assert await tasks.spawn(call(tenant.get)) is None
    assert await tasks.spawn(call(tenant.get), context=contextvars.copy_context()) == "acme"


@pytest.mark.parametrize("logger", [None, logging.getLogger("agentdock.test")])
async def test_a_failed_task_is_logged_only_if_there_is_a_logger(logger, caplog):
    tasks = Tasks(logger)
    tasks.spawn(call(raising, KeyError("secret")))
    await tasks.wait()
    assert ("secret" in caplog.text) == (logger is not None)


async def test_a_named_job_starts_again_only_after_it_has_ended():
    tasks, go = Tasks(), asyncio.Event()
    first = tasks.once("job", go.wait)
    assert tasks.once("job", go.wait) is first
    go.set()
    await first
    assert tasks.once("job", go.wait) is not first
    await tasks.wait()


async def test_a_repeated_job_outlives_failures_and_ends_even_if_it_swallows_its_cancellation(caplog):
    tasks, rounds = Tasks(logging.getLogger("agentdock.test")), []

    async def job():
        rounds.append(None)
        try:
            await (asyncio.Event().wait() if len(rounds) == 3 else asyncio.sleep(0))
        finally:
            raise OSError("down")

    tasks.repeat("tidying", job, seconds=0)
    await until(lambda: len(rounds) == 3)
    await tasks.cancel()
    assert len(rounds) == caplog.text.count("failed: tidying") == 3


async def test_when_one_of_several_fails_the_rest_have_ended():
    ended = []

    async def wait():
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(True)

    with pytest.raises(KeyError):
        await run_all([wait(), call(raising, KeyError())])
    assert ended
