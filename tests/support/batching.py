"""Makes and follows batches through OpenAI's library, as a tenant does."""

import json

from tests.support.waiting import wait_for

CHAT = "/v1/chat/completions"


def line(custom_id, said=None, url=CHAT, **fields):
    messages = [{"role": "user", "content": said or f"Say {custom_id}."}]
    usual = {"messages": messages, "max_tokens": 4} if url == CHAT else {}
    body = {"model": "sim-chat", **usual, **fields}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}).encode()


def numbered(count, **fields):
    return b"\n".join(line(f"line-{number}", **fields) for number in range(count))


def submit(client, content, endpoint=CHAT, name="input.jsonl", **options):
    file = client.files.create(file=(name, content), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options
    )


def ended(box, client, batch, seconds=120):
    ending = "SELECT 1 FROM batches WHERE id = ? AND ended_at IS NOT NULL"
    wait_for(lambda: box.query(ending, batch.id), "the batch to end", seconds)
    return client.batches.retrieve(batch.id)


def results(client, file_id):
    return [json.loads(text) for text in client.files.content(file_id).content.splitlines()]


def charged(box, batch):
    """The cost of each of its requests that completed, by id. No other may cost anything."""
    records = box.query("SELECT * FROM requests WHERE batch_id = ?", batch.id)
    assert not any(r["cost_nano"] for r in records if r["outcome"] != "completed")
    return {r["id"]: r["cost_nano"] for r in records if r["outcome"] == "completed"}


def assert_answered_and_billed_once(box, client, batch):
    """Returns the answers."""
    answers = results(client, batch.output_file_id) if batch.output_file_id else []
    errors = results(client, batch.error_file_id) if batch.error_file_id else []
    assert len({each["id"] for each in answers + errors}) == batch.request_counts.total
    assert (len(answers), len(errors)) == (
        batch.request_counts.completed,
        batch.request_counts.failed,
    )
    shown = {a["response"]["request_id"]: a["response"]["body"]["usage"] for a in answers}
    assert {id_: usage["cost_nano"] for id_, usage in shown.items()} == charged(box, batch)
    assert batch.usage.cost_nano == sum(usage["cost_nano"] for usage in shown.values())
    return answers
