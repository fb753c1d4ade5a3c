"""Serves an engine over HTTP."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from conf.keys import Keyring
from conf.schema import ApiConfig
from serving.api.admin.routes import Admin
from serving.api.admin.shared_state import SharedState
from serving.api.app import create_app
from serving.api.auth import AccessControl
from serving.api.engine_client import EngineClient
from serving.api.http.runner import run_app
from serving.api.intake.intake import Intake
from serving.api.intake.routes import intake_router
from serving.api.served_model import ServedModel


@asynccontextmanager
async def serve_http(
    engine: EngineClient,
    model: ServedModel,
    listener: socket.socket,
    config: ApiConfig,
    keys: Keyring | None,
    intake: Intake | None = None,
    *,
    shared: SharedState | None = None,
) -> AsyncIterator[None]:
    """Serve for the length of the block.

    Only a tap's learner, on its Unix socket, has `intake`, and only a front end has `shared`.
    """
    access = AccessControl(config, keys)
    admin = Admin(engine, model.name, access, shared)
    app = create_app(engine, model, access, admin)
    if intake:
        app.include_router(intake_router(intake, model))
    end_requests = partial(engine.fail_all, "the server is shutting down")
    periodic_work = asyncio.create_task(admin.shared.run(admin.metrics))
    try:
        async with run_app(app, listener, config, after_drain=end_requests):
            yield
    finally:
        periodic_work.cancel()
