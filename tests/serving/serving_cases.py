"""A real server on loopback, in a thread of the test's process."""

import threading
import time
from contextlib import closing, contextmanager

import openai

from srr1_jax.serving.server import Server


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(policy, waiting=64):
    """The server, with the official client as `client`."""
    with closing(Server("127.0.0.1", 0)) as server:
        thread = threading.Thread(target=server.run, args=(policy, "tiny", waiting))
        thread.start()
        try:
            wait_until(lambda: hasattr(server, "_server") or not thread.is_alive(), 200)
            with openai.OpenAI(base_url=server.url, api_key="sesame", max_retries=0, timeout=60) as client:
                server.client = client
                yield server
        finally:
            server.stop()
            thread.join()


def ask(server, question, **options):
    messages = [{"role": "user", "content": question}]
    return server.client.chat.completions.create(model="tiny", messages=messages, **options)
