"""Which readings and Xids are news, on a clock that the test holds."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.clock import DAY, MINUTE, SECOND
from appliance.errors import Invalid
from appliance.fleet.gpu_facts import Reading
from appliance.fleet.gpu_health import GpuHealth, Telemetry
from appliance.fleet.gpu_tuning import GpuSettings
from appliance.fleet.xids import xid_fault
from appliance.host.settings import load_settings

START = 1000 * DAY
IDLE = Reading(used_bytes=0)


@pytest.fixture
def health():
    return GpuHealth(GpuSettings(), Telemetry(), START)


def read(health, seconds, reading):
    at = START + seconds * SECOND
    health.take_reading("nvml", reading, at, health.engine)
    began, ended = health.take_warnings(at + 1)
    return [fault.key for fault in began], ended


def gauge(health, minutes, xid):
    return health.take_scrape(Reading(), xid, START + minutes * MINUTE)


@pytest.mark.parametrize(
    ("xids", "hold", "ends_engine", "advice"),
    [
        ((8, 13, 31, 41, 72, 86, 94, 105, 135, 139), None, True, "keeps coming back"),
        ((46, 48, 62, 64, 95, 109, 119, 120, 140, 158), "evacuate", True, "Reset"),
        ((79,), "evacuate", True, "Reboot"),
        ((151,), "evacuate", True, "virtual machine"),
        ((74, 144, 150), "evacuate", False, "links"),
        ((54,), "evacuate", False, "cables"),
        ((0, 999, 2**63), None, False, "catalogue"),
    ],
)
def test_each_xid_has_its_action(xids, hold, ends_engine, advice):
    for fault in map(xid_fault, xids):
        assert (fault.hold, fault.ends_engine, advice in fault.remedy) == (hold, ends_engine, True)


def test_harmless_xids_lead_to_nothing():
    faults = map(xid_fault, (37, 43, 45, 63, 92, 121, 154, 161))
    assert {(f.hold, f.ends_engine, f.remedy) for f in faults} == {(None, False, "")}


def test_the_drivers_recovery_action_comes_before_the_tables(health):
    read(health, 0, Reading(recovery="reboot"))
    assert health.take_xid(119, START).remedy == "Reboot the box"


def test_an_xid_from_before_the_first_scrape_is_told_and_not_acted_on(health):
    fault = gauge(health, 0, 79)
    assert (fault.hold, fault.ends_engine, "unknown age" in fault.what) == (None, False, True)
    assert gauge(health, 600, 79) is None
    assert gauge(health, 601, 48).hold == "evacuate"


def test_a_gauge_that_blinks_is_no_new_xid_but_one_that_was_cleared_is(health):
    gauge(health, 0, 79)
    assert [gauge(health, 60, 0), gauge(health, 61, 79)] == [None, None]
    assert [gauge(health, 70, 0), gauge(health, 80, 0)] == [None, None]
    assert gauge(health, 81, 79).hold == "evacuate"


def test_an_echo_is_known_however_late_the_next_scrape(health):
    gauge(health, 0, 0)
    assert health.take_xid(119, START)
    assert gauge(health, 600, 119) is None
    assert gauge(health, 601, 120)
    assert gauge(health, 602, 119)


def test_the_driver_can_be_the_echo_once(health):
    gauge(health, 0, 0)
    assert gauge(health, 1, 119)
    assert health.take_xid(119, START + MINUTE + SECOND) is None
    assert health.take_xid(119, START + MINUTE + 2 * SECOND)


@given(st.lists(st.tuples(st.sampled_from([48, 79, 119]), st.integers(0, 3)), max_size=8))
def test_the_gauge_adds_nothing_to_what_the_driver_reported(steps):
    health, minute = GpuHealth(GpuSettings(), Telemetry(), START), 0
    gauge(health, 0, 0)
    for xid, scrapes in steps:
        assert health.take_xid(xid, START + minute * MINUTE)
        for _ in range(scrapes):
            minute += 3
            assert gauge(health, minute, xid) is None


def test_ecc_counts_from_zero_again_after_a_reset(health):
    def rose(count):
        read(health, 0, Reading(uncorrected_ecc=count))
        return health.take_ecc_rise(START) is not None

    assert [rose(n) for n in (0, 3, 3, None, 3, 0, 1)] == [0, 1, 0, 0, 0, 0, 1]


def test_heat_must_last_to_be_told_and_must_stay_away_to_have_ended(health):
    hot = Reading(celsius=90, slowdown_celsius=89)
    story = [(0, hot), (10, IDLE), (20, hot), (30, hot), (40, hot), (45, IDLE), (50, hot)]
    told = [read(health, *step) for step in [*story, (60, IDLE), (70, IDLE)]]
    assert {n: news for n, news in enumerate(told) if any(news)} == {
        4: (["heat"], []),
        8: ([], ["heat"]),
    }


def test_the_power_cap_and_a_blip_of_the_clocks_fail_no_check(health):
    read(health, 0, Reading(throttles=("power cap",)))
    assert health.objection(START + SECOND) is None
    read(health, 1, Reading(throttles=("hardware slowdown",)))
    assert health.objection(START + 2 * SECOND) is None
    read(health, 2, Reading(throttles=("hardware slowdown",)))
    assert "power supplies" in health.objection(START + 3 * SECOND).remedy


def test_a_reading_that_was_begun_before_the_engine_went_frees_nothing(health):
    health.set_engine(7)
    health.set_engine(None)
    health.take_reading("nvml", IDLE, START, 7)
    assert not health.is_free(START)
    health.take_reading("nvml", IDLE, START, None)
    assert [health.is_free(START + s * SECOND) for s in (-1, 0, 19, 20)] == [0, 1, 1, 0]


def test_the_exporter_neither_frees_a_gpu_nor_speaks_for_a_lost_one(health):
    health.take_scrape(Reading(used_bytes=0, celsius=30), 0, START)
    assert not health.is_free(START)
    read(health, 0, Reading(lost=True))
    assert health.telemetry.reading(START) == Reading(lost=True)


@pytest.mark.parametrize(
    "line",
    [
        'dcgm_url = "localhost:9400"',
        'dcgm_url = "http://a:b/"',
        "poll_seconds = 10",
        "poll_seconds = 0",
    ],
)
def test_bad_settings_name_their_section(home, line):
    home.settings.write_text(f"[gpus]\n{line}\n")
    with pytest.raises(Invalid, match="gpus"):
        load_settings(home)


def test_the_latest_kinds_of_xid_are_kept_with_when_each_was_last_raised():
    health = GpuHealth(GpuSettings(), Telemetry(), 0)
    for at, xid in enumerate([13, 31, 43, 45, 63, 94, 43]):
        health.take_xid(xid, at)
    assert health.telemetry.last_xids == ((31, 1), (45, 3), (63, 4), (94, 5), (43, 6))
