"""Reading input, sealing, and what a crash leaves to be decided. None of it needs a box."""

import json
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from appliance import clock
from appliance.batches import files, records
from appliance.batches.answers import Result
from appliance.batches.course import Course
from appliance.batches.file_keys import ensure_key, find_key, forget_wrappings, rewrap
from appliance.batches.housekeeping import forget_after_restore, tidy
from appliance.batches.lines import read_line, split_lines
from appliance.batches.sealing import FileKey, Unreadable
from appliance.batches.tuning import BatchSettings
from appliance.billing.discounts import discounted, rate_sql, split_price_id
from appliance.billing.price import Price
from appliance.billing.verification import verify_ledger
from appliance.gateway.desk.desk import Left
from appliance.protocol.errors import ApiError
from appliance.protocol.meter import Counts
from bench.desk_rig import Rig
from tests.support.batching import CHAT, line, numbered

RULES = BatchSettings(min_free_bytes=0)
SECRET, OTHER_SECRET = b"a" * 32, b"b" * 32
LONGEST = 2**20


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    rig.key_id, rig.folder = rig.tenant("acme", "10"), tmp_path / "files"
    rig.folder.mkdir()
    rig.key = ensure_key(rig.store, SECRET, 1)
    yield rig
    rig.close()


def stored(rig, content):
    now = clock.now()
    file_id, _ = files.begin_upload(rig.store, RULES, 1, len(content), now)
    writer = rig.key.write(rig.folder / file_id)
    writer.write(content)
    writer.finish()
    writer.close()
    times = {"created_at": now, "expires_at": now + clock.MINUTE}
    file = files.File(id=file_id, purpose="batch", bytes=len(content), sealed_name=None, **times)
    files.keep_file(rig.store, 1, file)
    return file_id


def new_batch(rig, content):
    return batch_of(rig, stored(rig, content))


def batch_of(rig, file_id, rules=RULES):
    new = records.NewBatch(
        id=records.new_batch_id(),
        tenant_id=1,
        key_id=rig.key_id,
        endpoint=CHAT,
        input_file_id=file_id,
        output_seconds=None,
        sealed_metadata=None,
    )
    return records.add_batch(rig.store, rules, new, clock.now())


@pytest.fixture
def take_up(rig):
    courses = []

    def take_up(batch, rules=RULES):
        batch = records.find_batch(rig.store, batch.id)
        courses.append(Course(rig.store, rig.folder, rig.key, batch, rules))
        return courses[-1]

    yield take_up
    for course in courses:
        course.answers.store.close()


def admit_line(rig, batch_id="batch_1", worker=1, **sizes):
    asked = replace(rig.admission(rig.key_id, **sizes), batch_id=batch_id)
    return rig.step([(worker, asked)]).to_worker[worker][-1]


def keep(course, number, request_id):
    body = b'{"usage":{"prompt_tokens":0,"completion_tokens":0,"cost_nano":0}}'
    result = Result(number=number, custom_id=str(number), request_id=request_id, body=body)
    course.answers.put(result, "kept")


def left_to_run(course):
    return [each.number for each in chain(*course.lines_to_run(LONGEST))]


def report(rig):
    rig.pass_time(1)
    rig.step()


@given(
    st.lists(st.sampled_from(["", " ", "{}", '"é\u2028😀"', "x" * 40]), max_size=8),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.integers(1, 50),
)
def test_lines_keep_their_numbers_however_they_are_written_and_cut(texts, ending, encoding, step):
    content = ending.join(texts).encode(encoding)
    pieces = [content[start : start + step] for start in range(0, len(content), step)]
    assert [*chain(*split_lines(pieces, 30))] == [
        (number, text.encode() if len(text) < 30 else None)
        for number, text in enumerate(texts, 1)
        if text.strip()
    ]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (None, "body_too_large"),
        (b"[]", "invalid_json"),
        (line("a").replace(b"Say", b"\xe9"), "invalid_json"),
        (b'{"custom_id": "a", "body": {"a":' + b"[" * 100_000, "invalid_json"),
        (b'{"custom_id": 7, "body": {}}', "invalid_value"),
        (b'{"custom_id": "a", "body": "{}"}', "invalid_value"),
        (b'{"custom_id": "a", "method": "GET", "body": {}}', "invalid_value"),
        (b'{"custom_id": "a", "params": {}}', "unknown_field"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_no_request(text, code):
    assert read_line(1, text, CHAT).fault.code == code


def test_a_file_that_is_changed_cut_renamed_or_anothers_is_not_read(rig):
    path = rig.folder / stored(rig, b"x" * 100_000)
    whole = path.read_bytes()
    assert b"".join(rig.key.read(path)) == b"x" * 100_000
    flipped = whole[:500] + bytes([whole[500] ^ 1]) + whole[501:]
    for key, place, content in (
        (rig.key, path, flipped),
        (rig.key, path, whole[:-20]),
        (rig.key, path.with_name("file-other"), whole),
        (FileKey(b"k" * 32), path, whole),
    ):
        place.write_bytes(content)
        with pytest.raises(Unreadable):
            list(key.read(place))


def test_keys_follow_a_new_master_secret(rig):
    sealed = rig.key.seal("name", b"text")
    assert find_key(rig.store, OTHER_SECRET, 1) is None
    assert [rewrap(rig.store, SECRET, OTHER_SECRET) for _ in range(2)] == [1, 1]
    assert find_key(rig.store, SECRET, 1).unseal("name", sealed) == b"text"
    forget_wrappings(rig.store, SECRET)
    assert find_key(rig.store, SECRET, 1) is None
    assert find_key(rig.store, OTHER_SECRET, 1).unseal("name", sealed) == b"text"


def test_after_a_crash_the_ledger_says_which_kept_answers_count(rig, take_up):
    batch = new_batch(rig, numbered(3))
    first = take_up(batch)
    list(first.check(LONGEST, ()))
    settled, unsettled = (admit_line(rig, batch.id).id for _ in range(2))
    keep(first, 1, settled)
    keep(first, 2, unsettled)
    charge = rig.finish(settled, Counts(100, 0, 7))

    second = take_up(batch)
    assert not second.resolve_doubts()
    report(rig)
    assert not second.resolve_doubts(), "one request is still open"
    rig.step([(1, Left())])
    assert second.resolve_doubts()
    assert left_to_run(second) == [2, 3]

    second.stop(records.EXPIRED)
    list(second.end(LONGEST))
    batch = second.batch
    assert (batch.status, batch.completed, batch.failed) == ("expired", 1, 2)
    usage = json.loads(b"".join(rig.key.read(rig.folder / batch.output_file_id)))["response"][
        "body"
    ]
    assert usage["usage"] == {"prompt_tokens": 100, "completion_tokens": 7, "cost_nano": 85_400}
    assert batch.cost_nano == charge.cost_nano == 85_400
    assert verify_ledger(rig.store).balanced


def test_a_line_that_was_charged_while_the_store_was_away_is_not_run_again(rig, take_up):
    course = take_up(new_batch(rig, numbered(1)))
    rig.finish(admit_line(rig).id, None, "cut")
    with rig.locked_store():
        request_id = admit_line(rig, course.batch.id).id
        keep(course, 1, request_id)
        rig.finish(request_id, Counts(100, 0, 7))
        assert not course.resolve_doubts()
        assert not course.resolve_doubts()
    report(rig)
    assert course.resolve_doubts()
    assert left_to_run(course) == []


def test_a_line_is_refused_rather_than_shortened_and_leaves_half_for_live_requests(rig):
    rig.key_id = rig.tenant("poor", "0.01")
    assert admit_line(rig, max_tokens=5000).fault.code == "insufficient_balance"
    assert admit_line(rig, max_tokens=2000).max_tokens == 2000
    assert admit_line(rig, max_tokens=1000).fault.code == "funds_held"
    assert rig.admit(rig.key_id, max_tokens=1000).max_tokens == 1000


def test_sql_and_python_agree_on_discounted_rates(rig):
    for rate in (0, 1, 199, 1_400_000_001, 2**63 - 1):
        price = Price(rate, 0, 0, id=12, model="", tier=None, tenant_id=None, effective_at=0)
        for percent in (0, 1, 33, 100):
            lower = discounted(price, percent)
            assert split_price_id(lower.id) == (12, percent)
            sql = f"SELECT {rate_sql(':rate', ':id')}"
            assert rig.store.value(sql, {"rate": rate, "id": lower.id}) == lower.input_nano


def test_uploads_at_once_cannot_pass_the_quota(rig):
    rules, now = replace(RULES, quota_bytes=100), clock.now()
    assert [files.begin_upload(rig.store, rules, 1, 60, now)[1] for _ in range(2)] == [60, 40]
    with pytest.raises(ApiError, match="storage_quota_exceeded"):
        files.begin_upload(rig.store, rules, 1, 60, now)
    assert files.begin_upload(rig.store, rules, 1, 60, now + clock.DAY)[1] == 60


def test_files_expire_unless_a_batch_reads_them_and_a_restore_ends_both(rig, take_up):
    idle, batch = stored(rig, b"{}"), take_up(new_batch(rig, numbered(1))).batch
    (rig.folder / "file-orphan").touch()

    def left_after(at):
        tidy(rig.store, rig.folder, RULES, at)
        return {path.name for path in rig.folder.iterdir()}

    assert left_after(clock.now()) == {idle, batch.input_file_id, batch.id}
    later = clock.now() + 2 * clock.MINUTE
    with pytest.raises(ApiError, match="not_found"):
        files.get_file(rig.store, 1, idle, later)
    assert left_after(later) == {batch.input_file_id, batch.id}

    forget_after_restore(rig.store, later)
    assert left_after(later) == set()
    assert records.find_batch(rig.store, batch.id).stop_code == "server_restored"
    left_after(later + 31 * clock.DAY)
    assert records.find_batch(rig.store, batch.id) is None


def run_out(course):
    list(chain(course.check(LONGEST, ()), course.end(LONGEST)))
    return course.batch


def test_batches_that_waited_write_nothing_once_the_quota_is_full(rig, take_up):
    rules, bad = replace(RULES, quota_bytes=10_000), stored(rig, b"x\n" * 100)
    waiting = [batch_of(rig, bad, rules) for _ in range(2)]
    first, second = (run_out(take_up(batch, rules)) for batch in waiting)
    assert files.get_file(rig.store, 1, first.error_file_id, clock.now()).bytes > 10_000
    assert (second.status, second.stop_code) == ("failed", "storage_quota_exceeded")
    assert second.error_file_id is None


def test_one_input_cannot_make_result_files_without_end(rig, take_up):
    rules, bad = replace(RULES, max_files=1), stored(rig, b"x")
    for _ in range(2):
        run_out(take_up(batch_of(rig, bad, rules)))
    with pytest.raises(ApiError, match="storage_quota_exceeded"):
        batch_of(rig, bad, rules)


def test_a_tenant_keeps_only_so_many_ended_batches(rig, take_up):
    rules, empty = replace(RULES, max_records=2), stored(rig, b"")
    unfinished = batch_of(rig, empty, rules)
    ended = [run_out(take_up(batch_of(rig, empty, rules))) for _ in range(4)]
    kept = records.list_batches(rig.store, 1, files.Page(limit=9, oldest_first=True))
    assert [batch.id for batch in kept] == [batch.id for batch in (unfinished, *ended[2:])]
