"""What needs no engine. Agreement with vLLM is in `test_counting_on_vllm.py`."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from appliance.errors import Invalid
from appliance.gateway.measuring import measure
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.requests import parse_request
from appliance.registry.chat_template import ChatTemplate
from appliance.registry.counting import PromptCounter, TemplateRefused
from tests.support.small_models import CONTENT_FORMATS, END, START, decoded, write_model

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"parameters": {"z": "<é>", "a": 1}, "name": "f"}}]


@pytest.fixture
def prompt(tmp_path):
    def render(template, *request, **options):
        folder = write_model(tmp_path, template)
        return decoded(folder, PromptCounter(folder).chat(*request, **options))

    return render


def called_with(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [{"role": "assistant", "tool_calls": [call]}]


def test_a_text_gets_special_tokens_and_is_never_truncated(tmp_path):
    counter = PromptCounter(write_model(tmp_path))
    assert counter.text("a" * 20) == [256] + [97] * 20
    assert counter.vocabulary_size == 258


def test_a_chat_gets_only_the_special_tokens_that_its_template_writes(prompt):
    assert prompt("{{ messages[0].content }}{{ eos_token }}", HI) == f"Hi{END}"
    assert prompt("{{ bos_token }}", HI) == START


def test_tools_are_shown_in_the_engines_order_and_unescaped(prompt):
    assert prompt("{{ tools[0].function | tojson }}", HI, TOOLS) == (
        '{"name": "f", "description": null, "parameters": {"z": "<é>", "a": 1}}'
    )


@pytest.mark.parametrize(("sent", "shown"), [('{"a":1}', '{"a": 1}'), ("{", "{}"), ("[1]", "{}")])
def test_earlier_arguments_become_objects(prompt, sent, shown):
    template = "{{ messages[0].tool_calls[0].function.arguments | tojson }}"
    assert prompt(template, called_with(sent)) == shown


@pytest.mark.parametrize(("template", "takes_parts"), CONTENT_FORMATS.items())
def test_the_form_of_content_is_read_from_the_template(template, takes_parts):
    assert ChatTemplate(template).takes_parts is takes_parts


def test_template_files_come_first_and_tools_choose_their_own(tmp_path):
    write_model(tmp_path, "inline")
    (tmp_path / "chat_template.jinja").write_text("file")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("tools")
    counter = PromptCounter(tmp_path)
    assert decoded(tmp_path, counter.chat(HI, [])) == "file"
    assert decoded(tmp_path, counter.chat(HI, TOOLS)) == "tools"


def test_a_request_is_not_changed_and_threads_agree(tmp_path):
    counter = PromptCounter(write_model(tmp_path))
    requests = [
        ([{"role": "developer", "content": str(n)}, *called_with("{}")], TOOLS, {"a": n})
        for n in range(50)
    ]
    before = copy.deepcopy(requests)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda request: counter.chat(*request), requests))
    assert together == [counter.chat(*request) for request in before]
    assert requests == before


@pytest.mark.parametrize(
    "template",
    [
        "{{ raise_exception('Bad: ' + messages[0].content) }}",
        "{{ messages[0][messages[0].content].deeper }}",
        "{{ messages[0].content + 1 }}",
    ],
)
def test_a_refusal_holds_nothing_of_the_request(prompt, template):
    with pytest.raises(TemplateRefused) as refusal:
        prompt(template, [{"role": "user", "content": "private"}])
    assert str(refusal.value) == "The model's chat template does not accept these messages."
    assert refusal.value.__context__ is None


def test_a_templates_own_fixed_words_are_passed_on(prompt):
    with pytest.raises(TemplateRefused, match=r"messages: Roles must alternate$"):
        prompt("{{ raise_exception('Roles must alternate') }}", HI)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[0].__class__.__name__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages[0].update(role='system') }}",
        "{% include 'config.json' %}",
    ],
)
def test_a_template_stays_in_its_sandbox(prompt, template):
    with pytest.raises(TemplateRefused):
        prompt(template, HI)


@pytest.mark.parametrize("arguments", ["[" * 200_000, json.dumps({"a": "\ud800"})], ids=len)
def test_arguments_that_no_engine_could_read_are_a_refusal(prompt, arguments):
    with pytest.raises(TemplateRefused):
        prompt("{{ messages | tojson }}", called_with(arguments))


def test_a_base_model_has_no_chat(prompt):
    with pytest.raises(TemplateRefused, match="no chat template"):
        prompt(None, HI)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_damaged_file_is_reported_in_one_line(tmp_path, name):
    (write_model(tmp_path) / name).write_text("{% if")
    with pytest.raises(Invalid, match=r"^Cannot (load|read) [^\n]*$"):
        PromptCounter(tmp_path)


def test_late_system_messages_move_first_only_for_a_template_that_refuses_them(tmp_path):
    strict = """{% for m in messages %}{% if m.role == 'system' and not loop.first %}
        {{- raise_exception('System first') }}{% endif %}{{ m.content }}|{% endfor %}"""
    roles = {"a": "system", "b": "user", "c": "system"}
    messages = [{"role": role, "content": text} for text, role in roles.items()]
    body = json.dumps({"model": "m", "messages": messages}).encode()
    for template, wanted in ((strict, ["system", "user"]), ("{{ messages }}", [*roles.values()])):
        request = parse_request(Endpoint.CHAT, body)
        measure(PromptCounter(write_model(tmp_path, template)), request, "secret")
        assert [message["role"] for message in request.passed["messages"]] == wanted
