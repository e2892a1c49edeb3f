-- All of a tenant's keys use one prefix cache, that of the group `tenant-ID` at this generation.
ALTER TABLE tenants ADD COLUMN share_cache INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tenants ADD COLUMN cache_generation INTEGER NOT NULL DEFAULT 1;
-- Narrows a group further: `none`, `user` or `request`.
ALTER TABLE tenants ADD COLUMN split_cache TEXT NOT NULL DEFAULT 'none';
-- Streams are frames of one size on a fixed cadence.
ALTER TABLE tenants ADD COLUMN padded INTEGER NOT NULL DEFAULT 0;
-- A request that would queue, or get a 503 for want of capacity, gets a 429 at once.
ALTER TABLE tenants ADD COLUMN early_429 INTEGER NOT NULL DEFAULT 0;
-- Unknown top-level fields are dropped and named, not refused.
ALTER TABLE tenants ADD COLUMN lenient INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tenants ADD COLUMN embed_token_ids INTEGER NOT NULL DEFAULT 0;
-- The gateway keeps its Responses in memory, for `previous_response_id`.
ALTER TABLE tenants ADD COLUMN remember_responses INTEGER NOT NULL DEFAULT 1;

-- Set on a line of a batch.
ALTER TABLE open_requests ADD COLUMN batch_id TEXT;
ALTER TABLE requests ADD COLUMN batch_id TEXT;
-- The client's W3C `traceparent` header, where it sent a valid one.
ALTER TABLE open_requests ADD COLUMN traceparent TEXT;
ALTER TABLE requests ADD COLUMN traceparent TEXT;

-- An operator sets it, and the gateway ends the request.
ALTER TABLE open_requests ADD COLUMN cancelled INTEGER NOT NULL DEFAULT 0;
CREATE TRIGGER open_requests_cancel AFTER UPDATE OF cancelled ON open_requests
BEGIN UPDATE box SET revision = revision + 1; END;

-- While it is set, new requests get a 503.
ALTER TABLE box ADD COLUMN maintenance_at INTEGER;
CREATE TRIGGER box_maintenance AFTER UPDATE OF maintenance_at ON box
BEGIN UPDATE box SET revision = revision + 1, catalog_revision = revision + 1; END;

-- The last 10,000 or so of `refusals`, by id. A flood is sampled. The oldest are deleted.
CREATE TABLE recent_refusals (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL,
    at INTEGER NOT NULL,
    tenant_id INTEGER NOT NULL,
    pool_id INTEGER NOT NULL,
    code TEXT NOT NULL
) STRICT;

-- The names of the top-level request fields that were refused most as unknown.
CREATE TABLE unknown_fields (
    name TEXT PRIMARY KEY,
    count INTEGER NOT NULL,
    last_at INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
