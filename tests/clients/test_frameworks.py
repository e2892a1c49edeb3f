"""A tool loop in real agent frameworks, on the simulator and on real vLLM."""

from typing import Literal

import pytest


@pytest.fixture(params=["box", pytest.param("real_box", marks=pytest.mark.vllm)])
def served(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


@pytest.fixture
def weather():
    def weather(city: Literal["Oslo", "Paris"]) -> str:
        """Looks up the temperature in a city."""
        asked.append(city)
        return "Four degrees."

    asked = weather.asked = []
    return weather


def assert_looped(tenant, weather, path, words):
    assert weather.asked in (["Oslo"], ["Paris"])
    assert words.strip()
    assert [(r["endpoint"], r["outcome"]) for r in tenant.records()] == [(path, "completed")] * 2


def pydantic_model(tenant, path):
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    box = tenant.box
    if path == "/v1/messages":
        provider = AnthropicProvider(base_url=box.url, api_key=tenant.key)
        # Without this, it sends no `strict` to a model that it does not know.
        profile = {"supports_json_schema_output": True}
        return AnthropicModel(box.model, provider=provider, profile=profile)
    kind = OpenAIResponsesModel if path == "/v1/responses" else OpenAIChatModel
    return kind(box.model, provider=OpenAIProvider(base_url=f"{box.url}/v1", api_key=tenant.key))


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_pydantic_ai(served, weather, path):
    from pydantic_ai import Agent, Tool

    def settings(_):
        """The trial model calls a tool only when it must."""
        turn = (
            {"max_tokens": 8} if weather.asked else {"max_tokens": 96, "tool_choice": ["weather"]}
        )
        # For a later version of Anthropic's API, the framework drops the temperature.
        return turn | {"temperature": 0, "extra_headers": {"anthropic-version": "2023-06-01"}}

    tenant = served.tenant()
    agent = Agent(
        pydantic_model(tenant, path), tools=[Tool(weather, strict=True)], model_settings=settings
    )
    assert_looped(tenant, weather, path, agent.run_sync("How cold is it in Oslo?").output)


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("/v1/chat/completions", {"streaming": True}),
        ("/v1/responses", {"use_responses_api": True, "streaming": True}),
        ("/v1/responses", {"use_responses_api": True, "use_previous_response_id": True}),
    ],
    ids=["chat", "responses", "previous-id"],
)
def test_langgraph(served, weather, path, options):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    tenant = served.tenant()
    address = {"base_url": f"{served.url}/v1", "api_key": tenant.key, "model": served.model}
    model = ChatOpenAI(**address, max_tokens=64, temperature=0, **options)

    def think(state):
        choice = "auto" if weather.asked else "weather"
        bound = model.bind_tools([weather], tool_choice=choice, strict=True)
        return {"messages": [bound.invoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode([weather]))
    graph.add_edge(START, "think").add_edge("tools", "think")
    graph.add_conditional_edges("think", tools_condition)
    state = graph.compile().invoke({"messages": [("user", "How cold is it in Oslo?")]})
    assert_looped(tenant, weather, path, state["messages"][-1].text)
