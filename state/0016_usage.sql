-- A request that is booked before `records_from` and has this `seq` or a lower one is in the usage
-- folder, and may have left the store. 0 until the first is pruned.
ALTER TABLE box ADD COLUMN archived_seq INTEGER NOT NULL DEFAULT 0;
-- The usage folder has given up the records of earlier days. `totals` has all days.
ALTER TABLE box ADD COLUMN history_from TEXT NOT NULL DEFAULT '1970-01-01';

-- What one GPU costs for an hour, from a time on. A model of GPU's own cost goes before the one
-- for all (NULL). Of two rows for the same GPUs and time, the later one holds.
CREATE TABLE gpu_costs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    gpu_class TEXT,
    hour_nano INTEGER NOT NULL CHECK (hour_nano >= 0),
    effective_at INTEGER NOT NULL,
    set_by TEXT NOT NULL,
    created_at INTEGER NOT NULL
) STRICT;

-- One row a pool and minute, from readings a few seconds apart. It is written once the minute is
-- over. NULL is unknown, and there is no row while the controller is down.
CREATE TABLE pool_samples (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    minute_at INTEGER NOT NULL,
    pool_id INTEGER NOT NULL,
    -- Means.
    ready_engines REAL,
    slots REAL,
    running REAL,
    waiting REAL,
    engine_waiting REAL,
    kv_use REAL,
    peak_running INTEGER,
    peak_waiting INTEGER,
    -- Counts in the minute.
    arrivals INTEGER,
    shed INTEGER,
    UNIQUE (minute_at, pool_id)
) STRICT;

CREATE TABLE gpu_samples (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    minute_at INTEGER NOT NULL,
    uuid TEXT NOT NULL,
    -- As at the minute's last reading.
    gpu_index INTEGER NOT NULL,
    gpu_class TEXT NOT NULL,
    simulated INTEGER NOT NULL,
    standing TEXT NOT NULL,
    engine_id INTEGER,
    memory_bytes INTEGER NOT NULL,
    -- Means.
    busy_percent REAL,
    used_bytes INTEGER,
    watts REAL,
    -- The highest reading.
    celsius REAL,
    throttled INTEGER,
    UNIQUE (minute_at, uuid)
) STRICT;

-- Each rise of a count in `refusals`, so that they can be exported like rows that never change.
CREATE TABLE refusal_rises (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    minute_at INTEGER NOT NULL,
    tenant_id INTEGER NOT NULL,
    pool_id INTEGER NOT NULL,
    code TEXT NOT NULL,
    count INTEGER NOT NULL
) STRICT;

INSERT INTO refusal_rises (minute_at, tenant_id, pool_id, code, count)
SELECT minute_at, tenant_id, pool_id, code, count FROM refusals ORDER BY minute_at;

CREATE TRIGGER refusals_insert AFTER INSERT ON refusals BEGIN
    INSERT INTO refusal_rises (minute_at, tenant_id, pool_id, code, count)
    VALUES (NEW.minute_at, NEW.tenant_id, NEW.pool_id, NEW.code, NEW.count);
END;

CREATE TRIGGER refusals_update AFTER UPDATE OF count ON refusals BEGIN
    INSERT INTO refusal_rises (minute_at, tenant_id, pool_id, code, count)
    VALUES (NEW.minute_at, NEW.tenant_id, NEW.pool_id, NEW.code, NEW.count - OLD.count);
END;
