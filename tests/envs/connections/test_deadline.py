import asyncio
import time

import pytest

from gymwire.envs.connections.deadline import RecurringDeadline


def test_each_exchange_gets_the_whole_time_however_many_came_before():
    async def exchanges():
        deadline = RecurringDeadline()
        for _ in range(8):
            with deadline.after(0.3):
                await asyncio.sleep(0.05)
        started = time.monotonic()
        with pytest.raises(TimeoutError), deadline.after(0.3):
            await asyncio.sleep(60)
        return time.monotonic() - started

    assert 0.29 < asyncio.run(exchanges()) < 30


def test_it_ends_nothing_between_exchanges_and_works_again_after_a_pause_or_a_timeout():
    async def exchanges():
        deadline = RecurringDeadline()
        with deadline.after(0.02):
            pass
        await asyncio.sleep(0.06)
        for _ in range(2):
            with pytest.raises(TimeoutError), deadline.after(0.02):
                await asyncio.sleep(60)
        return asyncio.current_task().cancelling()

    assert asyncio.run(exchanges()) == 0


def test_somebody_elses_cancellation_stays_a_cancellation():
    async def exchange():
        asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
        with RecurringDeadline().after(60):
            await asyncio.sleep(60)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(exchange())


def test_a_shorter_deadline_does_not_wait_for_the_timer_of_a_longer_one():
    async def exchanges():
        deadline = RecurringDeadline()
        with deadline.after(60):
            pass
        with pytest.raises(TimeoutError), deadline.after(0.01):
            await asyncio.sleep(5)

    asyncio.run(exchanges())
