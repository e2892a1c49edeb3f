"""The served OpenAPI document is true to the routes."""

import json
import re

import jsonschema
import pytest
import schemathesis

from appliance.gateway.app import create_app
from appliance.gateway.storefront.openapi.document import document
from appliance.gateway.worker import Worker
from appliance.host.settings import Settings
from appliance.protocol import field_policy

CHAT = "/v1/chat/completions"
HELLO = {"model": "sim-chat", "messages": [{"role": "user", "content": "Hello."}]}


@pytest.fixture(scope="module")
def spec():
    return json.loads(bytes(document("Tokenbooth", ("house_style",))))


def operations(spec):
    return {(method.upper(), path) for path, item in spec["paths"].items() for method in item}


def is_valid(spec, schema, value):
    whole = {**schema, "components": spec["components"]}
    return jsonschema.Draft202012Validator(whole).is_valid(value)


def body_schema(spec, path):
    return spec["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]


def test_it_names_every_route_and_no_other(spec, home):
    app = create_app(Worker(home, Settings(), bytes(32), home.sockets / "desk"))
    served = {
        (method, re.sub(r":\w+}", "}", route.path))
        # A raw route states no method, and takes POST.
        for route in app.routes
        for method in (route.methods or {"POST"}) - {"HEAD", "OPTIONS"}
    }
    assert operations(spec) == served


def test_it_is_valid_openapi(spec):
    schemathesis.openapi.from_dict(spec).validate()
    ids = [item["operationId"] for path in spec["paths"].values() for item in path.values()]
    assert len(ids) == len(set(ids))
    assert all(re.fullmatch(r"[\w.-]+", name) for name in spec["components"]["schemas"])
    assert "\\\\A" not in json.dumps(spec)


def test_request_bodies_follow_the_field_policy(spec):
    schema = body_schema(spec, CHAT)
    typed = field_policy.TYPED[field_policy.Endpoint.CHAT]
    assert set(schema["properties"]) == {*typed, *field_policy.IGNORED, "house_style"}
    assert is_valid(spec, schema, HELLO | {"top_k": 5, "seed": None, "logit_bias": {"7": 1}})
    for wrong in ({"temperature": 3}, {"cache_salt": "x"}, {"messages": []}, {"model": None}):
        assert not is_valid(spec, schema, HELLO | wrong)


def test_real_answers_have_the_shapes_that_it_gives(box):
    spec = box.http.get("/openapi.json").json()
    tenant, tried = box.tenant(key={"scopes": ["inference", "manage"]}), set()

    def call(route, body=None, at=None, **query):
        method, path = route.split()
        tried.add((method, path))
        url = re.sub(r"{\w+}", str(at), path)
        answer = box.http.request(method, url, json=body, params=query, headers=tenant.headers)
        responses = spec["paths"][path][method.lower()]["responses"]
        described = responses.get(str(answer.status_code))
        # Batches are off on this box, so their routes show the shape of an error.
        assert described or re.search("files|batches", path), answer.text
        schema = (described or spec["components"]["responses"]["Error"])["content"]
        if "application/json" in schema:
            whole = {**schema["application/json"]["schema"], "components": spec["components"]}
            jsonschema.Draft202012Validator(whole).validate(answer.json())
        assert body is None or is_valid(spec, body_schema(spec, path), body)
        return answer

    answer_id = call(f"POST {CHAT}", tenant.body()).json()["id"]
    call("POST /v1/completions", {"model": "sim-chat", "prompt": ["a", "b"], "max_tokens": 2})
    call("POST /v1/embeddings", {"model": "sim-embed", "input": "A cat."})
    for path in ("/v1/responses", "/v1/responses/input_tokens"):
        call(f"POST {path}", {"model": "sim-chat", "input": "Hello."})
    call("POST /v1/messages", tenant.body())
    call("POST /v1/messages/count_tokens", HELLO)
    call("GET /v1/models/{name}", at="sim-embed")
    call("GET /page/{name}", at="main.js")
    call("GET /v1/generation", id=answer_id)
    call("POST /v1/feedback", {"id": answer_id, "score": 1})
    call("POST /v1/huggingface/billing", {"requestIds": [answer_id]})
    made = call("POST /v1/keys", {"name": "made", "limit": "2.50"}).json()["data"]["id"]
    call("DELETE /v1/keys/{key_id}", at=made)
    for method, path in sorted(operations(spec) - tried):
        call(f"{method} {path}")
