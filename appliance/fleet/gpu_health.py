"""Follows one GPU's readings and Xids, and says which are news. Pure: it is handed the time.

Times are the wall clock's, since they are stored. A reading from the future counts as stale.
"""

from msgspec import Struct, structs

from appliance.clock import MINUTE, SECOND, Micros
from appliance.fleet.gpu_facts import Reading
from appliance.fleet.gpu_faults import Fault, ecc_fault, lasting_faults, occupation, strains
from appliance.fleet.gpu_tuning import GpuSettings
from appliance.fleet.xids import xid_fault

DCGM = "dcgm"
# dcgm-exporter repeats what the driver told us, a refresh and a scrape later.
_ECHO = 5 * MINUTE
# One bad kernel raises the same Xid hundreds of times.
_BURST = MINUTE
_XIDS_KEPT = 5


class Sample(Struct, frozen=True):
    source: str
    at: Micros
    stale_at: Micros
    reading: Reading
    had_engine: bool = False

    def is_fresh(self, now: Micros) -> bool:
        return self.at <= now < self.stale_at


class Telemetry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that must outlive the controller, so that no fault is missed or acted on twice."""

    driver: Sample | None = None
    dcgm: Sample | None = None
    uncorrected_ecc: int = 0
    # dcgm-exporter's gauge holds the last Xid for ever, so only a change is news. 0 is no Xid.
    dcgm_xid: int | None = None
    dcgm_xid_gone_at: Micros | None = None
    # When the driver reported each Xid that dcgm-exporter has yet to repeat.
    driver_xids: dict[int, Micros] = {}
    # When each of the latest kinds of Xid was last raised, oldest first.
    last_xids: tuple[tuple[int, Micros], ...] = ()

    def samples(self) -> list[Sample]:
        return [sample for sample in (self.driver, self.dcgm) if sample]

    def reading(self, now: Micros) -> Reading:
        """The driver's fresh values, and dcgm-exporter's, which lag, where it has none."""
        known: dict[str, object] = {}
        for sample in reversed(self.samples()):
            if sample.is_fresh(now):
                if sample.reading.lost:
                    return sample.reading
                known |= {k: v for k, v in structs.asdict(sample.reading).items() if v is not None}
        return structs.replace(Reading(), **known)


class GpuHealth:
    def __init__(self, settings: GpuSettings, telemetry: Telemetry, now: Micros) -> None:
        self.telemetry = telemetry
        self._settings = settings
        self._watched_since = now
        self._engine: int | None = None
        # Whether the driver's last reading was begun with the present engine, or the present lack.
        self._read_since_change = False
        self._told_xids: dict[int, Micros] = {}
        self._dcgm_was_first: tuple[int, Micros] = (0, 0)
        self._troubled_since: dict[str, Micros] = {}
        # When each trouble that the operator was told of was last seen.
        self._warned: dict[str, Micros] = {}

    @property
    def engine(self) -> int | None:
        return self._engine

    def set_engine(self, group: int | None) -> None:
        self._engine = group
        self._read_since_change = False
        if group is not None:
            self._told_xids.clear()

    def take_reading(self, source: str, reading: Reading, at: Micros, engine: int | None) -> None:
        """`at` and `engine` are as they were when the call began."""
        stale_at = at + round(self._settings.stale_seconds * SECOND)
        self._change(driver=Sample(source, at, stale_at, reading, engine is not None))
        self._read_since_change = engine == self._engine

    def take_scrape(self, reading: Reading, xid: int, at: Micros) -> Fault | None:
        stale_at = at + round(self._settings.dcgm_stale_seconds * SECOND)
        before, heard = self.telemetry.dcgm_xid, self.telemetry.driver_xids
        self._change(
            dcgm=Sample(DCGM, at, stale_at, reading, self._engine is not None),
            # They lapse only here, so that the echo is known however long the exporter was away.
            driver_xids={x: when for x, when in heard.items() if at - when < _ECHO},
        )
        self._follow_gauge(xid, at)
        if xid in (0, before) or xid in heard:
            return None
        if before is None:
            what = f"dcgm-exporter holds an Xid {xid} of unknown age, from before its first scrape"
            return Fault("old xid", what, "Look in `dmesg`, and drain the GPU if it is recent")
        self._dcgm_was_first = (xid, stale_at)
        return self._fault_of(xid, at)

    def _follow_gauge(self, xid: int, at: Micros) -> None:
        """An exporter that has just restarted can lack the gauge, then show the old Xid again."""
        gone_at = self.telemetry.dcgm_xid_gone_at or at
        if xid or not self.telemetry.dcgm_xid or at - gone_at >= _ECHO:
            self._change(dcgm_xid=xid, dcgm_xid_gone_at=None)
        else:
            self._change(dcgm_xid_gone_at=gone_at)

    def take_xid(self, xid: int, now: Micros) -> Fault | None:
        """One from the driver."""
        scraped, until = self._dcgm_was_first
        if xid == scraped and now < until:
            self._dcgm_was_first = (0, 0)
            return None
        self._change(driver_xids=self.telemetry.driver_xids | {xid: now})
        return self._fault_of(xid, now)

    def _fault_of(self, xid: int, now: Micros) -> Fault | None:
        others = [seen for seen in self.telemetry.last_xids if seen[0] != xid]
        self._change(last_xids=(*others, (xid, now))[-_XIDS_KEPT:])
        fault = xid_fault(xid, self.telemetry.reading(now).recovery)
        if not fault.hold and 0 <= now - self._told_xids.get(xid, now - _BURST) < _BURST:
            return None
        self._told_xids[xid] = now
        return fault

    def lasting(self, now: Micros) -> list[Fault]:
        return lasting_faults(self.telemetry.reading(now))

    def take_ecc_rise(self, now: Micros) -> Fault | None:
        count, before = self.telemetry.reading(now).uncorrected_ecc, self.telemetry.uncorrected_ecc
        if count is None or count == before:
            return None
        self._change(uncorrected_ecc=count)
        return ecc_fault(count) if count > before else None

    def take_warnings(self, now: Micros) -> tuple[list[Fault], list[str]]:
        """The troubles that have now lasted long enough, and the keys of those that ended."""
        reading = self.telemetry.reading(now)
        troubles = strains(reading)
        if held := occupation(reading, self._settings.idle_bytes, self._engine is not None):
            troubles.append(held)
        if self._is_silent(now):
            remedy = "No engine starts here meanwhile. Look at `nvidia-smi` and `dmesg`"
            troubles.append(Fault("silent", "The driver gives no reading of it", remedy))
        self._troubled_since = {t.key: self._troubled_since.get(t.key, now) for t in troubles}
        due = now - self._settings.warn_after_seconds * SECOND
        began = [
            t for t in troubles if t.key not in self._warned and self._troubled_since[t.key] <= due
        ]
        self._warned |= {t.key: now for t in troubles if t in began or t.key in self._warned}
        if reading.lost or not self.has_fresh_reading(now):
            return began, []  # What can no longer be seen has not ended.
        gone = self._warned.keys() - self._troubled_since.keys()
        ended = sorted(key for key in gone if self._warned[key] <= due)
        for key in ended:
            del self._warned[key]
        return began, ended

    def is_free(self, now: Micros) -> bool:
        sample = self.telemetry.driver
        if self._engine is not None or not (self._read_since_change and sample):
            return False
        return (
            sample.is_fresh(now)
            and sample.reading.used_bytes is not None
            and occupation(sample.reading, self._settings.idle_bytes, has_engine=False) is None
        )

    def objection(self, now: Micros) -> Fault | None:
        """Why a GPU that has just carried a load should not be trusted with tenants."""
        if not self.has_fresh_reading(now):
            return Fault("silent", "The driver gives no reading of it", "Look at `nvidia-smi`")
        reading = self.telemetry.reading(now)
        # A change of clocks shows as a slowdown for a moment, so that takes two readings.
        read_at = self.telemetry.driver.at if self.telemetry.driver else now
        blip = "slowdown" if self._troubled_since.get("slowdown", now) >= read_at else None
        faults = lasting_faults(reading) + strains(reading)
        return next((fault for fault in faults if fault.key != blip), None)

    def gist(self, now: Micros) -> object:
        telemetry = self.telemetry
        steady = structs.replace(
            telemetry.reading(now),
            used_bytes=None,
            busy_percent=None,
            celsius=None,
            watts=None,
            throttles=None,
            corrected_ecc=None,
            pcie_replays=None,
            nvlink_errors=None,
        )
        sources = [sample.is_fresh(now) for sample in telemetry.samples()]
        return steady, sources, self.is_free(now), self._troubled_since.keys(), telemetry.dcgm_xid

    def has_fresh_reading(self, now: Micros) -> bool:
        return self.telemetry.driver is not None and self.telemetry.driver.is_fresh(now)

    def _is_silent(self, now: Micros) -> bool:
        waited = now - self._watched_since >= self._settings.stale_seconds * SECOND
        return waited and not self.has_fresh_reading(now)

    def _change(self, **fields: object) -> None:
        self.telemetry = structs.replace(self.telemetry, **fields)
