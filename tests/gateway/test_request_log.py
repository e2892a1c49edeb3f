import json

from tests.support.waiting import wait_for


def line_of(box, answer):
    def lines():
        text = (box.home.logs / "gateway.log").read_text()
        return [line for line in text.splitlines() if answer.headers["x-request-id"] in line]

    [line] = wait_for(lines, "the request's line")
    assert line.isascii()
    return json.loads(line)


def test_each_request_has_one_line_and_a_refusal_can_be_looked_up(box):
    tenant = box.tenant(name="café\u2019s")
    served, refused = tenant.chat(), tenant.chat(nonsense=1)
    line = line_of(box, served)
    assert (line["tenant"], line["status"]) == (tenant.name, 200)
    assert line["cost_nano"] == served.json()["usage"]["cost_nano"]
    assert line_of(box, refused)["error_code"] == "unknown_field"
    by_id = "SELECT code FROM recent_refusals WHERE id = ?"
    assert wait_for(lambda: box.query(by_id, refused.headers["x-request-id"]), "its record") == [
        {"code": "unknown_field"}
    ]
