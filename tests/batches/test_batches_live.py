"""Files and batches on a simulated box, through OpenAI's library."""

import gzip
import json
import os
import signal
from pathlib import Path

import openai
import pytest

from appliance.store.database import Store
from tests.support.batching import (
    CHAT,
    assert_answered_and_billed_once,
    charged,
    ended,
    line,
    numbered,
    results,
    submit,
)
from tests.support.box import Box
from tests.support.openai_spec import assert_valid, assert_valid_answer
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

SETTINGS = """
[gateway]
workers = 2
[batches]
enabled = true
max_file_bytes = 1_000_000
quota_bytes = 2_000_000
max_lines = 1000
min_free_bytes = 0
"""


@pytest.fixture(scope="module")
def own_box(tmp_path_factory):
    with Box(tmp_path_factory.mktemp("batches"), "--simulate", 4, settings=SETTINGS) as box:
        yield box


@pytest.fixture
def box(own_box):
    own_box.inject(tokens_per_second=2000)
    yield own_box
    own_box.reset_faults()


def running_lines(box):
    return len(box.query("SELECT 1 FROM open_requests WHERE batch_id > '' AND engine_id"))


def spare_slots(box):
    return 57 * len(box.engines())


def refusal(call, *arguments, **options):
    with pytest.raises(openai.APIStatusError) as raised:
        call(*arguments, **options)
    return raised.value.status_code, raised.value.code


def test_a_batch_is_answered_at_half_price_and_the_statement_says_so(box):
    tenant = box.tenant()
    client = tenant.openai()
    live = tenant.chat("Say line-0.").json()

    batch = ended(box, client, submit(client, numbered(20), metadata={"job": "nightly"}))

    assert (batch.status, batch.model, batch.metadata) == (
        "completed",
        "sim-chat",
        {"job": "nightly"},
    )
    assert batch.error_file_id is None
    answers = assert_answered_and_billed_once(box, client, batch)
    assert [answer["custom_id"] for answer in answers] == [f"line-{n}" for n in range(20)]
    first = openai.types.chat.ChatCompletion.model_validate(answers[0]["response"]["body"])
    usage = first.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (live["usage"]["prompt_tokens"], 4)
    cached = usage.prompt_tokens_details.cached_tokens
    assert usage.cost_nano == (usage.prompt_tokens - cached) * 700 + cached * 130 + 4 * 2200
    box.assert_books_balance()
    full, half = box.admin("GET", f"/tenants/{tenant.name}/statement")["usage"]
    assert (full["batch_discount_percent"], full["output_nano"]) == (None, 4_400_000_000)
    assert (half["batch_discount_percent"], half["output_nano"]) == (50, 2_200_000_000)
    assert (half["price_id"], half["cost_nano"]) == (full["price_id"], batch.usage.cost_nano)
    assert "sim-chat (batch, 50% off)" in box.run("statement", tenant.name, "--csv").stdout
    assert "50% off" in box.run("ledger", "show", answers[0]["response"]["request_id"]).stdout


@pytest.mark.parametrize(
    ("endpoint", "body", "kind"),
    [
        ("/v1/completions", {"prompt": ["One", "Two"], "max_tokens": 3}, "text_completion"),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 16}, "response"),
        ("/v1/embeddings", {"model": "sim-embed", "input": ["One", "Two"]}, "list"),
    ],
)
def test_other_endpoints(box, endpoint, body, kind):
    client = box.tenant().openai()

    batch = ended(box, client, submit(client, line("only", url=endpoint, **body), endpoint))

    assert batch.errors is None
    [answer] = assert_answered_and_billed_once(box, client, batch)
    assert answer["response"]["body"]["object"] == kind
    assert answer["response"]["body"]["usage"]["total_tokens"] == batch.usage.total_tokens > 0


def test_each_bad_line_gets_its_own_error_and_the_rest_run(box):
    client = box.tenant().openai()
    lines = [
        b"\xef\xbb\xbf" + line("good"),
        b"",
        b"{not json",
        line("good"),
        line("elsewhere", url="/v1/embeddings"),
        line("typo", temprature=1),
        line("unknown", model="no-such-model"),
        line("streams", stream=True),
    ]

    batch = ended(box, client, submit(client, b"\r\n".join(lines) + b"\r\n\r\n"))

    assert batch.status == "completed"
    assert [a["custom_id"] for a in assert_answered_and_billed_once(box, client, batch)] == ["good"]
    errors = [
        (e["error"]["line"], e["error"]["code"]) for e in results(client, batch.error_file_id)
    ]
    assert errors == [
        (3, "invalid_json"),
        (4, "invalid_value"),
        (5, "invalid_value"),
        (6, "unknown_field"),
        (7, "model_not_found"),
        (8, "invalid_value"),
    ]
    assert [(error.line, error.code) for error in batch.errors.data] == errors


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (b"\n\n", "empty_file"),
        (b"id,prompt\n1,hi", "no_valid_line"),
        (b"{}\n" * 1001, "too_many_lines"),
        (b"\n" * 20_000 + b"{}", "too_many_lines"),
    ],
    ids=["empty", "csv", "long", "mostly blank"],
)
def test_a_file_with_nothing_to_run_fails_its_batch(box, content, code):
    client = box.tenant().openai()
    batch = ended(box, client, submit(client, content))
    assert (batch.status, batch.errors.data[0].code, batch.output_file_id) == ("failed", code, None)


def test_nothing_of_the_content_is_on_disk_or_shown_to_operators(box):
    client = box.tenant().openai()
    content = line("zebra-id", "zebra-prompt") + b"\n" + line("zebra-bad", zebra_field=1)
    batch = submit(client, content, name="zebra-name.jsonl", metadata={"zebra-key": "zebra-value"})
    batch = ended(box, client, batch)
    box.inject(pause_after_tokens=1)
    halfway = submit(client, line("zebra-1", max_tokens=1) + b"\n" + line("zebra-2"))
    wait_for(lambda: client.batches.retrieve(halfway.id).request_counts.completed, "an answer")

    stored = [path for path in box.home.root.rglob("*") if path.is_file()]
    assert any(path.name == "answers.db" for path in stored)
    assert [p for p in [*stored, box.errors] if b"zebra" in _content(p)] == []
    assert "zebra" not in json.dumps(box.admin("GET", "/batches"))
    assert client.files.retrieve(batch.input_file_id).filename == "zebra-name.jsonl"
    assert client.files.content(batch.input_file_id).content == content
    ended(box, client, client.batches.cancel(halfway.id))


def _content(path):
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def test_another_tenants_files_and_batches_do_not_exist(box):
    mine, theirs = box.tenant().openai(), box.tenant().openai()
    batch = ended(box, mine, submit(mine, numbered(1)))

    for call in (theirs.files.retrieve, theirs.files.content, theirs.files.delete):
        assert refusal(call, batch.output_file_id) == (404, "not_found")
    for call in (theirs.batches.retrieve, theirs.batches.cancel):
        assert refusal(call, batch.id) == (404, "not_found")
    order = {"input_file_id": batch.input_file_id, "endpoint": CHAT, "completion_window": "24h"}
    assert refusal(theirs.batches.create, **order) == (404, "not_found")
    assert [*theirs.files.list(), *theirs.batches.list()] == []
    assert [listed.id for listed in mine.batches.list()] == [batch.id]


def test_files_are_listed_in_pages_deleted_and_counted_against_the_quota(box):
    client = box.tenant().openai()

    def upload(size, **options):
        return client.files.create(file=("a.jsonl", b"x" * size), **{"purpose": "batch"} | options)

    brief = upload(10, expires_after={"anchor": "created_at", "seconds": 3600})
    made = [brief, upload(1_000_000), upload(900_000)]
    assert brief.expires_at - brief.created_at == 3600
    assert refusal(upload, 1_500_000) == (413, "body_too_large")
    assert refusal(upload, 900_000) == (403, "storage_quota_exceeded")
    assert refusal(upload, 5, purpose="fine-tune") == (400, "invalid_value")
    assert refusal(upload, 5, expires_after={"anchor": "created_at", "seconds": 5})[0] == 400
    assert client.files.content(made[1].id).content == b"x" * 1_000_000
    assert [f.id for f in client.files.list(limit=2, order="asc")] == [f.id for f in made]

    assert [client.files.delete(f.id).id for f in client.files.list(limit=1)] == [
        f.id for f in reversed(made)
    ]
    assert not any((box.home.batch_files / file.id).exists() for file in made)
    assert upload(900_000).bytes == 900_000


def test_bodies_fit_the_published_spec(box):
    tenant = box.tenant()
    client = tenant.openai()
    batch = ended(box, client, submit(client, line("good") + b"\nbad", metadata={"a": "b"}))
    assert_valid("ListBatchesResponse", tenant.get("/v1/batches").json())
    assert_valid("ListFilesResponse", tenant.get("/v1/files").json())
    assert_valid_answer(CHAT, results(client, batch.output_file_id)[0]["response"]["body"])


def test_a_batch_ends_at_its_window_its_quota_or_its_keys_revocation(box):
    late, full, revoked = (box.tenant() for _ in range(3))
    full.openai().files.create(file=("a", b"x" * 1_000_000), purpose="batch")
    full.openai().files.create(file=("b", b"x" * 750_000), purpose="batch")
    batch = ended(box, full.openai(), submit(full.openai(), numbered(1000, max_tokens=200)))
    assert (batch.status, batch.errors.data[0].code) == ("failed", "storage_quota_exceeded")
    assert 0 < len(assert_answered_and_billed_once(box, full.openai(), batch)) < 1000

    box.inject(pause_after_tokens=1)
    first, second = (submit(tenant.openai(), numbered(200)) for tenant in (late, revoked))
    wait_for(lambda: running_lines(box) == spare_slots(box), "the batches to run")
    with Store(box.home.store) as store:
        store.update("batches", first.id, expires_at=0)
    first = ended(box, late.openai(), first)
    assert (first.status, first.request_counts.failed, charged(box, first)) == ("expired", 200, {})

    reader = revoked.another_key().openai()
    box.cli("key", "revoke", revoked.key_id)
    box.inject(pause_after_tokens=None)
    second = ended(box, reader, second)
    assert (second.status, second.errors.data[0].code) == ("failed", "key_revoked")
    assert_answered_and_billed_once(box, reader, second)


def test_raw_uploads(box):
    tenant = box.tenant()
    request = box.http.build_request(
        "POST", "/v1/files", files={"file": ("é.jsonl", b"{}" * 300_000)}, data={"purpose": "batch"}
    )
    form, headers = (
        request.read(),
        tenant.headers | {"content-type": request.headers["content-type"]},
    )

    def post(content, **more):
        return box.http.post("/v1/files", content=content, headers=headers | more)

    packed = post(gzip.compress(form), **{"content-encoding": "gzip"}).json()
    assert (packed["bytes"], packed["filename"]) == (600_000, "é.jsonl")
    assert post(form[:-40]).json()["error"]["code"] == "invalid_value"
    assert post(b"{}", **{"content-type": "application/json"}).status_code == 400
    assert [file["id"] for file in tenant.get("/v1/files").json()["data"]] == [packed["id"]]
    assert box.query("SELECT 1 FROM files WHERE state = 'uploading'") == []


def test_a_batch_leaves_a_tenth_free_gives_way_and_can_be_cancelled(box):
    owner, other = box.tenant(streams=1), box.tenant(early_429=True)
    client = owner.openai()
    box.inject(pause_after_tokens=2)
    quick = b"".join(line(f"quick-{n}", max_tokens=1) + b"\n" for n in range(3))
    batch = submit(client, quick + numbered(300))
    wait_for(lambda: len(charged(box, batch)) == 3, "the first answers")
    wait_for(lambda: running_lines(box) == spare_slots(box), "the batch to fill the box")
    assert refusal(client.files.delete, batch.input_file_id) == (409, "wrong_state")

    assert owner.chat(max_tokens=1).status_code == 200
    aborted = "SELECT 1 FROM requests WHERE batch_id = ? AND error_code = 'gave_way'"
    assert box.query(aborted, batch.id) == []
    assert other.chat(max_tokens=1, n=8).status_code == 200
    wait_for(lambda: box.query(aborted, batch.id), "a line to give way")
    wait_for(lambda: running_lines(box) == spare_slots(box), "its room to be taken again")

    assert batch.id in box.run("batch", "list", "--unfinished").stdout
    assert box.cli("batch", "cancel", batch.id)["status"] == "cancelling"
    batch = ended(box, client, batch)
    assert (batch.status, batch.request_counts.completed) == ("cancelled", 3)
    assert_answered_and_billed_once(box, client, batch)
    assert {e["error"]["code"] for e in results(client, batch.error_file_id)} == {"batch_cancelled"}
    assert box.query("SELECT 1 FROM audit WHERE action = 'batch.cancel'")
    box.assert_books_balance()


def test_a_batch_stops_when_money_runs_out_and_shortens_no_answer(box):
    tenant = box.tenant(credit="0.0025")
    client = tenant.openai()

    batch = ended(box, client, submit(client, numbered(30, max_tokens=100)))

    assert (batch.status, batch.errors.data[0].code) == ("failed", "insufficient_balance")
    answers = assert_answered_and_billed_once(box, client, batch)
    assert {a["response"]["body"]["usage"]["completion_tokens"] for a in answers} == {100}
    account = tenant.account()
    assert account["arrears_nano"] == 0
    assert 0 <= account["balance_nano"] < 1.1 * batch.usage.cost_nano / len(answers)
    assert refusal(client.batches.cancel, batch.id) == (409, "wrong_state")


def runner_pid(box):
    inode = f":{box.home.lock('batches').stat().st_ino} "

    def holder():
        # The list comes a page at a time, and skips a line when another lock ends between two.
        locks = Path("/proc/locks").read_text().splitlines()
        return next((int(lock.split()[4]) for lock in locks if inode in lock), None)

    return wait_for(holder, "the worker that runs batches")


def test_an_answer_that_cannot_be_kept_is_the_stores_failure_and_runs_again(box):
    client = box.tenant().openai()
    box.inject(pause_after_tokens=1)
    batch = submit(client, numbered(2))
    wait_for(lambda: running_lines(box) == 2, "the lines to run")
    codes = "SELECT DISTINCT error_code FROM requests WHERE batch_id = ?"
    with Store(box.home.batch_files / batch.id / "answers.db") as answers, answers.write():
        box.inject(pause_after_tokens=None)
        seen = {row["error_code"] for row in wait_for(lambda: box.query(codes, batch.id), "a line")}
    assert "store_unavailable" in seen
    assert "internal_error" not in seen
    assert len(assert_answered_and_billed_once(box, client, ended(box, client, batch))) == 2


def test_a_killed_worker_a_killed_desk_and_a_stop_lose_and_repeat_nothing(box):
    client = box.tenant().openai(max_retries=8)
    # The last lines stand still until the stop, so the batch cannot outrun the test.
    box.inject(tokens_per_second=100, pause_after_tokens=45)
    lines = [line(f"line-{n}", max_tokens=5 + n % 40 if n < 890 else 50) for n in range(900)]
    batch = submit(client, b"\n".join(lines))

    for answers, victim in ((100, runner_pid), (300, lambda box: box.desk()["pid"])):
        wait_for(lambda at_least=answers: len(charged(box, batch)) >= at_least, "answers", 120)
        pid = victim(box)
        assert pid in box.processes()
        os.kill(pid, signal.SIGKILL)

    wait_for(lambda: len(charged(box, batch)) >= 500, "answers", 120)
    box.stop()
    assert len(charged(box, batch)) < 900
    box.start()

    batch = ended(box, client, batch, 240)
    answers = assert_answered_and_billed_once(box, client, batch)
    assert [answer["custom_id"] for answer in answers] == [f"line-{n}" for n in range(900)]
    died = "SELECT 1 FROM requests WHERE batch_id = ? AND outcome = 'gateway_died'"
    assert box.query(died, batch.id)
    box.assert_books_balance()
