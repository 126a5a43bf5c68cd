"""`gymwire submit` against a dashboard whose log stream dies without closing."""

import asyncio

import pytest
from aiohttp import web

from gymwire.envs.errors import GymwireError
from gymwire.envs.loop import wait
from gymwire.train.cli import submit


class Dashboard:
    """Each stream gets one line further than the last, and then falls silent. The third ends with the job."""

    def __init__(self, outlives_stream):
        self.streams, self.outlives_stream = 0, outlives_stream

    async def start(self):
        app = web.Application()
        app.router.add_get("/api/version", self.version)
        app.router.add_get("/api/jobs/job", self.status)
        app.router.add_get("/api/jobs/job/logs/tail", self.tail)
        self.runner = web.AppRunner(app, shutdown_timeout=0.01)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{self.runner.addresses[0][1]}"

    async def version(self, _):
        return web.json_response({"version": "4", "ray_version": "2.61.0"})

    async def status(self, request):
        if not self.outlives_stream:
            request.transport.abort()
        return web.json_response({"type": "SUBMISSION", "status": "RUNNING", "entrypoint": ""})

    async def tail(self, request):
        socket, self.streams = web.WebSocketResponse(), self.streams + 1
        await socket.prepare(request)
        await socket.send_str("".join(f"line {number}\n" for number in range(self.streams)))
        await (socket.close() if self.streams == 3 else asyncio.sleep(60))
        return socket


def follow(dashboard, monkeypatch):
    monkeypatch.setattr(submit, "SILENCE_S", 0.3)
    try:
        asyncio.run(submit._stream(submit._client(wait(dashboard.start())), "job"))
    finally:
        wait(dashboard.runner.cleanup())


@pytest.mark.slow
def test_a_silent_stream_is_taken_up_again_and_no_line_is_shown_twice(monkeypatch, capsys):
    follow(Dashboard(outlives_stream=True), monkeypatch)
    assert capsys.readouterr().out == "line 0\nline 1\nline 2\n"


@pytest.mark.slow
def test_the_wait_ends_when_the_dashboard_is_gone(monkeypatch):
    with pytest.raises(GymwireError, match="No Ray dashboard answers"):
        follow(Dashboard(outlives_stream=False), monkeypatch)
