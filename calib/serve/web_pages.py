"""Tells a web page's request from a robot's.

Any page that is open in a browser can reach a server on that machine. The browser then names the
page in `Origin`. A page may also have its own name resolve to the server's address (DNS
rebinding), which makes `Origin` agree with `Host`, and leaves that name in both.
"""

import ipaddress
import re
import socket

from calib.serve.settings import ServeSettings

_PORT = re.compile(r":[0-9]*$")


def sign_of_a_page(
    origin: str | None, host: str | None, settings: ServeSettings, *, has_key: bool, is_local: bool
) -> str | None:
    """Why a request with these headers is refused, if it is. `is_local` is for loopback."""
    # websocket-client gives the server's own address as its origin, and no page is served there.
    if origin is not None and origin.partition("://")[2].lower() != (host or "\0").lower():
        return "Requests from web pages are refused. Send this one without an Origin header."
    # A page does not know the key. Across a network, robots use names that cannot be foreseen.
    could_be_rebound = not has_key and (is_local or origin is not None)
    if could_be_rebound and host is not None and not _is_own(host, settings):
        return (
            "The Host header has a name that is not this server's, as a web page's would. Connect "
            "by address, or start the server with 'allowed_hosts=[NAME]'."
        )
    return None


def _is_own(host: str, settings: ServeSettings) -> bool:
    name = _PORT.sub("", host).strip("[]").removesuffix(".").lower()
    own = ("localhost", socket.gethostname(), settings.host, *(settings.allowed_hosts or ()))
    try:
        ipaddress.ip_address(name)  # An address cannot be made to stand for another.
    except ValueError:
        return name in map(str.lower, own)
    return True
