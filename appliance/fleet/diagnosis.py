"""Reads an engine's log and exit status: how far its start has come, and why it died."""

import re
import signal
from collections.abc import Sequence
from datetime import datetime, timedelta


class EngineFault(Exception):
    """Ends an engine as failed. `cause` is in plain words and holds no request's content."""

    def __init__(self, cause: str, *, lasting: bool = False, of_gpu: bool = False) -> None:
        super().__init__(cause)
        self.cause = cause
        # Trying again will not help until the operator has changed something.
        self.lasting = lasting
        # The GPU may be to blame rather than the pool.
        self.of_gpu = of_gpu


_PHASES = [
    (r"Starting vLLM (API )?server|Application startup|Started server", "opening its socket"),
    (r"Capturing CUDA graph", "capturing CUDA graphs"),
    (r"KV cache size|Available KV cache", "making the KV cache"),
    (r"torch\.compile|Dynamo bytecode|Compiling a graph", "compiling"),
    (r"Loading weights took|Model loading took", "sizing the KV cache"),
    (r"Loading \w+ checkpoint shards|Starting to load model|Loading weights", "loading weights"),
    (r"Initializing a V1 LLM engine", "starting the engine core"),
    (r"non-default args|Resolved architecture", "reading the model's configuration"),
    (r"tokenbooth: the model's files are sound", "starting its process"),
    (r"tokenbooth: checking the model's files", "checking the model's files"),
]
_SMALLER = "lower context_length or max_sequences, or raise tensor_parallel"
# The first that matches anywhere wins, since a dying engine ends with consequences, not causes.
# Each has its words, and whether it lasts.
_CAUSES = [
    (r"tokenbooth: refused file: (.*)", "{}; run `tokenbooth model verify MODEL --repair`", True),
    (r"tokenbooth: (cannot run .*)", "{}; run `tokenbooth up` to install the engine", True),
    (r"No space left on device", "the disk is full; free some space", False),
    (r"Free memory on device .* less than", "out of memory: another process holds its GPU", False),
    (
        r"To serve at least one request|No available memory for the cache",
        f"out of memory: the KV cache cannot hold one full context; {_SMALLER}",
        True,
    ),
    (r"CUDA out of memory|OutOfMemoryError", f"out of memory on its GPU; {_SMALLER}", False),
    (r"Cannot allocate memory|can't allocate memory|\bMemoryError", "out of host memory", False),
    (
        r"error: ((?:unrecognized arguments|argument -).*)|(invalid [a-z ]+ parser: \S+)",
        "bad flag ({}); correct the pool's profile",
        True,
    ),
    (
        r"max_model_len \(\d+\) is greater than",
        "bad flag: context_length is more than the model has; lower it",
        True,
    ),
    (
        r"Cannot find any model weights|Invalid repository ID or local directory|SafetensorError"
        r"|Repo id must be in the form|No such file or directory.*\.(?:safetensors|json)",
        "missing weights: the model's files are absent or damaged; run `tokenbooth up` again",
        True,
    ),
    (
        r"NVIDIA driver on your system is too old|driver version is insufficient",
        "the NVIDIA driver is too old for this engine; upgrade it",
        True,
    ),
    (
        r"Failed to find C compiler|Python\.h: No such file",
        "it needs a C compiler and Python's headers; see `tokenbooth doctor`",
        True,
    ),
]
_GPU_FAULT = r"(uncorrectable ECC error|illegal memory access|NCCL error|CUDA error)"
_RAISED = r"\b(\w+(?:Error|Exception)(?:: .*)?)$"
_CONSEQUENCES = r"Engine core initialization failed|EngineDeadError|torchcodec"
_DYING = timedelta(seconds=20)


def start_progress(log: Sequence[str]) -> str:
    for line in reversed(log):
        for pattern, phase in _PHASES:
            if re.search(pattern, line):
                percent = re.search(r"\b\d{1,3}%(?=\|| Completed)", line)
                return f"{phase} ({percent[0]})" if percent else phase
    return "starting its process"


def cause_of_exit(log: Sequence[str], exit_status: int | None, *, served: bool) -> EngineFault:
    if exit_status is None and not any(line.startswith("tokenbooth: cannot") for line in log):
        return EngineFault("its processes were ended from outside")
    if exit_status is not None and exit_status < 0:
        return EngineFault(_death_by_signal(-exit_status))
    text = "\n".join(_last_words(log) if served else log)
    for pattern, words, lasting in _CAUSES:
        if found := re.search(pattern, text):
            quoted = next((group for group in found.groups() if group), "")
            return EngineFault(words.format(quoted[:200]), lasting=lasting)
    if found := re.search(_GPU_FAULT, text):
        return EngineFault(f"its GPU failed ({found[1]})", of_gpu=True)
    raised = [m[1] for m in re.finditer(_RAISED, text, re.M) if not re.search(_CONSEQUENCES, m[1])]
    if raised and exit_status:
        return EngineFault(f"it exited with status {exit_status} after {raised[-1][:200]}")
    if "EngineDeadError" in text:
        return EngineFault("its engine core died")
    return EngineFault(f"it exited with status {exit_status}")


def _last_words(log: Sequence[str]) -> list[str]:
    """A serving engine's lines are stamped. What it said long before its end is no cause of it."""
    stamped = [
        (datetime.fromisoformat(stamp[0]), line)
        for line in log
        if (stamp := re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", line))
    ]
    return [line for at, line in stamped if stamped[-1][0] - at <= _DYING]


def _death_by_signal(number: int) -> str:
    if number == signal.SIGKILL:
        return "it was killed (SIGKILL), by someone or by the kernel for lack of host memory"
    return f"it was ended by signal {number} ({signal.strsignal(number)})"
