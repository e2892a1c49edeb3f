"""Drives a pool's scheduler by hand, and keeps what it decided."""

from itertools import count

from appliance.admission.scheduler import Abort, Dispatch, EngineInfo, Job, PoolScheduler, Shed
from appliance.admission.tuning import QueueSettings


class Driver:
    def __init__(self, engines=1, slots=4, kv_tokens=10**6, *, settings=None, **pool):
        self.scheduler = PoolScheduler(settings or QueueSettings())
        self.now = 1000.0
        self.jobs = {}
        # The engine of each running job, in order of dispatch.
        self.running = {}
        self.dispatches, self.shed, self.quarantined = [], {}, []
        # They count as running until they are finished.
        self.aborted = []
        self._ids = count(1)
        self._size = (slots, kv_tokens)
        self._pool = {"reservations": {}, "can_grow": False, "cold_start_seconds": None}
        self.configure(range(1, engines + 1), **pool)

    def configure(self, engine_ids, **pool):
        self._pool |= pool
        engines = [EngineInfo(engine_id, *self._size) for engine_id in engine_ids]
        self.scheduler.configure(self.now, engines, **self._pool)
        self.decide()

    def submit(self, tenant=1, *, wait=30.0, decide=True, **fields):
        job_id = f"job-{next(self._ids)}"
        usual = {
            "tier": "shared",
            "weight": 1.0,
            "trust_group": f"group-{tenant}",
            "prompt_tokens": 100,
            "output_tokens": 100,
            "sequences": 1,
            "prefix": b"",
            "fingerprint": job_id.encode(),
        }
        self.jobs[job_id] = Job(job_id, tenant, deadline=self.now + wait, **usual | fields)
        self.scheduler.submit(self.now, self.jobs[job_id])
        if decide:
            self.decide()
        return job_id

    def submit_many(self, times, tenant=1, **fields):
        return [self.submit(tenant, **fields) for _ in range(times)]

    def progress(self, job_id, tokens=1):
        self.scheduler.progress(self.now, job_id, tokens)
        self.decide()

    def observe(self, engine_id, running, waiting=0, kv_use=0.0):
        self.scheduler.observe(self.now, engine_id, running, waiting, kv_use)
        self.decide()

    def finish(self, job_id, tokens=100, failure=None):
        self.running.pop(job_id, None)
        self.scheduler.finish(self.now, job_id, tokens, failure)
        self.decide()

    def retry(self, job_id, failure):
        del self.running[job_id]
        self.scheduler.retry(self.now, job_id, failure)
        self.decide()

    def turn_over(self, times=1):
        """End the oldest running job this many times, and say whose jobs took the slots."""
        before = len(self.dispatches)
        for _ in range(times):
            self.finish(next(iter(self.running)))
        return [self.jobs[each.job_id].tenant_id for each in self.dispatches[before:]]

    def on(self, engine_id):
        return [job_id for job_id, engine in self.running.items() if engine == engine_id]

    def wait(self, seconds):
        self.now += seconds
        self.decide()

    @property
    def waiting(self):
        return self.scheduler.load(self.now).waiting

    def decide(self):
        for decision in self.scheduler.decide(self.now):
            if isinstance(decision, Dispatch):
                assert decision.job_id not in self.running
                self.running[decision.job_id] = decision.engine_id
                self.dispatches.append(decision)
            elif isinstance(decision, Shed):
                assert decision.job_id not in self.shed
                assert decision.job_id not in self.running
                self.shed[decision.job_id] = decision
            elif isinstance(decision, Abort):
                assert self.jobs[decision.job_id].gives_way
                self.aborted.append(decision.job_id)
            else:
                self.quarantined.append(decision)
