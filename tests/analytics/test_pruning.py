import asyncio
import json
import shutil
import uuid

import pytest
from msgspec import structs

from appliance.analytics import pruning
from appliance.analytics.export import export, writing
from appliance.analytics.folder import UsageFolder
from appliance.analytics.history import load_history
from appliance.analytics.keeper import UsageKeeper
from appliance.analytics.sources import REQUESTS
from appliance.billing import account_views, credit
from appliance.billing.request_records import request_record
from appliance.billing.verification import verify_ledger
from appliance.clock import DAY, MINUTE
from appliance.errors import Conflict, Invalid, NotFound
from appliance.gateway.store_pool import StorePool
from appliance.host.backup.making import make_backup
from appliance.host.home import Home
from appliance.host.locks import Lock
from appliance.protocol.errors import ApiError
from appliance.store.database import Store
from tests.support.backups import members, repack, restore
from tests.support.bookkeeping import COST, act, admit, at, serve, settle
from tests.support.usage_folder import DAYS, NOW, ask, keep_up, serve_days


def kept(store):
    return [day for (day,) in store.execute("SELECT day FROM requests ORDER BY seq")]


def generated(moment, **columns):
    """With an id as the gateway mints it."""
    request_id = str(uuid.UUID(int=at(moment) // 1000 << 80 | 0x7000_8000_0000_0000_0001))
    counts = {"prompt_tokens": 1000, "completion_tokens": 100}
    where = {"tenant_id": 1, "key_id": "key-1", "model": "chat", "pool_id": 1, "price_id": 1}
    return {"id": request_id, "admitted_at": at(moment), **counts, **where, **columns}


def alter(home, day, lines):
    with writing(home, NOW) as writer:
        writer.replace(writer.folder.parts("requests", day)[0], REQUESTS, lines)


def lines_of(store, day):
    return [line for (line,) in store.execute(f"{REQUESTS.select()} WHERE day = ?", [day])]


def test_old_rows_leave_and_lookups_and_refunds_still_find_them(home, store):
    load_history(store, [old := generated("2031-01-30T23:59:59.999")])
    ids = [old["id"], *serve_days(store)]
    records = [request_record(store, one) for one in ids]
    generation = account_views.generation(store, 1, None, old["id"])
    keep_up(home, store)
    assert kept(store) == [DAYS[-1]] * 2
    assert store.value("SELECT records_from FROM box") == "2031-02-07"
    assert [request_record(store, one) for one in ids] == records
    assert account_views.generation(store, 1, None, old["id"]) == generation
    with pytest.raises(NotFound):
        account_views.generation(store, 2, None, old["id"])
    refund = credit.Refund(request_id=ids[1])
    assert credit.refund(store, act(DAYS[-1]), refund).amount_nano == COST
    with pytest.raises(Conflict, match="left to refund"):
        credit.refund(store, act(DAYS[-1]), refund)
    with pytest.raises(NotFound):
        credit.refund(store, act(DAYS[-1]), credit.Refund(request_id="it's no id"))
    assert verify_ledger(store).archived_requests == 5


@pytest.mark.parametrize(
    "change", [lambda rows: rows[:1], lambda rows: [r.replace("completed", "cut") for r in rows]]
)
def test_a_row_stays_unless_its_export_is_the_same(home, store, change):
    serve_days(store)
    export(home, store, NOW)
    alter(home, DAYS[0], change(lines_of(store, DAYS[0])))
    with pytest.raises(Conflict, match="so they stay in the store"):
        keep_up(home, store)
    assert len(kept(store)) == 6


def test_without_that_check_the_row_would_be_lost(home, store, monkeypatch):
    monkeypatch.setattr(pruning, "_require_exported", lambda *_: None)
    serve_days(store)
    export(home, store, NOW)
    alter(home, DAYS[0], lines_of(store, DAYS[0])[:1])
    keep_up(home, store)
    assert "its requests in the usage folder give 1" in verify_ledger(store).mismatch


def test_verification_finds_a_double_a_changed_cost_and_a_lost_or_damaged_file(home, store):
    serve_days(store)
    lines = lines_of(store, DAYS[0])
    keep_up(home, store)
    alter(home, DAYS[0], [*lines, lines[0]])
    assert "in the usage folder give 3" in verify_ledger(store).mismatch
    alter(home, DAYS[0], [line.replace(str(COST), "1") for line in lines])
    assert "does not cost what its counts give" in verify_ledger(store).mismatch
    [file] = UsageFolder(home.usage).parts("requests", DAYS[0])
    file.write_bytes(b"rubbish")
    assert "cannot be read" in verify_ledger(store).mismatch
    shutil.rmtree(home.usage)
    assert "in the usage folder give 0" in verify_ledger(store).mismatch


def test_a_request_settled_on_a_day_already_pruned_is_counted_once(home, store):
    late = admit(store, f"{DAYS[0]}T09:00")
    serve_days(store)
    keep_up(home, store)
    settle(store, DAYS[-1], late)
    assert verify_ledger(store).balanced
    serve(store, DAYS[-1])
    keep_up(home, store)
    found = verify_ledger(store)
    assert (found.balanced, found.requests, found.archived_requests) == (True, 3, 5)


def test_lines_of_an_unfinished_batch_stay(home, store):
    terms = {"tenant_id": 1, "key_id": "key-1", "endpoint": "chat", "input_file_id": "file"}
    store.insert("batches", id="batch-1", created_at=0, expires_at=NOW, **terms)
    halved = {"input_nano": 700_000_000, "cached_nano": 130_000_000, "output_nano": 2_200_000_000}
    line = structs.replace(admit(store, DAYS[0]), batch_id="batch-1", price_id=-1050, **halved)
    settle(store, DAYS[0], line)
    serve_days(store)
    keep_up(home, store)
    assert kept(store) == [DAYS[0], DAYS[-1], DAYS[-1]]
    assert verify_ledger(store).balanced
    store.update("batches", "batch-1", ended_at=NOW)
    keep_up(home, store)
    assert kept(store) == [DAYS[-1]] * 2
    assert verify_ledger(store).balanced
    shown = "SELECT price_id, discount_percent, cost_nano FROM usage WHERE batch_id = 'batch-1'"
    assert ask(home, shown) == [(1, 50, COST // 2)]


def test_the_controllers_rounds_prune_soon_after_the_start(home, store):
    serve_days(store)
    keeper = UsageKeeper(home, pruning.UsageSettings())
    keeper.round(store, NOW)
    assert len(kept(store)) == 6
    keeper.round(store, NOW + 2 * MINUTE)
    assert kept(store) == [DAYS[-1]] * 2


def test_a_tenant_that_asks_for_a_record_in_a_damaged_file_is_told_to_try_again(home, store):
    load_history(store, [old := generated("2031-01-30T10:00")])
    serve_days(store)
    keep_up(home, store)
    UsageFolder(home.usage).parts("requests", "2031-01-30")[0].write_bytes(b"damaged")
    asked = StorePool(home).read(1, lambda s: account_views.generation(s, 1, None, old["id"]))
    with pytest.raises(ApiError) as raised:
        asyncio.run(asked)
    assert raised.value.fault.code == "store_unavailable"


def test_nothing_is_pruned_during_a_backup(home, store):
    serve_days(store)
    export(home, store, NOW)
    with Lock.wait(home.lock("backup")):
        assert not pruning.prune(home, store, pruning.UsageSettings(), NOW)
    assert len(kept(store)) == 6


def test_events_and_refusals_leave_the_store_too(home, store):
    for moment in (NOW - 40 * DAY, NOW):
        store.insert("events", at=moment, severity="info", kind="k", subject="s", message="m")
        store.insert("refusals", minute_at=moment, tenant_id=1, pool_id=0, code="c", count=2)
    store.execute("UPDATE refusals SET count = count + 3")
    store.execute("UPDATE refusals SET count = count + 1 WHERE minute_at = ?", [NOW])
    keep_up(home, store)
    assert store.execute("SELECT at FROM events").fetchall() == [(NOW,)]
    for table in ("refusals", "refusal_rises"):
        assert store.value(f"SELECT min(minute_at) FROM {table}") == NOW
    assert ask(home, "SELECT count(*) FROM events") == [(2,)]
    assert ask(home, "SELECT tenant, count FROM refusals ORDER BY day") == [
        ("acme", 5),
        ("acme", 6),
    ]


def test_history_ends_by_the_time_that_the_books_believe_and_no_file_vanishes(home, store):
    serve_days(store)
    keep_up(home, store)
    files = UsageFolder(home.usage).files()
    store.execute("UPDATE box SET believed_at = ?", [NOW])
    keep_up(home, store, NOW + 400 * DAY, history_days=9)
    assert ask(home, "SELECT min(day)::VARCHAR, count(*) FROM usage") == [(DAYS[1], 4)]
    assert ask(home, "SELECT sum(revenue_nano) FROM daily_revenue") == [(6 * COST,)]
    assert UsageFolder(home.usage).files() == files
    assert verify_ledger(store).balanced


def test_a_backup_restored_on_another_path_has_pruned_and_unexported_rows(home, store, tmp_path):
    ids = serve_days(store)
    keep_up(home, store)
    ids.append(serve(store, DAYS[-1]))
    made = make_backup(home, tmp_path / "box.tar.gz", None)
    assert (made.ledger.balanced, made.ledger.archived_requests, made.left_out) == (True, 4, [])
    record, accounts = request_record(store, ids[0]), store.rows(dict, "SELECT * FROM accounts")
    store.close()
    shutil.rmtree(home.root)
    new = Home(tmp_path / "another" / "home")
    restore(new, tmp_path / "box.tar.gz", None)
    with Store(new.store) as restored:
        assert request_record(restored, ids[0]) == record
        assert restored.rows(dict, "SELECT * FROM accounts") == accounts
        assert verify_ledger(restored).balanced
    assert ask(new, "SELECT request_id FROM usage ORDER BY seq") == [(one,) for one in ids]
    assert {path.stat().st_mode & 0o777 for path in new.usage.rglob("*")} == {0o750, 0o640}


def test_a_backup_of_the_first_format_replaces_a_later_folder(home, store, tmp_path):
    ids = serve_days(store)
    make_backup(home, file := tmp_path / "box.tar.gz", None)
    index = json.loads(members(file)["backup.json"])
    usage = [name for name in index["files"] if name.startswith("usage/")]
    index |= {"format": 1, "files": {"control.db": index["files"]["control.db"]}}
    repack(file, {"backup.json": json.dumps(index).encode()} | dict.fromkeys(usage))
    serve_days(store)
    export(home, store, NOW)
    store.close()
    restore(home, file, None)
    assert ask(home, "SELECT request_id FROM usage ORDER BY seq") == [(one,) for one in ids]
    assert len(list(home.root.glob("replaced-*/usage/requests/day=2031*"))) == 3


def test_generated_history_is_booked_whole_or_not_at_all(store):
    assert load_history(store, [generated(day) for day in DAYS]) == 3
    for wrong, error in (({"prompt_tokens": 10**13}, Conflict), ({"cost_nano": 1}, Invalid)):
        with pytest.raises(error):
            load_history(store, [generated("2031-03-01"), generated("2031-03-02", **wrong)])
    found = verify_ledger(store)
    assert (found.balanced, found.requests) == (True, 3)
