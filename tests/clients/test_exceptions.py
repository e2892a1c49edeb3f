"""The exception that each of our error codes raises in each library.

Few codes can be had from a box at will, so a stub serves what each dialect makes of the code that
is sent as the API key. `test_libraries.py` checks a sample against a box.
"""

import asyncio
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from appliance.gateway.dialects.anthropic import MessagesDialect
from appliance.gateway.dialects.openai import OpenAiDialect
from appliance.gateway.dialects.remembering import Memories
from appliance.gateway.dialects.responses import ResponsesDialect
from appliance.gateway.errands import CapturedReply
from appliance.host.response_tuning import ResponseSettings
from appliance.protocol.errors import KINDS, Fault
from appliance.protocol.field_policy import Endpoint

DIALECTS = {
    "/v1/chat/completions": lambda: OpenAiDialect(Endpoint.CHAT),
    "/v1/responses": lambda: ResponsesDialect(Memories(Path(), ResponseSettings()), 0),
    "/v1/messages": lambda: MessagesDialect(None),
}
BY_STATUS = {
    400: "BadRequestError",
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    409: "ConflictError",
    429: "RateLimitError",
    **dict.fromkeys([500, 502, 503, 504], "InternalServerError"),
}
ANTHROPIC_S_OWN = {
    402: "PaymentRequiredError",
    408: "RequestTimeoutError",
    413: "ContentTooLargeError",
    499: "ClientClosedRequestError",
    503: "ServiceUnavailableError",
    504: "GatewayTimeoutError",
}


class Refuser(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        code = self.headers["x-api-key"] or self.headers["authorization"].split()[1]
        reply = CapturedReply(b"")
        asyncio.run(DIALECTS[self.path]().fail(reply, Fault(code, "Why, in words.")))
        self.send_response(reply.status)
        for name, value in [*reply.headers, (b"content-type", b"application/json")]:
            self.send_header(name.decode(), value.decode())
        self.end_headers()
        self.wfile.write(reply.body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def refuser():
    with ThreadingHTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_each_code_raises_the_exception_of_its_status(refuser, client, request):
    library = request.node.callspec.params["client"].partition("-")[0]
    names = BY_STATUS | (ANTHROPIC_S_OWN if library == "anthropic" else {})
    otherwise = "APIError" if library == "js" else "APIStatusError"
    for code, kind in KINDS.items():
        outcome = client.library.call(refuser, code, client.route.name, client.body("m"), "whole")
        expected = (names.get(kind.status, otherwise), kind.status, code)
        assert (outcome.raised, outcome.status, outcome.code) == expected
        assert "Why, in words." in outcome.message
