"""Chat, completions and embeddings, which an engine speaks as they are."""

from collections.abc import Sequence

from appliance.gateway.dialects.base import Dialect, Intake, Opening, Whole
from appliance.protocol.chunks import AnyChoice, ChatChoice, with_both_lists
from appliance.protocol.embeddings import embeddings_answer
from appliance.protocol.envelope import DONE, Envelope, event
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.requests import Request, parse_request
from appliance.protocol.usage import Billed


class OpenAiDialect(Dialect):
    def __init__(self, endpoint: Endpoint) -> None:
        self.path = endpoint.value
        self._endpoint = endpoint
        self._stream = self._tells_usage = False

    async def read(self, intake: Intake) -> Request:
        request = await intake.work(
            lambda: parse_request(self._endpoint, intake.body, intake.rules)
        )
        self._stream = request.stream
        self._tells_usage = request.include_usage or intake.holder.tenant.always_usage
        return request

    def begin(self, opening: Opening) -> None:
        self._model = opening.model
        self._envelope = Envelope(
            self._endpoint, opening.request_id, opening.model, opening.created, stream=self._stream
        )

    def frames(self, choices: Sequence[AnyChoice]) -> bytes:
        for choice in choices:
            if type(choice) is ChatChoice:
                choice.delta.reasoning_content = choice.delta.reasoning
                if choice.logprobs is not None:
                    choice.logprobs = with_both_lists(choice.logprobs)
        frame = self._envelope.frame
        return frame(choices) if len(choices) == 1 else b"".join([frame((c,)) for c in choices])

    def text_template(self) -> bytes:
        return self._envelope.text_template()

    def last_frames(self, billed: Billed) -> bytes:
        if not self._tells_usage:
            return DONE
        return event(self._envelope.with_usage((), billed.as_chat_usage())) + DONE

    def whole(self, whole: Whole, billed: Billed) -> bytes:
        if self._endpoint is Endpoint.EMBED:
            return embeddings_answer(self._model, whole, billed)
        return self._envelope.with_usage(whole, billed.as_chat_usage())
