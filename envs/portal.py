"""Letting synchronous code, such as a stack of Gymnasium wrappers, await something from inside an asyncio task.

The code runs in a greenlet. When it has to wait, the greenlet stops, and the task waits in its place.
"""

import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any

import greenlet


class _Portal(greenlet.greenlet):
    """The greenlet of one task's synchronous code."""


def has_portal() -> bool:
    """Whether the caller is within `with_portal`."""
    return type(greenlet.getcurrent()) is _Portal


async def with_portal[T](function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, within which `await_here` works."""
    return await _relay(_Portal(function), arguments)


def await_here[T](awaitable: Awaitable[T]) -> T:
    """`await awaitable`, for synchronous code. Only the caller's task is suspended."""
    steps, task_side = awaitable.__await__(), greenlet.getcurrent().parent
    if task_side is None:
        steps.close()
        raise RuntimeError("An env cannot be reset or stepped from a task that another env has started.")
    try:
        waited_for = steps.send(None)
        while True:
            try:
                task_side.switch(waited_for)
            except BaseException as error:
                waited_for = steps.throw(error)
            else:
                waited_for = steps.send(None)
    except StopIteration as end:
        return end.value


@types.coroutine
def _relay(portal: _Portal, arguments: tuple[Any, ...]) -> Generator[Any, None, Any]:
    """Hand the task what the portal waits for, and the portal what the task is interrupted with."""
    portal.gr_context = greenlet.getcurrent().gr_context
    message = portal.switch(*arguments)
    while not portal.dead:
        try:
            yield message
        except BaseException as error:
            message = portal.throw(error)
        else:
            message = portal.switch()
    return message
