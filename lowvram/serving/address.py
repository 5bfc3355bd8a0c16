"""The server's socket. It is taken before the model loads, so that a wrong address is refused at once."""

import ipaddress
import socket
import sys

from lowvram.errors import OptionError


def bind(host: str, port: int, key: str | None, open_to_all: bool) -> socket.socket:
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise OptionError("The API key must be printable ASCII, not empty, with no space at either end.")
    if key and open_to_all:
        raise OptionError("Both an API key and --no-api-key are given. Leave one out.")
    try:
        found = socket.getaddrinfo(host.strip("[]") or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"--host {host} is no address or known name: {error}.") from error
    family, kind, protocol, _, address = min(found, key=lambda one: one[0])  # IPv4, where there are both
    if not (key or open_to_all or ipaddress.ip_address(address[0]).is_loopback):
        raise OptionError(
            f"--host {host} lets other machines use the model. Pass --api-key, or --no-api-key to let anyone in."
        )
    listener = socket.socket(family, kind, protocol)
    try:
        if sys.platform != "win32":  # where it would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise OptionError(
            f"Port {port} of {host} cannot be used: {error.strerror}. Pass another --port or --host."
        ) from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
