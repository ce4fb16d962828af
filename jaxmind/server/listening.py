"""Claims the server's address first, so that a port in use is found before the model loads."""

import errno
import ipaddress
import logging
import socket

from jaxmind.server.settings import ServerSettings

logger = logging.getLogger(__name__)


def listen(settings: ServerSettings) -> socket.socket:
    """Bind and also listen, since two servers that had only bound could share the port."""
    host, port = settings.host, settings.port
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # A TypeError is for a name that cannot be encoded.
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise OSError(f"port {port} of {host} is in use: choose another with --port") from None
        raise OSError(f"cannot listen on port {port} of {host}: {error}") from None
    # Connections inherit this. Without it, a token waits for the last one to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not settings.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning("Anyone who can reach %s may use this server: set --api-key", host)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
