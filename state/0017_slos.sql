-- Sums of the request records, for service levels. Each request is in one row of every step:
-- 5 seconds, a minute, an hour, a day, and all time (step 0). Tier '' is the pool's engines, and
-- pool 0 is what has no pool. The columns are those of `observe.slo.tally.Tally`.
CREATE TABLE slo_tallies (
    step INTEGER NOT NULL,
    at INTEGER NOT NULL,
    pool_id INTEGER NOT NULL,
    tier TEXT NOT NULL,
    served INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    shed INTEGER NOT NULL,
    lost INTEGER NOT NULL,
    planned INTEGER NOT NULL,
    aborted INTEGER NOT NULL,
    rejected INTEGER NOT NULL,
    good INTEGER NOT NULL,
    first_tokens INTEGER NOT NULL,
    slow_first_tokens INTEGER NOT NULL,
    decodes INTEGER NOT NULL,
    slow_decodes INTEGER NOT NULL,
    prompt_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cost_nano INTEGER NOT NULL,
    preemptions INTEGER NOT NULL,
    kv_full_us INTEGER NOT NULL,
    down_us INTEGER NOT NULL,
    -- A JSON list of `observe.slo.histogram.Histogram`.
    histograms BLOB NOT NULL,
    PRIMARY KEY (step, at, pool_id, tier)
) STRICT, WITHOUT ROWID;

-- How far each reader of the records has come, as JSON.
CREATE TABLE bookmarks (
    reader TEXT PRIMARY KEY,
    place TEXT NOT NULL
) STRICT;

-- Pool 0 and tier '' stand for all. NULL leaves a term to the less specific rows.
CREATE TABLE slo_objectives (
    pool_id INTEGER NOT NULL,
    tier TEXT NOT NULL,
    first_token_seconds REAL,
    prefill_seconds_per_1k REAL,
    per_token_seconds REAL,
    latency_target REAL,
    availability_target REAL,
    PRIMARY KEY (pool_id, tier)
) STRICT, WITHOUT ROWID;

-- When former desks served, until the controller has accounted for that time.
CREATE TABLE ended_desks (
    started_at INTEGER NOT NULL,
    seen_at INTEGER NOT NULL
) STRICT;

CREATE TRIGGER desks_end AFTER DELETE ON desks
BEGIN INSERT INTO ended_desks VALUES (OLD.started_at, OLD.seen_at); END;

-- Since the engine started. It goes with the engine's row of `engine_load`.
CREATE TABLE engine_preemptions (
    engine_id INTEGER PRIMARY KEY,
    total INTEGER NOT NULL
) STRICT;

CREATE TRIGGER engine_load_delete AFTER DELETE ON engine_load
BEGIN DELETE FROM engine_preemptions WHERE engine_id = OLD.engine_id; END;

-- One row an episode.
CREATE TABLE alerts (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    subject TEXT NOT NULL,
    urgency TEXT NOT NULL CHECK (urgency IN ('page', 'ticket')),
    pool TEXT,
    summary TEXT NOT NULL,
    fired_at INTEGER NOT NULL,
    -- Set on one that an event raised. Such an alert has no condition to watch, and ends then.
    lapses_at INTEGER,
    resolved_at INTEGER,
    -- Whether its firing has gone to the routes. A silence holds that back.
    told INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE UNIQUE INDEX alerts_firing ON alerts (name, subject, urgency) WHERE resolved_at IS NULL;
CREATE INDEX alerts_by_end ON alerts (resolved_at);

-- NULL matches every name, or every subject.
CREATE TABLE silences (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT,
    subject TEXT,
    reason TEXT,
    operator TEXT NOT NULL,
    ends_at INTEGER NOT NULL
) STRICT;

CREATE TABLE alert_routes (
    webhook_id INTEGER PRIMARY KEY REFERENCES webhooks ON DELETE CASCADE,
    shape TEXT NOT NULL CHECK (shape IN ('plain', 'slack', 'alertmanager', 'heartbeat')),
    pages_only INTEGER NOT NULL
) STRICT;
