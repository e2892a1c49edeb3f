"""Takes a multipart upload to disk. Its content is encrypted as it arrives, and never spooled."""

import asyncio
from contextlib import closing, suppress
from pathlib import Path

import msgspec
from multipart import (  # type: ignore[import-untyped]
    MultipartError,
    MultipartSegment,
    PushMultipartParser,
    parse_options_header,
)

from appliance import clock
from appliance.batches import files
from appliance.batches.file_keys import ensure_key
from appliance.batches.sealing import PIECE_BYTES, FileKey, SealedWriter
from appliance.gateway.batches.calls import Call, ExpiresAfter
from appliance.gateway.batches.shapes import Body, file_body
from appliance.protocol.errors import ApiError, Fault, api_error, quoted
from appliance.store.database import Store

# Of all that is in the form besides the file's content.
_FORM_BYTES = 64 * 1024
_LONGEST_NAME = 255
_FIELDS = ("file", "purpose", "expires_after[anchor]", "expires_after[seconds]")
_NOT_A_FORM = Fault(
    "invalid_value", "The body must be whole multipart/form-data, with 'file' and 'purpose'."
)
_NO_ROOM = Fault(
    "store_unavailable", "The server cannot store files just now. Try again later.", retry_after=60
)


class _Form:
    def __init__(self, content_type: str) -> None:
        kind, options = parse_options_header(content_type)
        if kind != "multipart/form-data" or not options.get("boundary"):
            raise ApiError(_NOT_A_FORM)
        self._boundary = options["boundary"]
        self._parser: PushMultipartParser | None = None
        self._field = self.filename = ""
        self._fields: dict[str, bytes] = {}
        self._other_bytes = 0

    def feed(self, piece: bytes) -> bytes:
        """The file's content that is in this piece. An empty piece is the end."""
        content = []
        try:
            self._parser = self._parser or PushMultipartParser(self._boundary)
            for event in self._parser.parse(piece):
                if isinstance(event, MultipartSegment):
                    self._begin(event)
                elif event and self._field == "file":
                    content.append(event)
                elif event:
                    self._fields[self._field] += event
        except MultipartError:
            raise ApiError(_NOT_A_FORM) from None
        self._other_bytes += len(piece) - sum(map(len, content))
        if self._other_bytes > _FORM_BYTES:
            raise ApiError(_NOT_A_FORM)
        return b"".join(content)

    def seconds_to_keep(self) -> int | None:
        """Checks the whole form, whose fields may come in any order."""
        if "file" not in self._fields:
            raise api_error("invalid_value", "The form has no 'file'.", "file")
        if self._fields.get("purpose") != b"batch":
            message = "'purpose' must be 'batch': files are kept here for nothing else."
            raise api_error("invalid_value", message, "purpose")
        anchor, seconds = (self._fields.get(name, b"").decode("latin-1") for name in _FIELDS[2:])
        if not (anchor or seconds):
            return None
        try:
            given = {"anchor": anchor, "seconds": seconds}
            return msgspec.convert(given, ExpiresAfter, strict=False).seconds
        except msgspec.ValidationError:
            message = "'expires_after' needs the anchor 'created_at', and 3600 to 2592000 seconds."
            raise api_error("invalid_value", message, "expires_after") from None

    def _begin(self, segment: MultipartSegment) -> None:
        name = self._field = segment.name or ""
        if name not in _FIELDS:
            raise api_error("unknown_field", f"{quoted(name)} is not a field of this form.")
        if name in self._fields:
            raise api_error("invalid_value", f"The form has '{name}' twice.", name)
        self._fields[name] = b""
        if name == "file":
            self.filename = (segment.filename or "upload")[:_LONGEST_NAME]


async def take_upload(call: Call) -> Body:
    try:
        call.require_access()
        return await _store(call, _Form(call.request.headers.get("content-type", "")))
    except ApiError as error:
        if error.fault.code != "body_timeout":
            await call.drain(2 * call.rules.max_file_bytes)
        raise


async def _store(call: Call, form: _Form) -> Body:
    rules, folder = call.rules, call.worker.home.batch_files
    # The length of a gzip body says nothing of its content's.
    stated = 0 if "content-encoding" in call.request.headers else call.request.content_length
    if stated and stated > rules.max_file_bytes + _FORM_BYTES:
        raise _too_large(rules.max_file_bytes)
    most = min(stated or rules.max_file_bytes, rules.max_file_bytes)

    def begin(store: Store) -> tuple[FileKey, str, int]:
        folder.mkdir(mode=0o700, exist_ok=True)
        if not files.disk_has_room(folder, rules, most):
            raise ApiError(_NO_ROOM)
        key = ensure_key(store, call.worker.master_secret, call.tenant_id)
        return key, *files.begin_upload(store, rules, call.tenant_id, most, clock.now())

    key, file_id, reserved = await call.write(begin)
    try:
        size = await _receive(call, form, key, folder / file_id, reserved)
        now = clock.now()
        file = files.File(
            id=file_id,
            purpose="batch",
            bytes=size,
            sealed_name=key.seal(f"{file_id}|name", form.filename.encode(errors="replace")),
            created_at=now,
            expires_at=files.expiry(rules, now, form.seconds_to_keep()),
        )
        await call.write(lambda store: files.keep_file(store, call.tenant_id, file))
    except Exception:
        await asyncio.to_thread((folder / file_id).unlink, missing_ok=True)
        with suppress(ApiError):
            await call.write(lambda store: files.abandon_upload(store, file_id))
        raise
    return file_body(key, file)


async def _receive(call: Call, form: _Form, key: FileKey, path: Path, reserved: int) -> int:
    try:
        with closing(await asyncio.to_thread(key.write, path)) as writer:
            async with asyncio.timeout(call.rules.upload_seconds):
                await _copy(call, form, writer, reserved)
            await asyncio.to_thread(writer.finish)
            return writer.size
    except TimeoutError:
        message = f"The file did not arrive within {call.rules.upload_seconds:g} s."
        raise api_error("body_timeout", message) from None
    except OSError:
        raise ApiError(_NO_ROOM) from None


async def _copy(call: Call, form: _Form, writer: SealedWriter, reserved: int) -> None:
    held = bytearray()
    async for piece in call.body():
        held += form.feed(piece) if piece else b""
        if (size := writer.size + len(held)) > call.rules.max_file_bytes:
            raise _too_large(call.rules.max_file_bytes)
        if size > reserved:
            raise files.over_quota(call.rules)
        if len(held) >= PIECE_BYTES:
            await asyncio.to_thread(writer.write, bytes(held))
            held.clear()
    await asyncio.to_thread(writer.write, bytes(held) + form.feed(b""))


def _too_large(most: int) -> ApiError:
    return api_error("body_too_large", f"A file may have {most:,} bytes. Split it.", "file")
