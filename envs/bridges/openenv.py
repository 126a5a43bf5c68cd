"""A server that is built on OpenEnv."""

import contextlib
import ssl
from typing import Any
from urllib.parse import urlsplit

from .. import Action, ConnectionFault, Env, GymwireError, Observe, ProtocolError, WebSocketConnection
from .json_schema import SchemaReader
from .models import action_class, field_name, observe_class

# Every OpenEnv message has these. They are not the world's own.
_COMMON = ("done", "reward", "metadata")
_SOCKET_SCHEMES = {"http": "ws", "https": "wss"}


class OpenEnv(Env):
    """An OpenEnv server. Its `done` counts as a termination.

    `observation` and `action` amend the published schemas, field by field. `reset` is sent with every reset.
    """

    connection_class = WebSocketConnection

    def __init__(
        self,
        connection_info: dict[str, Any] | None = None,
        observation: dict[str, Any] | None = None,
        action: dict[str, Any] | None = None,
        reset: dict[str, Any] | None = None,
    ) -> None:
        info = connection_info or {}
        if not info.get("url"):
            raise GymwireError("OpenEnv needs the server's address, as in env.connection.url=http://127.0.0.1:8000.")
        url = urlsplit(str(info["url"]))
        scheme, base = _SOCKET_SCHEMES.get(url.scheme, url.scheme), url.path.rstrip("/").removesuffix("/ws")
        super().__init__(info | {"url": url._replace(scheme=scheme, path=f"{base}/ws").geturl()})
        self._schema_url = url._replace(scheme=scheme.replace("ws", "http"), path=f"{base}/schema").geturl()
        self._amendments, self._reset_data = {"observation": observation or {}, "action": action or {}}, reset or {}

    async def connect(self) -> None:
        await super().connect()
        # A server that is full says so unasked. This request takes that for its answer.
        with contextlib.suppress(OSError):
            await self.connection.send({"type": "state"})
        if (reply := await self.connection.read()).get("data", {}).get("code") == "CAPACITY_REACHED":
            raise ConnectionFault(f"{reply['data']['message']} Raise its max_concurrent_envs, or lower env.replicas")
        schemas = await self._fetch_schemas()
        sides = [side for side in ("observation", "reset_observation", "action") if schemas.get(side)]
        self.published = {"schemas": {side: _own_part(schemas[side]) for side in sides}, "amendments": self._amendments}

    @classmethod
    def messages_from(cls, published: dict[str, Any]) -> tuple[list[type[Observe]], list[type[Action]]]:
        schemas, amendments, observes, problems = published["schemas"], published["amendments"], [], []
        tags = dict.fromkeys([_tag(published, is_reset=False), _tag(published, is_reset=True)])
        for tag in tags:
            # With two kinds of observation, an amendment may be meant for the other.
            others = {key for each in tags for key in schemas[each]["properties"]} - schemas[tag]["properties"].keys()
            own = {key: value for key, value in amendments["observation"].items() if key not in others}
            fields = SchemaReader(schemas[tag], "env.kwargs.observation", False, problems).fields(own)
            if not fields:
                problems.append("The observation has no field left, so a policy would have nothing to see.")
            observes.append((schemas[tag].get("title", "Observation"), tag, fields))
        fields = SchemaReader(schemas["action"], "env.kwargs.action", True, problems).fields(amendments["action"])
        if problems:
            raise GymwireError("\n".join(dict.fromkeys(problems)))
        action = action_class(schemas["action"].get("title", "Action"), "action", fields)
        return [observe_class(*each) for each in observes], [action]

    async def reset(self, seed: int | None = None) -> dict[str, Any]:
        data = self._reset_data | ({} if seed is None else {"seed": seed})
        return self._frame(await self.exchange({"type": "reset", "data": data}), is_reset=True)

    async def step(self, action: Action) -> dict[str, Any]:
        data = action.model_dump(mode="json", by_alias=True)
        return self._frame(await self.exchange({"type": "step", "data": data}), is_reset=False)

    def _frame(self, reply: dict[str, Any], is_reset: bool) -> dict[str, Any]:
        data = reply.get("data", {})
        if reply.get("type") != "observation":
            problem = (
                f"The OpenEnv server answered with {data.get('code')}: {data.get('errors') or data.get('message')}"
            )
            # Its env has failed, or it has refused what it was sent.
            raise ConnectionFault(problem) if data.get("code") == "EXECUTION_ERROR" else ProtocolError(problem)
        fields = {field_name(key): value for key, value in data["observation"].items()}
        outcome = {"reward": data.get("reward") or 0, "terminated": data.get("done"), "info": data.get("metadata")}
        return {"observe_type": _tag(self.published, is_reset), **fields, **outcome}

    async def _fetch_schemas(self) -> dict[str, Any]:
        import aiohttp

        info = self.connection_info or {}
        tls = ssl.create_default_context(cafile=info["ca_file"]) if info.get("ca_file") else True
        headers = {name: str(value) for name, value in (info.get("headers") or {}).items()}
        try:
            async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
                response = await session.get(self._schema_url, ssl=tls, allow_redirects=False)
                return await response.json()
        except aiohttp.ClientError as error:
            raise ConnectionFault(
                f"its /schema could not be read ({getattr(error, 'status', type(error).__name__)})"
            ) from None


def _own_part(schema: dict[str, Any]) -> dict[str, Any]:
    if reference := schema.get("$ref"):
        schema = {"$defs": schema["$defs"], **schema["$defs"][reference.rpartition("/")[2]]}
    return schema | {"properties": {key: part for key, part in schema["properties"].items() if key not in _COMMON}}


def _tag(published: dict[str, Any], is_reset: bool) -> str:
    """The name of a frame's schema. A server may publish another one for what a reset shows."""
    schemas = published["schemas"]
    differs = is_reset and schemas.get("reset_observation", schemas["observation"]) != schemas["observation"]
    return "reset_observation" if differs else "observation"
