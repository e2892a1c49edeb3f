"""Turns a request into sequences for the runner, or refuses it at the moment that vLLM would."""

import random
import secrets
import time
from typing import cast

import msgspec

from appliance.registry.counting import PromptCounter, TemplateRefused
from appliance.registry.manifest import Profile
from appliance.simulator.engine import requests
from appliance.simulator.engine.adapters import Adapters
from appliance.simulator.engine.answers import Answer, compose
from appliance.simulator.engine.batcher import Sequence
from appliance.simulator.engine.chat_frames import ChatFrames
from appliance.simulator.engine.completion_frames import CompletionFrames
from appliance.simulator.engine.embeddings import EmbeddingFrames, EmbeddingRequest, check_embedding
from appliance.simulator.engine.exchange import Exchange
from appliance.simulator.engine.frames import Choice, Frames
from appliance.simulator.engine.http import Connection, Request
from appliance.simulator.engine.images import take_images
from appliance.simulator.engine.refusals import LateRefusal, Refusal, malformed
from appliance.simulator.engine.requests import ChatRequest, CompletionRequest, Sampling
from appliance.simulator.engine.runner import Runner
from appliance.simulator.vocabulary import decode


class Generator:
    def __init__(
        self,
        model: str,
        profile: Profile,
        counter: PromptCounter,
        runner: Runner,
        adapters: Adapters,
    ) -> None:
        self._model = model
        self._context_length = profile.context_length
        self._images = profile.images
        self._counter = counter
        self._runner = runner
        self.adapters = adapters

    def generate(self, connection: Connection, http: Request, shape: type[Sampling]) -> None:
        request = requests.parse(http.body, shape)
        model = request.model if request.model in self.adapters.paths else self._model
        requests.check_sampling(request, str(model), self._context_length)
        header = http.headers.get("x-vllm-priority", "")
        if header.removeprefix("-").isdecimal():
            request.priority = int(header)
        embeds = isinstance(request, EmbeddingRequest)
        if isinstance(request, EmbeddingRequest):
            check_embedding(request, str(model))
        prompts = self.prompts(request)
        for prompt in prompts:
            requests.check_length(prompt, self._context_length, output=0 if embeds else 1)
        refusal = None
        try:
            self._fail_if_told(http)
            requests.check_against_vocabulary(request, prompts, self._counter.vocabulary_size)
            choices = self._choices(request, prompts)
        except LateRefusal as late:
            refusal, choices = late, []
        faults = self._runner.faults
        exchange = Exchange(
            connection, request, self._frames(request, str(model), choices), choices
        )
        if refusal:
            exchange.fail(refusal)
        else:
            exchange.break_if_due(faults)
        if exchange.over:
            exchange.flush()
        else:
            self._runner.submit(exchange)

    def prompts(self, request: Sampling) -> list[list[int]]:
        if isinstance(request, ChatRequest):
            return [self._chat_prompt(request)]
        if isinstance(request, EmbeddingRequest):
            given = request.input
        else:
            given = cast(CompletionRequest, request).prompt
        if isinstance(given, str):
            return [list(self._counter.text(given))]
        kinds = set(map(type, given))
        if len(kinds) > 1:
            raise malformed("body.prompt", "Items should all be of one type", given)
        if kinds == {str}:
            return [list(self._counter.text(text)) for text in cast(list[str], given)]
        return cast(list[list[int]], given if kinds == {list} else [given])

    def _frames(self, request: Sampling, model: str, choices: list[Choice]) -> Frames:
        faults = self._runner.faults
        if isinstance(request, EmbeddingRequest):
            frames = EmbeddingFrames(request, model, choices, None)
            frames.packed, frames.wrong = request.encoding_format == "base64", faults.wrong_answer
            return frames
        shapes = ChatFrames if isinstance(request, ChatRequest) else CompletionFrames
        return shapes(request, model, choices, faults.misreport_usage)

    def _chat_prompt(self, request: ChatRequest) -> list[int]:
        requests.check_tools(request)
        pictured: list[int] = []
        if self._images:
            request.messages, pictured = take_images(request.messages, self._images)
        requests.check_messages(request)
        try:
            tokens = self._counter.chat(
                request.messages,
                request.tools,
                request.chat_template_kwargs,
                tool_choice=request.tool_choice,
                reasoning_effort=request.reasoning_effort,
            )
        except TemplateRefused as error:
            raise Refusal(f"{error} {request.messages}") from None
        return [*tokens[:1]] * self._runner.faults.extra_prompt_tokens + pictured + list(tokens)

    def _fail_if_told(self, http: Request) -> None:
        faults = self._runner.faults
        if faults.fail_next:
            self._runner.faults = msgspec.structs.replace(faults, fail_next=faults.fail_next - 1)
        if faults.fail_next or random.random() < faults.fail_share:
            kind = LateRefusal if faults.fail_with == "frame" else Refusal
            quoted = http.body[:2000].decode(errors="replace")
            raise kind(f"Simulated failure of {quoted}", status=faults.fail_status)

    def _choices(self, request: Sampling, prompts: list[list[int]]) -> list[Choice]:
        faults, now = self._runner.faults, time.monotonic()
        salt = None if faults.ignore_salt else request.cache_salt
        if faults.never_cache or isinstance(request, EmbeddingRequest):
            salt = secrets.token_hex(8)
        priority = 0 if faults.ignore_priority else request.priority
        if path := self.adapters.paths.get(request.model or ""):
            salt = f"{salt}|{request.model}|{path}"
        choices: list[Choice] = []
        for prompt in prompts:
            room = self._context_length - len(prompt)
            for number in range(request.n or 1):
                if isinstance(request, EmbeddingRequest):
                    # One step of the batcher, with nothing to say.
                    answer = Answer()
                    answer.end("stop")
                else:
                    answer = compose(
                        request, prompt, number, room, self._counter.text, faults.wrong_answer
                    )
                if faults.unparsed:
                    answer.unparse(faults.unparsed)
                if isinstance(request, CompletionRequest) and request.echo:
                    answer.texts[0] = decode(prompt) + answer.texts[0]
                sequence = Sequence(prompt, answer.tokens, salt, priority, now)
                choices.append(Choice(len(choices), sequence, answer))
        return choices
