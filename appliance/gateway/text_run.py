"""Carries the midst of a chat's answer, where each frame is only more text.

With a thousand streams, each object that a frame touches has left the CPU's cache since the last
one, and that is most of its cost. So this one object reads, words and writes, and keeps the counts
to itself until they are asked for. In a lane, it leaves even that to the compiled beat.
"""

import os
from typing import Protocol

import msgspec

from appliance.gateway import patterns
from appliance.gateway.dialects.base import Dialect
from appliance.gateway.engine_client import EngineConnection
from appliance.gateway.reply import Direct
from appliance.protocol.chunks import ChatChoice, Delta
from appliance.protocol.plain_text import read_plain

# For the streams whose frames fit no pattern.
_PATTERN_TRIES = 8
_encode = msgspec.json.Encoder().encode


class Owner(Protocol):
    """The relay, which carries every other frame."""

    is_plain: bool
    joins_frames: bool

    def note_text(self, prompt_tokens: int, output: int, at: float, frames: bytes | None) -> None:
        """None: they have been sent."""

    def give_up(self, error: Exception) -> None: ...


class TextRun:
    __slots__ = (
        "_at",
        "_chunk",
        "_connection",
        "_dialect",
        "_direct",
        "_output",
        "_owner",
        "_patterns_prompt_tokens",
        "_prompt_tokens",
        "_socket",
        "_template",
        "_tries",
        "pattern",
    )

    def __init__(
        self, owner: Owner, connection: EngineConnection, dialect: Dialect, direct: Direct | None
    ) -> None:
        self._owner = owner
        self._connection = connection
        self._dialect = dialect
        self._direct = direct
        self._template: bytes | None = None
        self._chunk = b""
        # Our own copy, so that its number can never come to mean another client's.
        self._socket: int | None = None
        # Of the last frame, until the owner has heard of it.
        self._at: float | None = None
        self._prompt_tokens = self._patterns_prompt_tokens = self._output = 0
        self.pattern: patterns.compiled.Pattern | None = None
        self._tries = _PATTERN_TRIES

    def resume(self) -> bool:
        """Whether it can take the next read. Nothing else may write to the client until `pause`."""
        if not self._owner.is_plain:
            return False
        self._template = self._dialect.text_template()
        if self._direct is not None:
            self._socket = self._direct.lend_socket()
        return True

    def pause(self) -> None:
        self.catch_up()
        self._forget_pattern()
        socket, self._socket = self._socket, None
        if socket is not None:
            os.close(socket)

    def catch_up(self) -> None:
        self._hear_pattern()
        at, self._at = self._at, None
        if at is not None:
            self._owner.note_text(self._prompt_tokens, self._output, at, None)

    def leave_lane(self) -> None:
        self._connection.leave_lane()

    def on_read(self, data: bytes, now: float) -> "TextRun | None":
        self._hear_pattern()
        if not (batch := read_plain(data)):
            self._connection.on_read(data, now)
            return None
        last, template = batch[-1], self._template
        try:
            if template is not None and len(batch) == 1:
                frames = template % _encode(last.choices[0].delta.content)
            else:
                frames = self._word([chunk.choices[0].delta.content for chunk in batch])
        except Exception as error:
            self._owner.give_up(error)
            return None
        usage = last.usage
        if self._socket is None or not frames:
            self.catch_up()
            self._owner.note_text(usage.prompt_tokens, usage.completion_tokens, now, frames)
            return None
        self._at, self._prompt_tokens = now, usage.prompt_tokens
        self._output = usage.completion_tokens
        self._chunk = b"%x\r\n%b\r\n" % (len(frames), frames)
        if self._tries and template and self.pattern is None and self._connection.lane:
            self._patterns_prompt_tokens = batch[0].usage.prompt_tokens
            self.pattern = patterns.learn(data, self._socket, template)
            self._tries -= self.pattern is None
            self._connection.tell_lane()
        return self

    def write(self) -> None:
        assert self._socket is not None
        chunk, self._chunk = self._chunk, b""
        try:
            sent = os.write(self._socket, chunk)
        except OSError:
            sent = 0
        if sent < len(chunk):
            self.send_rest(chunk[sent:])

    def send_rest(self, rest: bytes) -> None:
        assert self._direct is not None
        self._direct.send_rest(rest)
        self._connection.leave_shortcut()

    def _hear_pattern(self) -> None:
        if (pattern := self.pattern) is not None and pattern.heard_at:
            self._at, self._output, pattern.heard_at = pattern.heard_at, pattern.output, 0
            self._prompt_tokens = self._patterns_prompt_tokens

    def _forget_pattern(self) -> None:
        pattern, self.pattern = self.pattern, None
        if pattern is not None:
            pattern.socket = -1

    def _word(self, texts: list[str]) -> bytes:
        texts = ["".join(texts)] if self._owner.joins_frames else texts
        if (template := self._template) is not None:
            return b"".join([template % _encode(text) for text in texts])
        return b"".join([self._dialect.frames([ChatChoice(0, Delta(content=t))]) for t in texts])
