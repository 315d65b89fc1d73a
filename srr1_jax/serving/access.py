"""Who may ask: this machine's own programs or, with a key, anyone who has it."""

import hmac
import ipaddress
import os
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

from srr1_jax.errors import UserError

KEY = "SRR1_API_KEY"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def key_for(host: str) -> str:
    """The key that clients must send; nothing if none is set and `host` needs none."""
    if not (key := os.environ.get(KEY, "").strip()) and not is_loopback(host):
        raise UserError(f"other machines could reach {host or 'that address'}, so set a key in {KEY}")
    return key


def check_access(request: Request, key: str) -> None:
    if key:
        scheme, _, sent = request.headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and hmac.compare_digest(sent.strip().encode(), key.encode())):
            raise HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})
        return
    # A web page can point a name of its own at this machine, and would then read the documents.
    try:
        host = urlsplit("//" + request.headers.get("host", "")).hostname or ""
    except ValueError:
        host = ""
    if not is_loopback(host):
        raise HTTPException(403, f"without {KEY}, the server answers only to localhost")
