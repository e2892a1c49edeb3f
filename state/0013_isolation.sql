-- What an engine showed before it was ready: `proved`, `no_cache`, `inconclusive` or `leak`, and
-- the words for it. NULL on an engine that an earlier release started.
ALTER TABLE engines ADD COLUMN proof TEXT;
ALTER TABLE engines ADD COLUMN proof_detail TEXT;
-- The tokens in a block of its cache. A prompt needs a few blocks to be a hit.
ALTER TABLE engines ADD COLUMN block_tokens INTEGER;
-- Set by the canary. The gateway sends it nothing more, whatever its state says.
ALTER TABLE engines ADD COLUMN leaked_at INTEGER;
CREATE TRIGGER engines_leak AFTER UPDATE OF leaked_at ON engines
BEGIN UPDATE box SET revision = revision + 1, catalog_revision = revision + 1; END;

-- The canary's last result for each engine. Engine 0 is the sample of groups' salts.
CREATE TABLE canary_results (
    engine_id INTEGER PRIMARY KEY,
    -- `passed`, `inconclusive` or `leak`.
    result TEXT NOT NULL,
    detail TEXT NOT NULL,
    checked_at INTEGER NOT NULL,
    passed_at INTEGER
) STRICT;

-- Those of the last hour, for their rate limit. The audit log has them all.
CREATE TABLE salt_rotations (
    tenant_id INTEGER NOT NULL REFERENCES tenants,
    at INTEGER NOT NULL,
    -- The first one over the limit, which raised the alert.
    refused INTEGER NOT NULL
) STRICT;

CREATE INDEX keys_by_group ON keys (trust_group);

-- The measurement that `tokenbooth prove` has asked of the gateway. Only the latest is kept.
CREATE TABLE proof_runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    -- `isolation.runs.Order` and `isolation.runs.Results`, as JSON.
    asked TEXT NOT NULL,
    results TEXT,
    -- Its markers and salts are derived from this, so that they are themselves stored nowhere.
    seed TEXT NOT NULL,
    progress TEXT NOT NULL,
    started_at INTEGER NOT NULL,
    ended_at INTEGER
) STRICT;
