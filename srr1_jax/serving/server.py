"""The listening socket, and the HTTP server on it."""

import socket
from contextlib import closing

import jax
import uvicorn

from srr1_jax.errors import UserError
from srr1_jax.policy import Policy
from srr1_jax.serving.access import key_for
from srr1_jax.serving.app import make_app
from srr1_jax.serving.batcher import Batcher
from srr1_jax.system.progress import say

SECONDS_TO_FINISH = 30  # for the requests that are under way when the server is told to stop


class Server:
    """Making one takes the address, so that a wrong one is refused before any weights load."""

    def __init__(self, host: str, port: int) -> None:
        self._key, is_v6 = key_for(host), ":" in host
        try:
            self._socket = socket.create_server(
                (host, port), family=socket.AF_INET6 if is_v6 else socket.AF_INET
            )
        except (OSError, OverflowError) as error:
            raise UserError(f"cannot listen on {host}, port {port}: {error}") from None
        self.url = f"http://{f'[{host}]' if is_v6 else host}:{self._socket.getsockname()[1]}/v1"

    def run(self, policy: Policy, name: str, waiting: int) -> None:
        """Answer until a signal comes, or until `stop`."""
        if jax.process_count() > 1:
            raise UserError("serve runs on one host; start one for each, without the mesh's settings")
        say("Loading the weights and compiling.")
        self.batcher = Batcher(policy, waiting)
        with closing(self.batcher):
            app = make_app(policy, self.batcher, name, self._key)
            settings = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=SECONDS_TO_FINISH)
            self._server = uvicorn.Server(settings)
            say(f"Serving {name} at {self.url}" + ", to those who have the key" * bool(self._key))
            self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True

    def close(self) -> None:
        self._socket.close()
