"""The way to the store for one task of one run, which can be held, cut, or made to expire keys."""

import asyncio
import re
import time
from types import SimpleNamespace

from tests.rig.proxy import Proxy


class Gate(Proxy):
    def __init__(self, target_port, host):
        self.host = host
        #: While it is set, connections from machines wait. Airflow's own pass.
        self.holding = False
        #: The addresses of the machines that have had to wait.
        self.held = set()
        #: How long the keys last that the store gives out. Its own minimum is 15 minutes.
        self.key_life_s = None
        self.expiries = {}
        super().__init__(target_port)

    async def _restore(self):
        self._flowing.set()
        if not self._server:
            self._server = await asyncio.start_server(self._accept, self.host, self.port)
            self.port = self._server.sockets[0].getsockname()[1]

    async def _link(self, client_reader, client_writer):
        try:
            while self.holding and (peer := client_writer.get_extra_info("peername")[0]) != self.host:
                self.held.add(peer)
                await asyncio.sleep(0.3)
            await super()._link(client_reader, client_writer)
        finally:
            client_writer.transport.abort()

    async def _receive(self, reader, in_flight):
        async def read(size):
            data = await reader.read(size)
            return self._with_short_keys(data) if self.key_life_s else data

        await super()._receive(SimpleNamespace(read=read), in_flight)

    def _with_short_keys(self, data):
        """Brings a new key's expiry forward, and swaps a spent key for one that the store refuses."""
        if issued := re.search(rb"<AccessKeyId>(\w+)<", data):
            self.expiries[issued[1]] = expiry = time.time() + self.key_life_s
            stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(expiry)).encode()
            return re.sub(rb"(?<=<Expiration>).{19}", stamp, data)
        for key, expiry in self.expiries.items():
            if expiry < time.time():
                data = data.replace(b"Credential=" + key, b"Credential=" + b"X" * len(key))
        return data
