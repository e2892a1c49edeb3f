"""Why an alert fired, or a request went as it did."""

from appliance.client.connection import Connection
from appliance.observe.explain.views import Explanation


def explain(box: Connection, what: int | str | None = None) -> Explanation:
    """`what` is an alert's id or name, a request's id or a pool. None: the most urgent alert."""
    return box.get("/explain", Explanation, what=what)
