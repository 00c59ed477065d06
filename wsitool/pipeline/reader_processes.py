"""Processes that read tiles for a GPU, because the GIL makes reader threads too slow.

A process returns only the tiles that it could decode. The parent reads the other tiles, so that
damage is counted and reported in one process.
"""

import logging
import os
import pickle
import socket
import subprocess
import sys
import uuid
import weakref
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsitool.pipeline.tile_reader import TileReader, TileReadSpec
from wsitool.slides import level
from wsitool.slides.level import Pixels
from wsitool.slides.slide import Slide
from wsitool.tissue.grid import TileGrid
from wsitool.utils.parallel import map_with_prefetch

log = logging.getLogger(__name__)

MIN_PROCESSES, MAX_PROCESSES = 4, 16  # --workers may exceed the maximum
MIN_TILES = 512  # with fewer tiles, opening the slide in each process outweighs the speedup
MAX_BLOCK_SIZE = 2048  # pixels; a larger block of the file would be decoded by several processes
CHUNK_WIDTH = 6  # tiles per side of one request's square; adjacent tiles share the file's blocks
BLOCK_CACHE_BYTES = 32 << 20  # per-process cache of decoded blocks, large enough for one request


def should_use_reader_processes(reader: TileReader) -> bool:
    block_size = reader.slide.pyramid.levels[reader.spec.level].block_size
    return len(reader.grid.coordinates) >= MIN_TILES and max(block_size) <= MAX_BLOCK_SIZE


def get_read_order(grid: TileGrid) -> NDArray[np.int64]:
    """Return the tile indices ordered by strip of CHUNK_WIDTH rows, then by column."""
    x, y = grid.coordinates.T
    rows = np.unique(y, return_inverse=True)[1]
    return np.lexsort((y, x, rows // CHUNK_WIDTH))


class _ReadRequest(NamedTuple):
    session_id: str  # a new value makes the process reopen the file
    path: Path
    spec: TileReadSpec
    coordinates: list[list[int]]  # (x, y) in level-0 pixels

    def allocate_response(self) -> tuple[NDArray[np.bool_], Pixels]:
        """Return buffers for the n tiles: a success flag, bool [n], and pixels [n, h, w, 3]."""
        count, size = len(self.coordinates), self.spec.output_size
        return np.zeros(count, bool), np.empty((count, size, size, 3), np.uint8)


class ReaderProcessPool:
    """A pool of reader processes, which exit if it is garbage-collected or their parent dies."""

    def __init__(self, process_count: int) -> None:
        self._process_count, self._has_warned = process_count, False
        self._is_verified: bool | None = None  # None until a tile has been compared
        self._idle_connections: SimpleQueue[socket.socket] = SimpleQueue()
        for _ in range(process_count):
            connection, process = _start_process()
            weakref.finalize(self, _stop_process, connection, process)
            self._idle_connections.put(connection)

    def read_tiles(self, reader: TileReader, order: NDArray[np.int64]) -> Generator[Pixels]:
        """Yield `reader(index)` for each index in `order`."""
        request_template = _ReadRequest(
            uuid.uuid4().hex, reader.slide.path.absolute(), reader.spec, []
        )
        coordinates, chunk_size = reader.grid.coordinates, CHUNK_WIDTH**2
        if self._is_verified is None:
            self._verify_tile(
                request_template._replace(coordinates=coordinates[:1].tolist()), reader
            )

        def read_chunk(start: int) -> Pixels:
            indices = order[start : start + chunk_size]
            request = request_template._replace(coordinates=coordinates[indices].tolist())
            was_read, pixels = self._send_request(request)
            for position in np.flatnonzero(~was_read):
                pixels[position] = reader(indices[position])
            return pixels

        starts = range(0, len(order), chunk_size)
        with closing(map_with_prefetch(read_chunk, starts, self._process_count)) as chunks:
            for pixels in chunks:
                yield from pixels

    def _verify_tile(self, request: _ReadRequest, reader: TileReader) -> None:
        """Set `_is_verified` to whether a reader process and `reader` decode tile 0 identically.

        The pixels can differ if the two processes have loaded different image libraries.
        """
        (was_read,), (pixels,) = self._send_request(request)
        if was_read:
            self._is_verified = np.array_equal(pixels, reader(0))
            if not self._is_verified:
                log.warning("the reader processes decode tiles differently; using threads instead")

    def _send_request(self, request: _ReadRequest) -> tuple[NDArray[np.bool_], Pixels]:
        if self._is_verified is False:
            return request.allocate_response()
        connection, response = self._idle_connections.get(), request.allocate_response()
        try:
            connection.sendall(pickle.dumps(request))
            for array in response:
                _receive_array(connection, array)
        except OSError:
            connection.close()
            if not self._has_warned:
                self._has_warned = True
                log.warning("a process that reads tiles has ended; continuing without it")
            return request.allocate_response()
        finally:
            self._idle_connections.put(connection)
        return response


def _start_process() -> tuple[socket.socket, subprocess.Popen[bytes]]:
    parent_socket, child_socket = socket.socketpair()
    parent_socket.setblocking(True)  # overrides any socket.setdefaulttimeout of the host program
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()"]
    with child_socket:
        child_socket.setblocking(True)
        # With its own process group, the child does not receive Ctrl-C.
        return parent_socket, subprocess.Popen(
            command,
            stdin=child_socket.fileno(),
            stdout=subprocess.DEVNULL,
            env=os.environ | environment,
            process_group=0,
        )


def _stop_process(connection: socket.socket, process: subprocess.Popen[bytes]) -> None:
    connection.close()
    process.kill()
    process.wait()


def _receive_array(connection: socket.socket, array: NDArray[Any]) -> None:
    """Fill `array` from `connection`. With MSG_WAITALL, one GIL-free call usually suffices."""
    remaining = array.data.cast("B")
    while remaining:
        if not (count := connection.recv_into(remaining, 0, socket.MSG_WAITALL)):
            raise ConnectionError
        remaining = remaining[count:]


def main() -> None:
    """Run a reader process: serve requests on file descriptor 0 until the parent closes it."""
    level.MAX_CACHE_BYTES, session_id, slide = BLOCK_CACHE_BYTES, None, None
    with (
        socket.socket(fileno=0) as connection,
        connection.makefile("rb") as requests,
        suppress(EOFError, OSError),
    ):
        while True:
            request: _ReadRequest = pickle.load(requests)
            was_read, pixels = request.allocate_response()
            for index, (x, y) in enumerate(request.coordinates):
                with suppress(Exception):  # the parent reads this tile again, and reports the error
                    if slide is None or session_id != request.session_id:
                        if slide:
                            slide.close()
                        slide, session_id = Slide(request.path), request.session_id
                    pixels[index], was_read[index] = request.spec.read_tile(slide, x, y), True
            connection.sendall(was_read.data)
            connection.sendall(pixels.data)
