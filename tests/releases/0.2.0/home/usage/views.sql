-- DuckDB's views of a usage folder. Run this file in the folder, or after
--     CREATE MACRO usage_folder() AS '/path/to/usage';
-- Times are UTC, without a zone. `*_nano` is billionths of the box's currency, and `*_us` is
-- microseconds. NULL is unknown or none. A filter on `day` spares all other days' files.

SET TimeZone = 'UTC';

-- Not a variable, which the connection's cursors would lack. JupySQL uses those.
CREATE MACRO IF NOT EXISTS usage_folder() AS '.';
CREATE OR REPLACE MACRO usage_path(name) AS usage_folder() || '/' || name;
CREATE OR REPLACE MACRO by_day(source) AS TABLE
    FROM read_parquet(usage_path(source || '/*/*.parquet'), hive_partitioning = true);
CREATE OR REPLACE MACRO whole(source) AS TABLE
    FROM read_parquet(usage_path(source || '/all.parquet'), hive_partitioning = false);
-- Nano-units as an exact amount.
CREATE OR REPLACE MACRO money(nano) AS (nano::DECIMAL(28, 0) * 0.000000001)::DECIMAL(38, 9);

-- One row a settled request, the box's own included.
CREATE OR REPLACE MACRO usage_of(files) AS TABLE
SELECT
    request_id,         -- Its X-Request-Id.
    day,                -- The day on which it is booked: that of admission, unless that month had closed.
    admitted_at,        -- When the gateway took it.
    settled_at,         -- When it was charged.
    internal,           -- The box's own traffic (shadow, canary): no tenant, and no cost.
    tenant,             -- The tenant's name.
    tenant_id,          -- 0 for the box itself.
    key_id,             -- The key's public id.
    tier,               -- The tenant's tier at the time.
    model,              -- The model's name.
    version,            -- The version that answered.
    arm,                -- Why that one: champion, challenger, pinned, shadow or canary.
    rollout_id,         -- The rollout whose draw chose the arm.
    adapter,            -- The tenant's LoRA adapter.
    pool,               -- The pool's name.
    pool_id,            -- The pool's id.
    engine_id,          -- NULL if it never reached an engine.
    endpoint,           -- The API that was called.
    streamed,           -- Whether the answer was a stream.
    batch_id,           -- Set on a line of a batch.
    prompt_tokens,      -- As charged, cached ones included. All counts are 0 where it was free.
    cached_tokens,      -- Those of the prompt that the prefix cache held.
    completion_tokens,  -- The output.
    prompt_tokens + completion_tokens AS total_tokens,  -- Prompt and output.
    estimated,          -- A count is the gateway's, because the engine's never came.
    if(price_id < 0, -price_id // 1000, price_id) AS price_id,  -- The row of `prices` that was in force.
    if(price_id < 0, -price_id % 1000, 0) AS discount_percent,  -- A batch line's. The stamped prices have it taken off.
    input_nano,         -- The stamped price of a million uncached prompt tokens.
    cached_nano,        -- The stamped price of a million cached ones.
    output_nano,        -- The stamped price of a million of output.
    cost_nano,          -- The charge, before any refund.
    money(cost_nano) AS cost,  -- The same in currency units.
    queue_us,           -- The wait in the gateway's queue.
    first_token_us,     -- The time to the first token.
    duration_us,        -- The time to the end.
    status,             -- 200 when completed, 499 when the client left, else the error's.
    error_code,         -- The error's code.
    finish_reason,      -- The engine's: stop, length, tool_calls.
    outcome,            -- completed, client_left, refused, engine_failed, deadline, cut or gateway_died.
    tool_calls_valid,   -- Whether its tool calls were well formed. Judged in rollouts only.
    seq                 -- Its place in the order of settlement.
FROM read_parquet(files, hive_partitioning = true, allow_empty = true);

CREATE OR REPLACE VIEW usage AS FROM usage_of(usage_path('requests/*/*.parquet'));

-- The rows of `usage` from one day through another, without even listing the other days' files.
-- The first pattern is of the empty file, which gives the columns when those days have none.
CREATE OR REPLACE MACRO usage_between(first_day, last_day) AS TABLE
    FROM usage_of([usage_path('requests/day=1970-01-01/*.parquet')] || list_transform(
        generate_series(first_day::DATE, last_day::DATE, INTERVAL 1 DAY),
        lambda d: usage_path('requests/day=' || d::DATE || '/*.parquet')
    ));

-- Counts of requests that were refused before admission, and so are not in `usage`.
CREATE OR REPLACE VIEW refusals AS
SELECT
    day,        -- The minute's day.
    minute_at,  -- The minute's start.
    tenant,     -- NULL where the key was not known.
    tenant_id,  -- 0 where the key was not known.
    pool,       -- NULL where none had been chosen.
    model,      -- That pool's model.
    code,       -- The error's code.
    sum(count)::BIGINT AS count  -- How many.
FROM by_day('refusals') GROUP BY ALL;

-- Each tenant as it is now.
CREATE OR REPLACE VIEW tenants AS
SELECT
    tenant,            -- Its name.
    tenant_id,         -- Its id.
    external_id,       -- Its id in the operator's own systems.
    state,             -- active, suspended or closed.
    tier,              -- shared, reserved or dedicated.
    weight,            -- Its share of a queue.
    rpm,               -- Its own limit of requests a minute. NULL is its tier's.
    tpm,               -- The same for tokens a minute.
    streams,           -- The same for requests at once.
    budget_nano,       -- The most that it may spend in a month.
    credit_line_nano,  -- How far below zero its balance may go.
    balance_nano,      -- Its balance, with no holds taken off.
    money(balance_nano) AS balance,  -- The same in currency units.
    arrears_nano,      -- Charges that its balance did not cover.
    currency,          -- The box's currency.
    created_at         -- When it was added.
FROM whole('tenants') LEFT JOIN whole('accounts') USING (tenant_id);

-- The books, kept for ever. A tenant's amounts add up to its balance less its arrears.
CREATE OR REPLACE VIEW ledger AS
SELECT
    day,          -- The day on which it is booked.
    booked_at,    -- NULL on `usage`, which is a day's total for one model.
    tenant,       -- The tenant's name.
    tenant_id,    -- The tenant's id.
    kind,         -- usage, fee, top_up, refund, adjustment or write_off.
    amount_nano,  -- Below zero for a charge.
    money(amount_nano) AS amount,  -- The same in currency units.
    model,        -- On `usage`.
    requests,     -- On `usage`: how many.
    funding,      -- paid or promotional, on a top-up or an adjustment.
    reference,    -- The caller's own name for a credit, or a fee's reference.
    charge,       -- The request or the fee that is refunded or written off.
    reason,       -- The operator's words, or a fee's name.
    operator      -- Who booked a credit.
FROM (
    FROM by_day('credits')
    UNION ALL BY NAME
    SELECT day, tenant_id, 'usage' AS kind, -cost_nano AS amount_nano, model, requests
    FROM by_day('charges')
    UNION ALL BY NAME
    SELECT day, booked_at, tenant_id, 'fee' AS kind, -amount_nano AS amount_nano, reference,
        name AS reason
    FROM whole('fees')
) LEFT JOIN (SELECT tenant_id, tenant FROM whole('tenants')) USING (tenant_id);

-- Every price that was ever set. A tenant's goes before its tier's, and that before the list's.
CREATE OR REPLACE VIEW prices AS
SELECT
    price_id,      -- As in `usage`.
    model,         -- The model's name.
    tier,          -- Set on a tier's price.
    tenant,        -- Set on one tenant's price.
    tenant_id,     -- That tenant's id.
    input_nano,    -- For a million uncached prompt tokens.
    cached_nano,   -- For a million cached ones.
    output_nano,   -- For a million of output.
    effective_at,  -- From when it holds.
    state,         -- pending, approved or withdrawn.
    created_at     -- When it was proposed.
FROM whole('prices') LEFT JOIN (SELECT tenant_id, tenant FROM whole('tenants')) USING (tenant_id);

-- One row an engine, from its launch to its end.
CREATE OR REPLACE VIEW engine_runs AS
SELECT
    engine_id,    -- As in `usage`.
    pool,         -- Its pool's name.
    pool_id,      -- Its pool's id.
    model,        -- The model's name.
    version,      -- The model's version.
    device,       -- gpu, cpu or simulated.
    gpu_class,    -- The model of its GPUs.
    gpus,         -- Their UUIDs.
    slots,        -- The requests that it runs at once.
    kv_tokens,    -- The size of its cache.
    state,        -- starting, warming, ready, draining, stopped or failed.
    started_at,   -- When it was launched.
    ready_at,     -- When it began to serve.
    draining_at,  -- When it took no more.
    ended_at      -- NULL while it runs.
FROM whole('engine_runs');

-- Each pool's load, a row a minute, from readings a few seconds apart.
CREATE OR REPLACE VIEW pool_samples AS
SELECT
    day,             -- The minute's day.
    minute_at,       -- The minute's start.
    pool,            -- The pool's name.
    pool_id,         -- The pool's id.
    model,           -- Its model.
    version,         -- The model's version.
    ready_engines,   -- The mean number that served.
    slots,           -- The mean of their slots, all together.
    running,         -- The mean of requests at engines.
    waiting,         -- The mean in the gateway's queue.
    engine_waiting,  -- The mean in the engines' own queues.
    running / nullif(slots, 0) AS utilisation,  -- Running over slots.
    kv_use,          -- The mean share of the engines' caches in use, from 0 to 1.
    peak_running,    -- The highest reading of `running`.
    peak_waiting,    -- The highest reading of `waiting`.
    arrivals,        -- Requests that came, those shed included.
    shed             -- Requests refused for want of capacity.
FROM by_day('pool_samples');

-- Each GPU's readings, a row a minute.
CREATE OR REPLACE VIEW gpu_samples AS
SELECT
    day,           -- The minute's day.
    minute_at,     -- The minute's start.
    gpu,           -- Its UUID.
    gpu_index,     -- As nvidia-smi showed it.
    gpu_class,     -- Its model.
    simulated,     -- Whether the GPU and its readings are simulated.
    standing,      -- usable, unproven, cordoned or evacuate.
    engine_id,     -- The engine that held it.
    pool,          -- That engine's pool.
    model,         -- That engine's model.
    busy_percent,  -- The mean.
    used_bytes,    -- The mean of memory in use.
    memory_bytes,  -- All its memory.
    watts,         -- The mean.
    celsius,       -- The highest reading.
    throttled      -- Whether any reading had its clocks held down.
FROM by_day('gpu_samples');

-- Decisions, faults and alerts.
CREATE OR REPLACE VIEW events AS
SELECT
    seq AS event_id,  -- Rises with time.
    day,              -- Its day.
    happened_at,      -- Its time.
    severity,         -- info, warning or alert.
    kind,             -- A fixed word, such as engine_ready.
    subject,          -- What it is about.
    message           -- In plain words.
FROM by_day('events');

-- What a GPU-hour costs, as `tokenbooth cost set` gave it.
CREATE OR REPLACE VIEW gpu_costs AS
SELECT
    gpu_class,     -- NULL is for every model of GPU without a cost of its own.
    effective_at,  -- From when it holds.
    arg_max(hour_nano, cost_id) AS hour_nano,  -- For one GPU and one hour.
    money(arg_max(hour_nano, cost_id)) AS hourly  -- The same in currency units.
FROM whole('gpu_costs') GROUP BY ALL;

-- Charges for requests by day, tenant and model, from the ledger's totals.
CREATE OR REPLACE VIEW daily_revenue AS
SELECT
    day,                -- The day on which they are booked.
    tenant,             -- The tenant's name.
    tenant_id,          -- The tenant's id.
    model,              -- The model's name.
    requests,           -- How many were settled.
    prompt_tokens,      -- Cached ones included.
    cached_tokens,      -- Those that the prefix cache held.
    completion_tokens,  -- The output.
    cost_nano AS revenue_nano,   -- Without fees and refunds, which are in `ledger`.
    money(cost_nano) AS revenue  -- The same in currency units.
FROM by_day('charges')
LEFT JOIN (SELECT tenant_id, tenant FROM whole('tenants')) USING (tenant_id);

-- Times of tenants' completed requests, without batch lines. Quantiles are approximate.
CREATE OR REPLACE VIEW daily_latency AS
SELECT
    day,      -- The day on which they are booked.
    model,    -- The model's name.
    version,  -- Its version.
    pool,     -- The pool's name.
    count(*) AS requests,  -- How many.
    approx_quantile(queue_us, 0.5) / 1000 AS queue_p50_ms,  -- The median wait in the queue.
    approx_quantile(queue_us, 0.95) / 1000 AS queue_p95_ms,  -- Its 95th percentile.
    approx_quantile(first_token_us, 0.5) / 1000 AS first_token_p50_ms,  -- The median time to the first token.
    approx_quantile(first_token_us, 0.95) / 1000 AS first_token_p95_ms,  -- Its 95th percentile.
    approx_quantile(first_token_us, 0.99) / 1000 AS first_token_p99_ms,  -- Its 99th percentile.
    approx_quantile(duration_us, 0.5) / 1000 AS duration_p50_ms,  -- The median time to the end.
    approx_quantile(duration_us, 0.95) / 1000 AS duration_p95_ms  -- Its 95th percentile.
FROM usage WHERE outcome = 'completed' AND NOT internal AND batch_id IS NULL GROUP BY ALL;

-- Where GPU time went. A GPU counts from its first sign of life to its last, also while the box is
-- stopped, and is idle whenever no engine holds it.
CREATE OR REPLACE VIEW daily_gpu_time AS
WITH runs AS (
    SELECT unnest(gpus) AS gpu, gpu_class, model, started_at, ended_at FROM engine_runs
), owned AS (
    SELECT gpu, max(gpu_class) AS gpu_class, min(since) AS since, max(until) AS until FROM (
        SELECT gpu, gpu_class, min(minute_at) AS since, max(minute_at) + INTERVAL 1 MINUTE AS until
        FROM gpu_samples GROUP BY ALL
        UNION ALL SELECT gpu, gpu_class, started_at, coalesce(ended_at, started_at) FROM runs
    ) GROUP BY gpu
), held AS (
    SELECT gpu, owned.gpu_class, model, started_at AS since, coalesce(ended_at, until) AS until
    FROM runs JOIN owned USING (gpu)
), spans AS (
    SELECT gpu_class, NULL AS model, 1 AS sign, since, until FROM owned
    UNION ALL SELECT gpu_class, NULL, -1, since, until FROM held
    UNION ALL SELECT gpu_class, model, 1, since, until FROM held
), days AS (
    SELECT *, unnest(range(date_trunc('day', since), until, INTERVAL 1 DAY)) AS midnight FROM spans
), changes AS (
    SELECT DISTINCT o.gpu_class, effective_at FROM owned o, (
        SELECT effective_at FROM gpu_costs UNION SELECT TIMESTAMP '0001-01-01'
    )
), rates AS (
    SELECT gpu_class, effective_at AS since,
        lead(effective_at, 1, TIMESTAMP '9999-01-01') OVER (
            PARTITION BY gpu_class ORDER BY effective_at
        ) AS until,
        (
            SELECT arg_max(hour_nano, (c.gpu_class IS NOT NULL, c.effective_at)) FROM gpu_costs c
            WHERE c.effective_at <= changes.effective_at
                AND (c.gpu_class IS NULL OR c.gpu_class = changes.gpu_class)
        ) AS hour_nano
    FROM changes
), pieces AS (
    SELECT midnight::DATE AS day, model, hour_nano, sum(sign * greatest(0,
        epoch_us(least(d.until, r.until, midnight + INTERVAL 1 DAY))
        - epoch_us(greatest(d.since, r.since, midnight))
    )) AS us
    FROM days d JOIN rates r ON d.gpu_class IS NOT DISTINCT FROM r.gpu_class
    GROUP BY ALL HAVING us > 0
)
SELECT
    day,    -- The day.
    model,  -- The model whose engines held the GPUs. NULL for idle time.
    model IS NULL AS idle,  -- Whether this is time in which no engine held them.
    sum(us) / 3600e6 AS gpu_hours,  -- Start-up and draining included.
    if(
        bool_and(hour_nano IS NOT NULL), (sum(us * hour_nano) + 1800000000) // 3600000000, NULL
    )::BIGINT AS gpu_cost_nano  -- Rounded once. NULL if some of the time has no cost set.
FROM pieces GROUP BY day, model;

-- Revenue less the cost of GPU time, by day and model. Idle time has a row of its own.
CREATE OR REPLACE VIEW daily_margin AS
SELECT
    day,            -- The day.
    model,          -- NULL on the row for idle time.
    model IS NULL AS idle,  -- Whether this is time in which no engine held a GPU.
    gpu_hours,      -- NULL for a model that held no GPU.
    coalesce(earned, 0) AS revenue_nano,  -- Charges for requests.
    gpu_cost_nano,  -- NULL if some of the time has no cost set.
    revenue_nano - gpu_cost_nano AS margin_nano,  -- Revenue less cost.
    money(revenue_nano) AS revenue,    -- In currency units.
    money(gpu_cost_nano) AS gpu_cost,  -- In currency units.
    money(margin_nano) AS margin       -- In currency units.
FROM daily_gpu_time FULL JOIN (
    SELECT day, model, sum(cost_nano)::BIGINT AS earned FROM by_day('charges') GROUP BY ALL
) USING (day, model);
