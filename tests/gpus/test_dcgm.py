"""Lines with a fault or a 4.9 name are constructed. Only the shared samples are real output."""

import asyncio
import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.errors import Unavailable
from appliance.fleet.dcgm import METRICS, Scraped, parse, scrape
from appliance.fleet.gpu_facts import Reading
from appliance.shipped import shipped_folder
from tests.support.gpu_watching import series
from tests.support.shared_data import shared

OLD = {
    "GPU_UTIL": 50,
    "FB_USED": 3072,
    "GPU_TEMP": 61,
    "POWER_USAGE": "350.500000",
    "XID_ERRORS": 79,
    "ROW_REMAP_FAILURE": 1,
    "UNCORRECTABLE_REMAPPED_ROWS": 4,
}
NEW = {
    "GPU_UTIL_RATIO": 0.5,
    "FB_USED_BYTES": "3.221225472e+09",
    "GPU_TEMP_CELSIUS": 61,
    "BOARD_POWER_WATTS": 350.5,
    "XID_ERROR": 79,
    "ROW_REMAP_FAILED": 1,
    "ROW_REMAP_UNCORRECTABLE_TOTAL": 4,
}


def test_a_real_scrape_of_an_l40s():
    [found] = parse(shared("dcgm-samples/l40s-default-counters.prom").read_text()).values()
    reading = Reading(
        used_bytes=0,
        busy_percent=0,
        celsius=32,
        watts=35.686,
        remapped_rows=0,
        remap_failed=False,
        pcie_replays=0,
    )
    assert found == Scraped(reading, xid=0)


def test_a_real_scrape_of_eight_h100s():
    found = parse(shared("dcgm-samples/h100x8-excerpt.prom").read_text())
    assert [gpu.reading.celsius for gpu in found.values()] == [30, 29, 26, 29, 28, 26, 28, 26]
    assert found["GPU-c4529c8d-69c4-b61d-e0bc-7b2460096005"].reading.watts == 113.611


@pytest.mark.parametrize("values", [OLD, NEW], ids=["to 4.8", "from 4.9"])
def test_both_generations_read_the_same(values):
    reading = Reading(
        used_bytes=3 * 2**30,
        busy_percent=50,
        celsius=61,
        watts=350.5,
        remapped_rows=4,
        remap_failed=True,
    )
    assert parse(series("GPU-a", **values)) == {"GPU-a": Scraped(reading, 79)}


def test_the_counters_that_are_off_by_default():
    text = series(
        "GPU-a",
        ECC_SBE_VOL_TOTAL=8,
        ECC_DBE_VOL_TOTAL=1,
        ROW_REMAP_PENDING=1,
        CLOCKS_EVENT_REASONS=9,
    )
    assert parse(text)["GPU-a"].reading == Reading(
        corrected_ecc=8, uncorrected_ecc=1, remap_pending=True, throttles=("hardware slowdown",)
    )


@pytest.mark.parametrize(
    "blank",
    [
        *(first + n for first in (2147483632, 9223372036854775792, 2.0**47) for n in (0, 3)),
        *("9.223372036854776e+18", "NaN", "+Inf", "-1", "N/A"),
    ],
)
def test_a_blank_is_unknown_and_never_a_fault(blank):
    assert parse(series("GPU-a", **dict.fromkeys(METRICS, blank))) == {}


def test_two_gib_is_no_blank_and_no_sensor_is_not_cold():
    text = series("GPU-a", FB_USED_BYTES=2**31, GPU_TEMP_CELSIUS=0)
    assert parse(text)["GPU-a"].reading == Reading(used_bytes=2**31)


def test_awkward_labels_timestamps_and_mig_instances():
    text = (
        'DCGM_FI_DEV_XID_ERRORS{err_msg="a \\"b\\", {c} UUID=\\"x\\"",UUID="GPU-a"} 48 1700000000\n'
        'DCGM_FI_DEV_ROW_REMAP_FAILURE{UUID="GPU-a",GPU_I_ID="1"} 1\r\n'
        'DCGM_FI_DEV_ROW_REMAP_FAILURE{UUID="GPU-a",GPU_I_ID="2"} 0\n'
        '# DCGM_FI_DEV_GPU_TEMP{UUID="GPU-a"} 99\n'
        'DCGM_FI_DEV_GPU_TEMP{gpu="0"} 99\n'
    )
    assert parse(text) == {"GPU-a": Scraped(Reading(remap_failed=True), 48)}


@given(st.sampled_from(list(METRICS)), st.floats() | st.integers() | st.text())
def test_a_bad_value_costs_no_other_line(name, value):
    text = series("GPU-a", **{name: value}) + series("GPU-b", GPU_TEMP=40)
    assert parse(text)["GPU-b"].reading.celsius == 40


@pytest.mark.parametrize(("release", "own", "other"), [("4.8", OLD, NEW), ("4.9", NEW, OLD)])
def test_a_counters_file_asks_for_what_we_read_under_its_own_names(release, own, other):
    lines = (shipped_folder("systemd") / f"dcgm-counters-{release}.csv").read_text().splitlines()
    rows = list(csv.reader(line for line in lines if line and not line.startswith("#")))
    assert {(len(row), row[1].strip()) for row in rows} == {(3, "gauge"), (3, "counter")}
    names = {row[0].removeprefix("DCGM_FI_DEV_") for row in rows}
    assert own.keys() <= names <= METRICS.keys() - other.keys()
    fields = {field for field, _ in METRICS.values()}
    assert fields - {METRICS[name][0] for name in names} <= {"throttles"}


def test_scraping(exporter):
    exporter.text = series("GPU-a", GPU_TEMP=40)
    assert asyncio.run(scrape(exporter.url))["GPU-a"].reading.celsius == 40
    exporter.text = "#" * 5 * 2**20
    with pytest.raises(Unavailable, match="over 4 MiB"):
        asyncio.run(scrape(exporter.url))
    exporter.status = 500
    with pytest.raises(Unavailable, match="500"):
        asyncio.run(scrape(exporter.url))
