"""A loopback TCP proxy that simulates a slow or silent network."""

import asyncio
import threading
from contextlib import closing, contextmanager, suppress

_BLOCK_BYTES = 4096


class TcpProxy:
    """Forwards connections to a Unix socket. Its attributes may be set from any thread."""

    def __init__(self, socket_path):
        self.address = None
        self._is_forwarding = True
        self.bytes_per_second = float("inf")
        self._socket_path = socket_path
        self._writers = []
        self._dropped_writers = []

    @contextmanager
    def pause_forwarding(self):
        """Accept connections, but forward no data in either direction until the block exits."""
        self._is_forwarding = False
        try:
            yield
        finally:
            self._is_forwarding = True

    def drop_open_connections(self):
        """Stop forwarding on the open connections only, as a NAT that lost its table does."""
        self._dropped_writers = list(self._writers)

    async def forward_connection(self, client_reader, client_writer):
        with closing(client_writer), suppress(OSError, asyncio.CancelledError):
            daemon_reader, daemon_writer = await asyncio.open_unix_connection(self._socket_path)
            self._writers += [client_writer, daemon_writer]
            await asyncio.gather(
                self._copy_stream(client_reader, daemon_writer),
                self._copy_stream(daemon_reader, client_writer),
            )

    async def _copy_stream(self, reader, writer):
        with closing(writer), suppress(OSError):
            while True:
                block = await reader.read(_BLOCK_BYTES)
                await asyncio.sleep(len(block) / self.bytes_per_second)
                while not self._is_forwarding or writer in self._dropped_writers:
                    await asyncio.sleep(0.05)
                if not block:
                    return
                writer.write(block)
                await writer.drain()


@contextmanager
def run_tcp_proxy(target):
    """Yield a running `TcpProxy` for the daemon at `target`, a `unix:PATH` address."""
    proxy = TcpProxy(target.removeprefix("unix:"))
    started, stopped = threading.Event(), threading.Event()

    async def serve_until_stopped():
        server = await asyncio.start_server(proxy.forward_connection, "127.0.0.1", 0)
        with closing(server):
            proxy.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
            started.set()
            await asyncio.to_thread(stopped.wait)

    thread = threading.Thread(target=asyncio.run, args=(serve_until_stopped(),))
    thread.start()
    try:
        started.wait()
        yield proxy
    finally:
        stopped.set()
        thread.join()
