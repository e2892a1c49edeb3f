"""Reads an engine's `/metrics` each second, at a fifth of what httpx would spend."""

import asyncio

import httptools

_REQUEST = b"GET /metrics HTTP/1.1\r\nhost: engine\r\n\r\n"
_MOST_BYTES = 16 * 2**20


class Scraper:
    """Keeps its connection between scrapes."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def scrape(self) -> tuple[int, bytes]:
        """The status and the body. Raises `OSError`."""
        streams, self._streams = self._streams, None
        if streams is not None and streams[0].at_eof():
            streams[1].close()
            streams = None
        reader, writer = streams or await asyncio.open_unix_connection(self._address, limit=2**18)
        try:
            writer.write(_REQUEST)
            answer = await _Answer().read(reader)
        except BaseException:
            writer.close()
            raise
        self.close()
        self._streams = reader, writer
        return answer

    def close(self) -> None:
        if self._streams is not None:
            self._streams[1].close()


class _Answer:
    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._complete = False

    def on_body(self, body: bytes) -> None:
        self._pieces.append(body)

    def on_message_complete(self) -> None:
        self._complete = True

    async def read(self, reader: asyncio.StreamReader) -> tuple[int, bytes]:
        parser, size = httptools.HttpResponseParser(self), 0
        while not self._complete:
            data = await reader.read(_MOST_BYTES)
            if not data or (size := size + len(data)) > _MOST_BYTES:
                raise ConnectionResetError
            try:
                parser.feed_data(data)
            except httptools.HttpParserError:
                raise ConnectionResetError from None
        return parser.get_status_code(), b"".join(self._pieces)
