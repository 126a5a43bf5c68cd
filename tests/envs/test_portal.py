"""Synchronous code that awaits from inside a task behaves as a coroutine would."""

import asyncio
import contextvars
import os

import pytest

from gymwire.envs.children import Child
from gymwire.envs.loop import deadline, wait
from gymwire.envs.portal import await_here, has_portal, with_portal


def test_waits_overlap_and_each_task_keeps_its_own_context():
    name, order = contextvars.ContextVar("name"), []

    def work(mine, event, other):
        name.set(mine)
        other.set()
        await_here(event.wait())
        order.append(mine)
        return name.get(), has_portal()

    async def one(*arguments):
        return await with_portal(work, *arguments), name.get(), has_portal()

    async def both():
        first, second = asyncio.Event(), asyncio.Event()
        return await asyncio.gather(one("a", first, second), one("b", second, first))

    assert wait(both(), 10) == [(("a", True), "a", False), (("b", True), "b", False)]
    assert order == ["b", "a"]


def test_a_cancellation_reaches_the_coroutine_and_then_the_code_around_it():
    seen = []

    async def inner():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            seen.append("coroutine")

    def work():
        try:
            await_here(inner())
        except asyncio.CancelledError:
            seen.append("caller")
            raise

    async def cancel():
        task = asyncio.create_task(with_portal(work))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert wait(cancel(), 10) and seen == ["coroutine", "caller"]


def test_a_deadline_ends_a_nested_wait_and_the_task_goes_on():
    async def nested():
        wait(asyncio.Event().wait())

    def work():
        with pytest.raises(TimeoutError), deadline(0.01):
            wait(nested())
        with pytest.raises(KeyError), deadline(10):
            wait(with_portal({}.pop, "absent"))
        return wait(asyncio.sleep(0.001, "done")), asyncio.current_task().cancelling()

    assert wait(with_portal(work), 10) == ("done", 0)


def test_waiting_in_a_task_without_a_portal_is_refused():
    async def bare():
        wait(asyncio.sleep(0))

    with pytest.raises(RuntimeError, match="another env has started"):
        wait(bare(), 10)


def test_a_program_that_is_started_on_the_loop_is_scheduled_as_the_process_is():
    child = wait(with_portal(Child, "sleep 60"), 10)
    try:
        assert os.sched_getscheduler(child.process.pid) == os.sched_getscheduler(0)
    finally:
        child.stop()
