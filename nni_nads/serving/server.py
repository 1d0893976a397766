"""`nads serve`: a verdict on each photo that is posted."""

import asyncio
import io
import logging
from concurrent.futures import ThreadPoolExecutor

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from .. import __version__
from ..data.decoding import decode
from ..data.snapshot import Snapshot
from .scoring import fields_of
from .station import Station
from .verdicts import Verdict

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64  # each may hold a whole request in memory
_NO_FORM = "Send the image file itself as the body, and not in a form: curl --data-binary @FILE."


def application(station: Station, max_bytes: int) -> Starlette:
    # One photo at a time, with all cores. On a thread, so that the health check answers meanwhile.
    worker = ThreadPoolExecutor(1)

    def judge(content: bytes) -> Verdict:
        return station.judge(Snapshot("a posted photo", lambda: decode(io.BytesIO(content))))

    async def score(request: Request) -> Response:
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            return JSONResponse({"outlier": True, "error": _NO_FORM}, 415)
        try:
            content = await request.body()
        except ClientDisconnect:
            return Response(status_code=400)
        verdict = await asyncio.wrap_future(worker.submit(judge, content))
        return JSONResponse(fields_of(verdict), 422 if verdict.error else 200)

    async def health(request: Request) -> Response:
        facts = {"status": "ok", "version": __version__, "fitted": station.detector.spec.fitted}
        rule = {"false_alarm_rate": station.rate, "threshold": station.threshold}
        return JSONResponse(facts | rule | {"drift": station.drift})

    routes = [Route("/score", score, methods=["POST"]), Route("/health", health)]
    return Starlette(routes=routes, max_body_size=max_bytes)


def serve(station: Station, host: str, port: int, max_bytes: int) -> None:
    """Until Ctrl-C or SIGTERM."""
    if host not in ("127.0.0.1", "::1", "localhost"):
        log.warning(f"There is no login: whoever can reach {host} can have photos scored.")
    app = application(station, max_bytes)
    uvicorn.run(app, host=host, port=port, access_log=False, limit_concurrency=MAX_CONNECTIONS)
