"""The watch over simulated GPUs, with a real store."""

import contextlib
import subprocess
import sys
import threading

import pytest

from appliance import clock
from appliance.errors import Conflict, Invalid, NotFound
from appliance.fleet import gpu_book
from appliance.fleet.gpu_facts import Reading
from appliance.fleet.gpu_keeper import GpuKeeper
from appliance.fleet.gpu_orders import HoldTerms, hold_gpu, uncordon_gpu
from appliance.fleet.gpu_standing import load_records
from appliance.fleet.gpu_tuning import GpuSettings
from appliance.fleet.gpu_views import list_gpus
from appliance.fleet.gpus import discover_gpus
from appliance.simulator.gpus import (
    clear_faults,
    inject_faults,
    inject_xid,
    is_simulated,
    set_simulated_gpus,
    simulated_uuid,
)
from appliance.store.database import Store
from appliance.tenants.audit import Act
from tests.support.gpu_watching import Watching, series
from tests.support.shared_data import ROOT

A, B = simulated_uuid(0), simulated_uuid(1)


@pytest.fixture(autouse=True)
def _two_gpus(home):
    set_simulated_gpus(home, 2)


@pytest.fixture
def box(home, store):
    with Watching(home, store) as box:
        yield box


@contextlib.contextmanager
def engine_process():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as process:
        yield process.pid


def uncordon(box, name):
    return uncordon_gpu(box.store, Act("ada", clock.now()), box.settings, name)


def test_simulated_gpus_say_so_and_keep_their_domains_for_the_next_start(home):
    set_simulated_gpus(home, 5, domains=[2, 3])
    set_simulated_gpus(home, 5)
    gpus = discover_gpus(home)
    assert [gpu.domain for gpu in gpus] == [0, 0, 1, 1, 1]
    assert {(g.simulated, g.memory_bytes, g.name[:9]) for g in gpus} == {
        (True, 80 * 2**30, "Simulated")
    }
    set_simulated_gpus(home, None)
    assert not is_simulated(home)


def test_bad_simulations_are_refused(home):
    for count, domains in [(0, None), (1000, None), (4, [2, 3]), (2, [2, 0])]:
        with pytest.raises(Invalid):
            set_simulated_gpus(home, count, domains)
    with pytest.raises(NotFound):
        inject_xid(home, simulated_uuid(2), 79)
    with pytest.raises(Invalid, match="on_fire"):
        inject_faults(home, A, on_fire=True)
    assert len(discover_gpus(home)) == 2


def test_a_gpu_is_unproven_until_proven_and_then_for_good(home, store):
    with Watching(home, store) as box:
        assert (box.watch.standing(A), box.watch.is_free(A)) == ("unproven", True)
        assert box.watch.prove(A)
    with Watching(home, store) as box:
        assert [box.watch.standing(uuid) for uuid in (A, B)] == ["usable", "unproven"]
        assert len(box.events("gpu_proven")) == 1


def test_a_gpu_that_throttles_under_its_first_load_is_cordoned(box, home):
    inject_faults(home, A, throttled=True)
    box.event("gpu_fault")
    assert not box.watch.prove(A)
    assert "failed its check" in box.event("gpu_cordoned").message
    assert box.watch.standing(A) == "evacuate"


def test_heat_on_a_proven_gpu_is_only_a_warning(box, home):
    box.watch.prove(A)
    inject_faults(home, A, throttled=True)
    assert box.event("gpu_fault").severity == "warning"
    assert (box.watch.standing(A), box.view(0).health) == ("usable", "warning")
    clear_faults(home, A)
    box.event("gpu_recovered")
    assert len(box.events("gpu_fault")) == 1


def test_xid_79_from_another_process_moves_the_engine_and_outlasts_a_restart(home, store):
    script = (
        "import sys; from appliance.simulator.gpus import *; from appliance.host.home import Home;"
        "inject_xid(Home.find(sys.argv[1]), simulated_uuid(0), 79)"
    )
    with Watching(home, store) as box:
        subprocess.run([sys.executable, "-c", script, home.root], check=True, cwd=ROOT)
        [(uuid, reason, fatal)] = box.until(box.watch.take_restarts, "a restart")
        assert (uuid, "Xid 79" in reason, fatal) == (A, True, True)
    with Watching(home, store) as box:
        assert [box.watch.standing(uuid) for uuid in (A, B)] == ["evacuate", "unproven"]
        assert not box.watch.prove(A)
        [alert] = box.events("gpu_cordoned")
        assert (alert.severity, alert.subject) == ("alert", "gpu 0")
        assert all(words in alert.message for words in ("Simulated", "Reboot", "gpu uncordon 0"))
        assert "Xid 79" in box.view(0).causes[0].text


def test_a_burst_of_xids_restarts_each_engine_once(box, home):
    for engines in (1, 2):
        with engine_process() as group:
            box.watch.set_engine_processes({A: group})
            for _ in range(50):
                inject_xid(home, A, 13)
            assert [fatal for *_, fatal in box.until(box.watch.take_restarts, "one")] == [False]
            box.until(lambda: len(box.events("gpu_fault")) == engines, "its event")  # noqa: B023
    assert (box.watch.standing(A), box.watch.take_restarts()) == ("unproven", [])


def test_a_lost_gpu_and_its_xid_are_one_fault(box, home):
    with engine_process() as group:
        box.watch.set_engine_processes({A: group})
        inject_faults(home, A, lost=True)
        box.until(box.watch.take_restarts, "a restart")
        inject_xid(home, A, 79)
        assert "Xid 79" in box.event("gpu_fault").message
        assert (box.watch.take_restarts(), len(box.events("gpu_cordoned"))) == ([], 1)


@pytest.mark.parametrize(
    ("fault", "standing", "advice"),
    [
        ({"lost": True}, "evacuate", "Reboot"),
        ({"recovery": "reset"}, "evacuate", f"--gpu-reset -i {A}"),
        ({"recovery": "reboot"}, "evacuate", "Reboot"),
        ({"remap_failed": True}, "evacuate", "replacing"),
        ({"remap_pending": True}, "cordoned", "Reset"),
    ],
)
def test_a_lasting_fault_must_end_before_the_gpu_comes_back(box, home, fault, standing, advice):
    box.watch.prove(A)
    inject_faults(home, A, **fault)
    assert advice in box.event("gpu_cordoned").message
    assert box.watch.standing(A) == standing
    with pytest.raises(Conflict, match=advice):
        uncordon(box, "0")
    clear_faults(home, A)
    box.until(lambda: not box.view(0).troubles, "the fault to end")
    assert box.watch.standing(A) == standing
    uncordon(box, "0")
    box.until(lambda: box.watch.standing(A) == "unproven", "the uncordon")
    assert box.watch.prove(A)


def test_ecc_errors_count_when_they_rise_even_while_no_one_watches(home, store):
    inject_faults(home, A, uncorrected_ecc=1)
    with Watching(home, store) as box:
        box.event("gpu_cordoned")
        uncordon(box, A)
    with Watching(home, store) as box:
        assert box.watch.prove(A)
    inject_faults(home, A, uncorrected_ecc=2)
    with Watching(home, store) as box:
        assert box.watch.standing(A) == "evacuate"


def test_a_gpu_is_free_only_by_a_reading_from_after_its_engine(box, home):
    with engine_process() as group:
        assert box.watch.is_free(A)
        box.watch.set_engine_processes({A: group})
        assert not box.watch.is_free(A)
        inject_faults(home, A, leak=True)
    box.watch.set_engine_processes({})
    assert not box.watch.is_free(A)
    assert "72.0 GiB is in use" in box.event("gpu_fault").message
    assert not box.watch.is_free(A)
    for _ in range(2):
        box.watch.set_aside(A, "its memory was never freed")
    assert "never freed" in box.event("gpu_cordoned").message
    clear_faults(home, A)
    box.until(lambda: box.watch.is_free(A), "the memory")
    assert (box.watch.standing(A), len(box.events("gpu_cordoned"))) == ("cordoned", 1)


def test_an_engines_own_memory_is_no_trouble_once_it_has_gone(box):
    with engine_process() as group:
        box.watch.set_engine_processes({A: group})
        box.until(lambda: box.view(0).reading.used_bytes, "its memory")
    assert (box.view(0).engine, box.view(0).troubles) == (None, [])


def test_a_foreign_process_is_named_and_waited_for(box, home):
    inject_faults(home, A, foreign_pid=4242)
    assert "pid 4242" in box.event("gpu_fault").message
    assert (box.watch.is_free(A), box.watch.is_free(B)) == (False, True)
    clear_faults(home, A)
    box.until(lambda: box.watch.is_free(A), "the process to go")


def test_stale_telemetry_is_unknown_and_proves_nothing(home, store):
    with Watching(home, store, stale_seconds=0.2) as box:
        box.until(lambda: any(view.sources for view in box.listed().gpus[:1]), "a first reading")
        inject_faults(home, A, stale=True)
        stale_at = clock.now() + clock.SECOND // 5
        box.until(lambda: clock.now() > stale_at, "the last reading to age")
        box.until(lambda: "gpu 0" in [e.subject for e in box.events("gpu_fault")], "a warning")
        view = box.view(0)
        assert (view.health, view.reading, view.sources[0].stale) == ("unknown", Reading(), True)
        assert (box.watch.is_free(A), box.watch.prove(A)) == (False, False)


def test_readings_go_stale_in_the_store_when_the_controller_has_gone(box, store):
    assert box.view(0).health == "ok"
    later = list_gpus(store, box.settings, clock.now() + clock.MINUTE).gpus[0]
    assert (later.health, later.reading.celsius) == ("unknown", None)
    assert later.sources[0].age_seconds >= 60


def test_a_proof_never_undoes_an_operators_cordon(box, store):
    hold_gpu(store, Act("ada", clock.now()), box.settings, "0", "cordoned", HoldTerms())
    box.watch.prove(A)
    box.watch.prove(B)
    box.event("gpu_proven")
    box.until(lambda: box.watch.standing(A) == "cordoned", "the cordon")
    assert load_records(store)[A].standing == "cordoned"


def test_a_fault_just_after_an_uncordon_is_not_lost(box, home):
    inject_xid(home, A, 119)
    box.event("gpu_cordoned")
    uncordon(box, A)
    inject_xid(home, A, 119)
    box.until(lambda: len(box.events("gpu_cordoned")) == 2, "a second alert")
    assert box.view(0).standing == "evacuate"


@contextlib.contextmanager
def cordon_unheard(box, home, monkeypatch):
    """A cordon is in the store, and the watch has yet to hear that its write went through."""
    write, heard = gpu_book.BookWriter.write, threading.Event()

    def write_and_wait(writer, batch):
        outcome = write(writer, batch)
        if batch.changes:
            heard.wait()
        return outcome

    monkeypatch.setattr(gpu_book.BookWriter, "write", write_and_wait)
    try:
        inject_xid(home, A, 119)
        box.event("gpu_cordoned")
        yield
    finally:
        heard.set()


def test_a_watch_that_stops_just_after_an_uncordon_does_not_undo_it(home, store, monkeypatch):
    with Watching(home, store) as box, cordon_unheard(box, home, monkeypatch):
        uncordon(box, A)
    assert (box.view(0).standing, len(box.events("gpu_cordoned"))) == ("unproven", 1)


def test_a_fault_that_returns_before_the_watch_has_heard_of_its_write(box, home, monkeypatch):
    with cordon_unheard(box, home, monkeypatch):
        uncordon(box, A)
        inject_xid(home, A, 119)
        inject_xid(home, B, 119)
        box.until(lambda: box.watch.standing(B) == "evacuate", "both Xids to be taken")
    box.until(lambda: box.view(1).standing == "evacuate", "the next write")
    assert box.view(0).standing == "evacuate"


def test_repeats_of_a_fault_do_not_pile_up_while_writes_fail(home):
    book = gpu_book.GpuBook({})
    keeper = GpuKeeper(GpuSettings(), book, [], 0)
    keeper.take_inventory(discover_gpus(home), 0)
    for now in range(3):
        book.batch(None)
        keeper.take_xid(A, 119, now)
        book.not_written()
    assert len(book.batch(None).changes) == 1


@contextlib.contextmanager
def locked(home):
    with Store(home.store, wait=30) as other, other.write():
        yield


@contextlib.contextmanager
def full(home):
    """Each event needs more pages than the watch's connection is allowed."""
    with Store(home.store, wait=30) as other:
        other.execute("CREATE TABLE ballast (bytes BLOB)")
        other.execute(
            """CREATE TRIGGER fill AFTER INSERT ON events
            BEGIN INSERT INTO ballast VALUES (zeroblob(2000000)); END"""
        )
        yield
        other.execute("DROP TRIGGER fill")


@pytest.mark.parametrize("outage", [locked, full])
def test_faults_are_acted_on_while_the_store_is_away(home, store, outage, caplog, monkeypatch):
    class Small(Store):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.execute(f"PRAGMA max_page_count = {self.value('PRAGMA page_count') + 20}")

    monkeypatch.setattr(gpu_book, "Store", Small)
    with Watching(home, store) as box:
        with outage(home):
            inject_xid(home, A, 79)
            box.until(box.watch.take_restarts, "a restart")
            box.until(lambda: "will be written later" in caplog.text, "a failed write")
            assert (box.watch.standing(A), box.watch.prove(B)) == ("evacuate", True)
            assert box.view(0).standing == "unproven"
        box.event("gpu_proven")
        assert [view.standing for view in box.listed().gpus] == ["evacuate", "usable"]
        assert len(box.events("gpu_cordoned")) == 1


def test_an_idle_watch_does_not_write_at_every_reading(home, store):
    with Watching(home, store, stale_seconds=3600) as box:
        box.until(lambda: all(view.sources for view in box.listed().gpus), "first readings")
        inject_xid(home, A, 43)
        box.event("gpu_fault")
        version, turns = store.value("PRAGMA data_version"), iter(range(30, -1, -1))
        box.until(lambda: next(turns) == 0, "some turns of the loop")
        assert store.value("PRAGMA data_version") == version


def test_fewer_simulated_gpus_raise_no_alarm(home, store):
    with Watching(home, store):
        pass
    set_simulated_gpus(home, 1)
    with Watching(home, store) as box:
        box.until(lambda: len(box.listed().gpus) == 1, "the list")
        assert ([gpu.uuid for gpu in box.watch.gpus()], box.events("gpu_missing")) == ([A], [])


def test_a_simulated_box_never_scrapes(home, store, exporter):
    exporter.text = series(A, ROW_REMAP_FAILURE=1)
    with Watching(home, store, dcgm_url=exporter.url) as box:
        for number in range(1, 6):
            inject_xid(home, A, 1000 + number)
            box.until(lambda: len(box.events("gpu_fault")) == number, "a turn")  # noqa: B023
    assert exporter.scrapes == 0


def test_a_gpu_is_not_blamed_for_having_no_reading_just_after_a_release(home):
    set_simulated_gpus(home, 1)
    keeper = GpuKeeper(GpuSettings(), gpu_book.GpuBook({}), [], 0)
    keeper.released = True
    keeper.take_inventory(discover_gpus(home), clock.MINUTE)
    assert (keeper.prove(A, clock.MINUTE), keeper.standing(A)) == (False, "unproven")
    assert (keeper.prove(A, 2 * clock.MINUTE), keeper.standing(A)) == (False, "evacuate")
