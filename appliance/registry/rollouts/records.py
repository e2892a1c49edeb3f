"""Reads a step's requests and scores into tallies, each row once.

Nothing but the step's first `seq` is stored: a restarted controller reads the step again.
"""

from collections import defaultdict

from appliance.clock import DAY, day_of
from appliance.registry.rollouts.rows import Rollout, last_seq
from appliance.registry.rollouts.tallies import Record, Side, Tallies, Tally
from appliance.store.database import Store

_BATCH = 20_000
# Of the box's records before a stop-and-replace.
_PAST = 100_000
# A model has one user when all the others together sent fewer since the day before the rollout.
_FEWEST_OF_OTHERS = 100

_COLUMNS = ", ".join(Record._fields)
_DRAWN = "rollout_id = :rollout AND admitted_at >= :began"
_BEFORE = "r.seq <= :first AND model_id = :champion AND arm = 'champion' AND tier != 'dedicated'"
_SENT = """
    SELECT sum(requests) FROM tenants CROSS JOIN totals ON tenant_id = id
    WHERE day >= ? AND model = ? AND tier != 'dedicated' GROUP BY id"""


class StepReader:
    def __init__(self, rollout: Rollout) -> None:
        self.tallies = Tallies()
        self._seq = rollout.step_seq - (_PAST if rollout.plan.replace else 0)
        self._score_seq = 0
        counts = f"({_DRAWN} OR {_BEFORE})" if rollout.plan.replace else _DRAWN
        # A line of a batch waits, and is aborted, by design. That says nothing of its version.
        self._counts = f"{counts} AND batch_id IS NULL"
        self._about = {
            "rollout": rollout.id,
            "began": rollout.step_at,
            "first": rollout.step_seq,
            "champion": rollout.champion_id,
        }

    def catch_up(self, store: Store) -> None:
        """In batches, so that no long read keeps the store's log from being reused."""
        last = last_seq(store)
        while self._seq < last:
            upto = min(last, self._seq + _BATCH)
            news = self._news()
            for arm, tier, tenant_id, *columns in store.execute(
                f"""SELECT arm, tier, tenant_id, {_COLUMNS} FROM requests r
                    WHERE seq > :after AND seq <= :upto AND {self._counts}""",
                self._about | {"after": self._seq, "upto": upto},
            ).fetchall():
                news[arm, tier, tenant_id].add(Record(*columns))
            self._include(news)
            self._seq = upto
        self._read_scores(store)

    def _read_scores(self, store: Store) -> None:
        last, news = store.value("SELECT coalesce(max(seq), 0) FROM scores"), self._news()
        for arm, tier, tenant_id, score in store.execute(
            f"""SELECT arm, tier, tenant_id, score FROM scores s
                CROSS JOIN requests r ON r.seq = request_seq
                WHERE s.seq > :after AND s.seq <= :upto AND {self._counts}""",
            self._about | {"after": self._score_seq, "upto": last},
        ).fetchall():
            news[arm, tier, tenant_id].add_score(score)
        self._include(news)
        self._score_seq = last

    @staticmethod
    def _news() -> defaultdict[tuple[str, str, int], Tally]:
        return defaultdict(Tally)

    def _include(self, news: dict[tuple[str, str, int], Tally]) -> None:
        for (arm, tier, tenant_id), tally in news.items():
            if arm == "shadow":
                self.tallies.shadow.include(tally)
            else:
                side: Side = "champion" if arm == "champion" else "challenger"
                self.tallies.include(side, tier, tenant_id, tally)


def has_one_tenant(store: Store, rollout: Rollout) -> bool:
    since = day_of(rollout.started_at - DAY)
    sent = [count for (count,) in store.execute(_SENT, [since, rollout.name]).fetchall()]
    others: int = sum(sent) - max(sent, default=0)
    return others < _FEWEST_OF_OTHERS
