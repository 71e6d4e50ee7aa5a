"""Addresses and ports to listen on."""

import socket
from http.client import HTTPConnection, HTTPException

import psutil

from copt.errors import InputError

LOCALHOST = "127.0.0.1"
EVERYWHERE = "0.0.0.0"


def is_loopback(host: str | None) -> bool:
    return host in (LOCALHOST, "localhost")


def own_address(host: str) -> str:
    """The IPv4 address at which others reach a server that listens on `host`."""
    if host != EVERYWHERE:
        return socket.gethostbyname(host)
    addresses = (
        entry.address for card in psutil.net_if_addrs().values() for entry in card if entry.family == socket.AF_INET
    )
    return next((address for address in addresses if not address.startswith("127.")), LOCALHOST)


def usable_port(host: str, port: int, option: str) -> int:
    """`port` if it is free, or for 0 one that is. `option` is the flag that sets it."""
    try:
        with socket.create_server((host, port)) as listener:
            return listener.getsockname()[1]
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error}. Change {option} (0 picks one) or --host.") from None


def preferred_port(host: str, port: int, option: str) -> int:
    """`port` if it is free, else any that is. On macOS the system itself listens on MLflow's usual one."""
    try:
        return usable_port(host, port, option)
    except InputError:
        return usable_port(host, 0, option)


def answers(host: str, port: int, path: str) -> bool:
    """Whether our own server replies 200. No proxy is asked."""
    connection = HTTPConnection(host, port, timeout=5)
    try:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
