"""Removes our Ray Serve application when the command ends, even by `kill -9`.

It has its own module so that it starts without importing torch.
"""

import contextlib
import logging

import ray
from ray.exceptions import RayError

from actors.rpc import RemoteCall


class ServeAppReaper:
    """A detached actor, as Serve's applications outlive the process that made them."""

    def delete_after(self, lifetime: RemoteCall[None], app_name: str) -> None:
        """Delete the application once the call has ended in any way, and then exit.

        Serve itself is shut down too, unless something else uses it.
        """
        with contextlib.suppress(RayError):
            lifetime.result()
        try:
            from ray import serve

            logging.getLogger("ray.serve").disabled = True
            serve.delete(app_name)
            status = serve.status()
            if not (status.applications or status.proxies):
                serve.shutdown()
        finally:
            ray.actor.exit_actor()
