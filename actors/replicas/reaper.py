"""Ray Serve's applications outlive whoever made them. This removes ours, even after `kill -9`."""

import contextlib
import logging
from typing import Any

import ray
from ray.exceptions import RayError


class ServeAppReaper:
    def watch(self, life: list[Any], application: str) -> None:
        """`life` holds a call that ends only as the command does."""
        with contextlib.suppress(RayError):
            ray.get(life)
        try:
            from ray import serve

            logging.getLogger("ray.serve").disabled = True
            serve.delete(application)
            status = serve.status()
            if not (status.applications or status.proxies):
                serve.shutdown()
        finally:
            ray.actor.exit_actor()
