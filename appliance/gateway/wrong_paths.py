"""Says what is wrong with a base URL, from the path that a client made of it."""

from collections.abc import Callable

_MOST_SEGMENTS = 12
_ANY_ROUTE = "GET /openapi.json lists the routes."
_FIX = (
    "OpenAI's libraries need a base URL that ends in /v1, and Anthropic's and Claude Code one "
    "without it."
)


def why_not_found(path: str, exists: Callable[[str], bool]) -> str:
    """The path is the client's, so it is never quoted."""
    segments = [segment for segment in path.split("/") if segment][-_MOST_SEGMENTS:]
    if segments == ["v1"]:
        return f"This is the base URL, and no route of its own. {_ANY_ROUTE}"
    if segments[:3] == ["v1", "messages", "batches"]:
        return "Batches of Messages are not served. Use /v1/files and /v1/batches."
    if segments[:2] == ["v1", "responses"] and "".join(segments[2:3]).startswith("resp_"):
        return "A response cannot be reached by its id, except as a 'previous_response_id'."
    for cut in range(len(segments)):
        if exists("/".join(["/v1", *segments[cut:]])):
            return _diagnosis(segments[:cut])
    if segments[:1] == ["v1"]:
        return f"There is no such route. {_ANY_ROUTE}"
    return f"There is no such route. The base URL should end in /v1. {_ANY_ROUTE}"


def _diagnosis(before: list[str]) -> str:
    """`before` is what came ahead of a route's own name."""
    if not before:
        return f"The path lacks /v1. Add it to the base URL. {_FIX}"
    if before == ["v1"]:
        return "The path has a doubled slash. Remove the last one from the base URL."
    if set(before) == {"v1"}:
        return f"The path has /v1 twice. Remove it from the base URL. {_FIX}"
    return f"The base URL has too long a path. Give only the host and /v1. {_FIX}"
