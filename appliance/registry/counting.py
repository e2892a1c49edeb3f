"""Turns a prompt into the token ids that the engine will make of it."""

from collections.abc import Sequence
from pathlib import Path

from jinja2 import TemplateError

from appliance.errors import Invalid
from appliance.registry.chat_template import ChatTemplate
from appliance.registry.conversation import Json
from appliance.registry.model_folder import chat_templates, special_tokens
from appliance.registry.pooling import lowers_text
from appliance.registry.recounting import Histories, find_seam
from appliance.registry.template_bounds import OutOfBounds
from appliance.registry.tokenizer import load_tokenizer

_SAMPLE = [{"role": "user", "content": "Hi"}]


class TemplateRefused(Invalid):
    """The messages make no prompt for this model. The text quotes nothing from them."""


class PromptCounter:
    """Threads can share it."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = load_tokenizer(folder)
        self._encode = self._tokenizer.encode_rendered
        self._special_tokens = special_tokens(folder)
        self._lowers = lowers_text(folder)
        templates = _load_templates(folder)
        self._template = templates.get("default")
        self._tool_template = templates.get("tool_use", self._template)
        self.vocabulary_size = self._tokenizer.vocabulary_size
        self._histories = self._find_histories()

    def text(self, prompt: str) -> Sequence[int]:
        """As `/v1/completions` and `/v1/embeddings` read it."""
        return self._tokenizer.encode(prompt.lower() if self._lowers else prompt)

    def chat(
        self,
        messages: list[Json],
        tools: list[Json] | None = None,
        template_kwargs: Json | None = None,
        *,
        tool_choice: object = None,
        reasoning_effort: str | None = None,
        group: bytes | None = None,
    ) -> Sequence[int]:
        """As `/v1/chat/completions` reads it: vLLM shows the tools whatever `tool_choice` is.

        A history that was counted for the same `group` is not counted again.
        """
        template = self._tool_template if tools else self._template
        if template is None:
            raise TemplateRefused("This model has no chat template. Use /v1/completions.")
        variables = self._variables(template_kwargs or {}, reasoning_effort)
        try:
            prompt = template.render(messages, tools, variables)
            if group is not None and self._histories is not None:
                return self._histories.encode(prompt, group)
            return self._encode(prompt)
        except Exception as error:
            # A template is the publisher's code: it can fail in any way, and quote the request.
            complaint = error.message if isinstance(error, TemplateError) else None
        reason = f": {complaint}" if str(complaint) in template.fixed_complaints else "."
        # Raised out here, so that it holds no link to the first error.
        raise TemplateRefused(f"The model's chat template does not accept these messages{reason}")

    def try_template(self, messages: list[Json]) -> None:
        """Raises only `OutOfBounds`: a template may refuse any messages that it likes."""
        for template in filter(None, {self._template, self._tool_template}):
            try:
                template.render(messages, None, self._special_tokens)
            except OutOfBounds:
                raise
            except Exception:
                continue

    def _find_histories(self) -> Histories | None:
        if self._template is None:
            return None
        try:
            sample = self._template.render(_SAMPLE, None, self._special_tokens)
        except Exception:
            return None
        seam = find_seam(self._tokenizer.added_tokens, sample, self._encode)
        return Histories(seam, self._encode) if seam else None

    def _variables(self, chosen: Json, reasoning_effort: str | None) -> Json:
        if reasoning_effort is not None:
            thinks = reasoning_effort != "none"
            chosen = {"enable_thinking": thinks, **chosen, "reasoning_effort": reasoning_effort}
        # vLLM takes both of these values to mean "not set".
        return self._special_tokens | {k: v for k, v in chosen.items() if v not in (None, "auto")}


def _load_templates(folder: Path) -> dict[str, ChatTemplate]:
    try:
        return {
            name: ChatTemplate(source)
            for name, source in chat_templates(folder).items()
            if name in ("default", "tool_use")
        }
    except (OSError, ValueError, TemplateError, RecursionError, SyntaxError) as error:
        raise Invalid(f"Cannot load the chat template in {folder} ({error}).") from error
