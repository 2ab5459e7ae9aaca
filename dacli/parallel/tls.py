"""A workaround for https://github.com/python/cpython/issues/148594, in the scheduler and in each worker.

A failed write leaves its error in OpenSSL's queue, which all sockets of a thread share. The next read from a
healthy socket then raises that error, so that one lost worker would disconnect others, or the client.
"""

import ssl
from contextlib import suppress
from typing import Any

from distributed import Security


class _ErrorClearingSocket(ssl.SSLSocket):
    def close(self) -> None:
        """Clear the queue too. Tornado closes a socket as soon as it fails."""
        with suppress(ssl.SSLError):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("")  # Fails, and calls ERR_clear_error.
        super().close()


class ErrorClearingSecurity(Security):  # type: ignore[misc]
    """Applies the workaround to Dask's own connections, and to no other socket of the user's process."""

    def _get_tls_context(self, tls: Any, purpose: Any) -> Any:
        context = super()._get_tls_context(tls, purpose)
        context.sslsocket_class = _ErrorClearingSocket
        return context


def dask_setup(worker: object) -> None:
    """Apply the workaround to a batch job's Dask worker, which runs no user code. `--preload` calls it."""
    ssl.SSLContext.sslsocket_class = _ErrorClearingSocket
