"""JSON through an MQTT broker."""

import asyncio
import importlib.util
import logging
import socket
from typing import Any
from urllib.parse import unquote

from ..errors import ConnectionFault, GymwireError, brief
from .base import Inbox, JsonConnection, Link
from .task_link import TaskLink
from .urls import parse_url, tls_context

_SILENT = logging.Logger("gymwire.mqtt", logging.CRITICAL)


class MqttConnection(JsonConnection):
    """An MQTT client. `connection_info`: `url` (mqtt://HOST/PREFIX or mqtts://), and optionally `ca_file`.

    It reads PREFIX/observe and writes to PREFIX/action, unless `observe_topic` and `action_topic` name others.
    """

    KEYS = ("url", "observe_topic", "action_topic", "ca_file")
    has_one_world = True

    def __init__(self, connection_info: dict[str, Any] | None = None) -> None:
        super().__init__(connection_info)
        if not importlib.util.find_spec("aiomqtt"):
            raise GymwireError("MqttConnection needs an extra: pip install 'gymwire[mqtt]'.")
        self._url = parse_url(self._connection_info, ("mqtt", "mqtts"))
        self._observe_topic, self._action_topic = self._topic("observe"), self._topic("action")
        if self._observe_topic == self._action_topic:
            raise GymwireError("env.connection.observe_topic and action_topic must differ.")

    def _topic(self, name: str) -> str:
        prefix = unquote(self._url.path).strip("/")
        topic = str(self._connection_info.get(f"{name}_topic") or (prefix and f"{prefix}/{name}"))
        if not topic or "+" in topic or "#" in topic:
            raise GymwireError(
                f"MqttConnection needs one {name} topic, not {brief(topic)}. Give a prefix, as in "
                f"env.connection.url=mqtt://HOST/heater, or set env.connection.{name}_topic."
            )
        return topic

    async def _open(self, inbox: Inbox) -> Link:
        return await TaskLink.start(self._converse, inbox)

    async def _converse(self, requests: asyncio.Queue[bytes], inbox: Inbox, is_open: asyncio.Event) -> None:
        import aiomqtt

        url, is_secure = self._url, self._url.scheme == "mqtts"
        client = aiomqtt.Client(
            str(url.hostname),
            url.port or (8883 if is_secure else 1883),
            username=url.username and unquote(url.username),
            password=url.password and unquote(url.password),
            tls_context=tls_context(self._connection_info.get("ca_file")) if is_secure else None,
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
            logger=_SILENT,
        )

        async def publish() -> None:
            while True:
                await client.publish(self._action_topic, await requests.get())

        try:
            async with client, asyncio.TaskGroup() as group:
                await client.subscribe(self._observe_topic)
                group.create_task(publish())
                is_open.set()
                async for message in client.messages:
                    # The broker has kept such a one from some earlier time.
                    if not message.retain:
                        inbox.put(message.payload)
        except* aiomqtt.MqttError as errors:
            raise ConnectionFault(f"the broker failed: {errors.exceptions[0]}") from None
