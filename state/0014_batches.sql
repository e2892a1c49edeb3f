-- Each tenant's key for its files, wrapped by a master secret. A rotation adds a second wrapping
-- before it removes the first, so no moment of it can lose a key.
CREATE TABLE file_keys (
    tenant_id INTEGER NOT NULL REFERENCES tenants,
    -- Derived from the master secret, and tells nothing of it.
    master TEXT NOT NULL,
    wrapped BLOB NOT NULL,
    PRIMARY KEY (tenant_id, master)
) STRICT, WITHOUT ROWID;

-- The content is in the home's `files` folder, under the id.
CREATE TABLE files (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    tenant_id INTEGER NOT NULL REFERENCES tenants,
    -- `uploading` reserves `bytes` of the quota. A `deleted` row stays a while, as a list's cursor.
    state TEXT NOT NULL CHECK (state IN ('uploading', 'stored', 'deleted')),
    purpose TEXT NOT NULL,
    bytes INTEGER NOT NULL,
    sealed_name BLOB,
    created_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL
) STRICT;

CREATE INDEX files_by_tenant ON files (tenant_id, seq);
CREATE INDEX files_by_expiry ON files (expires_at);

CREATE TABLE batches (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    tenant_id INTEGER NOT NULL REFERENCES tenants,
    -- Its lines run, and are charged, as this key's requests.
    key_id TEXT NOT NULL,
    endpoint TEXT NOT NULL,
    -- Set where all its lines name the same model of the catalog.
    model TEXT,
    input_file_id TEXT NOT NULL,
    output_file_id TEXT,
    error_file_id TEXT,
    output_seconds INTEGER,
    -- validating, in_progress, finalizing, cancelling; then completed, failed, expired, cancelled
    status TEXT NOT NULL DEFAULT 'validating',
    -- Why it ends before each line has had its turn. These are our words, never the tenant's.
    stop_code TEXT,
    stop_message TEXT,
    sealed_metadata BLOB,
    sealed_errors BLOB,
    total INTEGER NOT NULL DEFAULT 0,
    completed INTEGER NOT NULL DEFAULT 0,
    failed INTEGER NOT NULL DEFAULT 0,
    prompt_tokens INTEGER NOT NULL DEFAULT 0,
    cached_tokens INTEGER NOT NULL DEFAULT 0,
    completion_tokens INTEGER NOT NULL DEFAULT 0,
    reasoning_tokens INTEGER NOT NULL DEFAULT 0,
    cost_nano INTEGER NOT NULL DEFAULT 0,
    -- Of the answers so far. It counts against the quota until they are a file.
    answer_bytes INTEGER NOT NULL DEFAULT 0,
    created_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    in_progress_at INTEGER,
    finalizing_at INTEGER,
    cancelling_at INTEGER,
    -- While it is NULL, the batch's rows in `requests` must be kept: they say which answers count.
    ended_at INTEGER
) STRICT;

CREATE INDEX batches_by_tenant ON batches (tenant_id, seq);
CREATE INDEX batches_by_end ON batches (ended_at, tenant_id);
