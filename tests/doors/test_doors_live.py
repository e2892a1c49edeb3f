"""Bad input at the doors of one simulated box. `python -m bench.doors` is the long form."""

import json
import re
from pathlib import Path

import pytest
import schemathesis

from tests.support.door_box import belongings, furnished_box
from tests.support.door_commands import CommandTrial
from tests.support.door_inputs import Oddities
from tests.support.door_limits import LIMITS
from tests.support.door_trial import Trial

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# A field by which a tenant names something that is its own, and which of its things that is.
OWNED = {
    **dict.fromkeys(["id", "requestIds"], "request_id"),
    **dict.fromkeys(["file_id", "input_file_id"], "file_id"),
    "key_id": "key_id",
    "batch_id": "batch_id",
    "previous_response_id": "response_id",
}
CURSORS = {"/v1/keys": "key_id", "/v1/files": "file_id", "/v1/batches": "batch_id"}
MOST_WORKER_MIB = 600


@pytest.fixture(scope="module")
def furniture(tmp_path_factory):
    with furnished_box(tmp_path_factory.mktemp("doors")) as furniture:
        yield furniture


def places_for_ids(document):
    """Every parameter and top-level field that takes an id, as (route, where, name)."""
    for path, item in document["paths"].items():
        for method in item:
            parts = Oddities(document, f"{method.upper()} {path}", {}).fields()
            for where, name in parts:
                if re.search(r"(^|_)id$|Ids$|^after$", name):
                    yield f"{method.upper()} {path}", where, name


def answer_to(furniture, document, tenant, place, given):
    """Without the ids in it."""
    route, where, name = place
    method, path = route.split()
    sound = Oddities(document, route, furniture.known_to_gateway(route)).sound()
    value = [given] if name.endswith("Ids") else given
    call = sound._replace(**{where: getattr(sound, where) | {name: value}})
    body = call.body if isinstance(call.body, dict) else None
    reply = furniture.box.http.request(
        method, path.format_map(call.path), params=call.query, json=body, headers=tenant.headers
    )
    text = reply.text.replace(reply.headers["x-request-id"], "").replace(given, "")
    return reply.status_code, text


def test_another_tenants_id_is_answered_as_one_that_never_was(furniture):
    owner, stranger = furniture.new_tenant(), furniture.new_tenant()
    owned, document = belongings(owner), furniture.box.http.get("/openapi.json").json()
    places = list(places_for_ids(document))
    assert {name for _, _, name in places} == {*OWNED, "after"}
    # Deletions last, so that the owner's calls have something to find.
    for place in sorted(places, key=lambda place: place[0].startswith("DELETE")):
        route, _, name = place
        real = owned[CURSORS[route.split()[1]] if name == "after" else OWNED[name]]
        made_up = real[:-4] + ("0000" if real[-4:] != "0000" else "1111")
        refused = answer_to(furniture, document, stranger, place, real)
        assert refused == answer_to(furniture, document, stranger, place, made_up), place
        # The id is a real one: its owner gets another answer. A page after the last is empty.
        if name != "after":
            assert answer_to(furniture, document, owner, place, real) != refused, place


@pytest.mark.parametrize("limit", LIMITS, ids=lambda limit: limit.name)
def test_a_stated_limit_takes_its_most_and_refuses_more(furniture, limit):
    assert limit.try_on(furniture, limit.most) is None
    for size in (limit.most + 1, limit.far):
        assert re.search(limit.refusal, limit.try_on(furniture, size) or "accepted")
    for pid in furniture.box.worker_pids():
        peak_kib = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
        assert int(peak_kib) < MOST_WORKER_MIB * 1024


def test_generated_input_cannot_name_a_place_outside_the_box(furniture):
    outside = "http://example.invalid/x"
    body = {"url": outside, "manifest": {"source": {"repo": "a/b", "folder": "elsewhere"}}}
    pinned = json.dumps(furniture.pinned([body, {"sql": "FROM elsewhere", "image_url": outside}]))
    assert not re.search('example.invalid|a/b"|elsewhere', pinned)


def test_the_gateway_answers_generated_input_as_its_document_says(furniture):
    trial = Trial(furniture, "gateway").run(draws=1, most_odd=1)
    assert trial.faults == {}
    assert {"POST /v1/chat/completions", "POST /v1/messages", "POST /v1/files"} <= trial.accepted
    furniture.box.assert_books_balance()


def test_no_command_meets_an_odd_argument_with_a_traceback(furniture):
    trial = CommandTrial(furniture).run(most_odd=1)
    assert trial.faults == {}
    assert {"tenant add", "plan", "simulate"} <= trial.accepted


def test_the_admin_api_answers_generated_input_as_its_document_says(furniture):
    schemathesis.openapi.from_dict(furniture.box.admin("GET", "/openapi.json")).validate()
    trial = Trial(furniture, "admin").run(draws=1, most_odd=1)
    assert trial.faults == {}
    assert len(trial.accepted) > len(trial.routes) / 2
