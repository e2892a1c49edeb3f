"""The id in an answer's body, on any route, finds its request in the books."""

import pytest

ROUTES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi."}], "max_tokens": 4},
    "/v1/completions": {"prompt": "Hi.", "max_tokens": 4},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hi."}], "max_tokens": 4},
    "/v1/responses": {"input": "Hi.", "max_output_tokens": 16},
}


@pytest.mark.parametrize("route", ROUTES)
def test_it_is_looked_up_and_refunded_once_whichever_id_is_given(box, route):
    tenant = box.tenant()
    answer = tenant.post(route, {"model": box.model, **ROUTES[route]})
    shown, billed = answer.json()["id"], answer.headers["x-request-id"]
    assert shown != billed
    record = box.admin("GET", f"/ledger/requests/{shown}")
    assert record["id"] == billed
    assert tenant.get("/v1/generation", id=shown).status_code == 200

    refund = box.admin("POST", "/refunds", {"request_id": shown, "reference": billed})
    assert (refund["charge"], refund["amount_nano"]) == (billed, record["cost_nano"])
    assert box.admin("POST", "/refunds", {"request_id": billed, "reference": billed})["repeated"]
