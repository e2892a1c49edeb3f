"""For tests of /v1/responses and /v1/messages."""

import json

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
# So narrow that even the trial model fills it in well.
ONE_CITY = CITY | {
    "properties": {"city": {"type": "string", "enum": ["Oslo"]}},
    "additionalProperties": False,
}
PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)


def anthropic_of(tenant, **options):
    import anthropic

    options = {"api_key": tenant.key, "max_retries": 0, **options}
    return anthropic.Anthropic(base_url=tenant.box.url, **options)


def named_events(text):
    """Of a whole stream, in which each event must be named after its `type`."""
    found = []
    assert text.endswith("\n\n")
    for frame in text.split("\n\n")[:-1]:
        if not frame.startswith(":"):
            name, data = frame.split("\n")
            found.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {found[-1]['type']}"
    return found


def replayed_response(events):
    """The last event's response, once its items are shown to be what the events built."""
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    done, opened, text = [], None, ""
    for event in events[2:-1]:
        assert event["output_index"] == len(done)
        if event["type"] == "response.output_item.added":
            assert opened is None
            opened, text = event["item"], ""
        elif event["type"] == "response.output_item.done":
            item = event["item"]
            said = item["content"][0]["text"] if "content" in item else item.get("arguments")
            assert (item["id"], item.get("input", said)) == (opened["id"], text)
            done.append(item)
            opened = None
        else:
            assert event["item_id"] == opened["id"]
            text += event.get("delta", "")
    assert (opened, events[-1]["response"]["output"]) == (None, done)
    return events[-1]["response"]


def replayed_message(events):
    """The message that a client builds from these events, which must come in order."""
    start, *middle, delta, stop = (event for event in events if event["type"] != "ping")
    kinds = [event["type"] for event in (start, delta, stop)]
    assert kinds == ["message_start", "message_delta", "message_stop"]
    content, block = [], None
    for event in middle:
        assert event["index"] == len(content)
        if event["type"] == "content_block_start":
            assert block is None
            block = dict(event["content_block"])
        elif event["type"] == "content_block_delta":
            [(key, more)] = (item for item in event["delta"].items() if item[0] != "type")
            block[key] = block.get(key, "") + more
        else:
            if "partial_json" in block:
                block["input"] = json.loads(block.pop("partial_json"))
            content.append(block)
            block = None
    assert block is None
    return start["message"] | delta["delta"] | {"content": content, "usage": delta["usage"]}
