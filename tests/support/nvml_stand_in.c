/* Stands in for libnvidia-ml.so.1, so that the real pynvml binding can run without a GPU.
 *
 * Every answer is read from a file under $NVML_STAND_IN at the time of the call:
 *   N/KEY   the numbers or the text that GPU N answers. No file: not supported. "!15": that error.
 *   N/all   an error for every call about GPU N.
 *   N/hang  calls about GPU N block for as long as it exists.
 *   xids    lines of "N XID", which are delivered in order.
 * It writes `clients` (inits less shutdowns) and appends a byte to N/stuck for each blocked call.
 * -DOLD_DRIVER leaves out the newer symbols.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, UNINITIALIZED = 1, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10 };
typedef unsigned long long u64;
typedef uintptr_t Device; /* the index plus one */

static int clients;
static u64 listening;
static long xids_read;

static FILE *open_key(Device device, const char *key, const char *mode) {
    char path[4096];
    if (device) snprintf(path, sizeof path, "%s/%d/%s", getenv("NVML_STAND_IN"), (int)device - 1, key);
    else snprintf(path, sizeof path, "%s/%s", getenv("NVML_STAND_IN"), key);
    return fopen(path, mode);
}

static int slurp(Device device, const char *key, char *text, size_t size) {
    FILE *file = open_key(device, key, "r");
    if (!file) return NOT_SUPPORTED;
    text[fread(text, 1, size - 1, file)] = 0;
    fclose(file);
    return text[0] == '!' ? atoi(text + 1) : OK;
}

static int text_of(Device device, const char *key, char *text, size_t size) {
    char other[16];
    if (!clients) return UNINITIALIZED;
    if (slurp(device, "hang", other, sizeof other) == OK) {
        FILE *stuck = open_key(device, "stuck", "a");
        fputc('.', stuck);
        fclose(stuck);
        while (slurp(device, "hang", other, sizeof other) == OK) usleep(5000);
    }
    int status = slurp(device, "all", other, sizeof other);
    return status == NOT_SUPPORTED ? slurp(device, key, text, size) : status;
}

/* Declares `v` and `n`, the numbers in the file and their count, or returns its error. */
#define READ(device, key) \
    u64 v[32] = {0}; \
    int n = 0; \
    { \
        char text[512], *at = text, *end; \
        int status = text_of(device, key, text, sizeof text); \
        if (status) return status; \
        for (; n < 32 && (v[n] = strtoull(at, &end, 0), end != at); at = end) n++; \
    }
#define ONE(name, type, key) \
    int nvmlDeviceGet##name(Device d, type *out) { READ(d, key) *out = v[0]; return OK; }

static int count_clients(int change) {
    FILE *file = open_key(0, "clients", "w");
    fprintf(file, "%d", clients += change);
    fclose(file);
    return OK;
}

int nvmlInitWithFlags(unsigned flags) {
    char text[16];
    int status = slurp(0, "init", text, sizeof text);
    return status == NOT_SUPPORTED ? count_clients(1) : status;
}
int nvmlShutdown(void) { return count_clients(-1); }
int nvmlDeviceGetCount_v2(unsigned *count) { READ(0, "count") *count = v[0]; return OK; }
int nvmlDeviceGetUUID(Device d, char *out, unsigned size) { return text_of(d, "uuid", out, size); }
int nvmlDeviceGetName(Device d, char *out, unsigned size) { return text_of(d, "name", out, size); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *out) {
    char uuid[96];
    return text_of(*out = index + 1, "uuid", uuid, sizeof uuid);
}
int nvmlDeviceGetHandleByUUID(const char *wanted, Device *out) {
    char uuid[96];
    for (*out = 1; slurp(*out, "uuid", uuid, sizeof uuid) == OK; ++*out)
        if (!strcmp(uuid, wanted)) return OK;
    return NOT_FOUND;
}

/* "memory" is the total, the driver's reserve and the rest in use. Version 1 lumps the last two. */
int nvmlDeviceGetMemoryInfo(Device d, struct { u64 total, free, used; } *out) {
    READ(d, "memory")
    out->total = v[0], out->used = v[1] + v[2], out->free = v[0] - out->used;
    return OK;
}
int nvmlDeviceGetCudaComputeCapability(Device d, int *major, int *minor) {
    READ(d, "capability") *major = v[0], *minor = v[1]; return OK;
}
int nvmlDeviceGetMigMode(Device d, unsigned *current, unsigned *pending) {
    READ(d, "mig") *current = v[0], *pending = v[1]; return OK;
}
int nvmlDeviceGetUtilizationRates(Device d, unsigned out[2]) {
    READ(d, "load") out[0] = v[0], out[1] = v[1]; return OK;
}
int nvmlDeviceGetTemperatureThreshold(Device d, unsigned which, unsigned *out) {
    READ(d, "thresholds") *out = v[which]; return OK;
}
int nvmlDeviceGetTotalEccErrors(Device d, unsigned uncorrected, unsigned aggregate, u64 *out) {
    READ(d, aggregate ? "lifetime_ecc" : "ecc") *out = v[uncorrected]; return OK;
}
ONE(PowerUsage, unsigned, "milliwatts")
ONE(PcieReplayCounter, unsigned, "pcie_replays")
ONE(EnforcedPowerLimit, unsigned, "limit_milliwatts")

/* "nvlink" lists the GPUs that this one reaches. Every pair works over PCIe. */
int nvmlDeviceGetP2PStatus(Device d, Device peer, unsigned capability, unsigned *status) {
    *status = 0;
    if (capability != 2) return OK;
    READ(d, "nvlink")
    while (n--) if (v[n] + 1 == peer) return OK;
    *status = 5;
    return OK;
}

int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text_of(0, "version", out, size); }
int nvmlSystemGetCudaDriverVersion(int *out) { READ(0, "cuda") *out = v[0]; return OK; }
/* "links" has 1 for each link that is up, and 0 for each that is down. */
int nvmlDeviceGetNvLinkState(Device d, unsigned link, unsigned *up) {
    READ(d, "links") *up = v[link % 32]; return link < (unsigned)n ? OK : INVALID;
}
/* "fabric" is the state, then the status. */
int nvmlDeviceGetGpuFabricInfo(Device d, struct { char cluster[16]; unsigned status, clique; unsigned char state; } *out) {
    READ(d, "fabric") out->state = v[0], out->status = v[1]; return OK;
}

typedef struct { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; } Process;
static int processes(Device d, unsigned *count, Process *out) {
    READ(d, "pids")
    int status = *count < (unsigned)n ? TOO_SMALL : OK;
    for (int i = 0; status == OK && i < n; i++) out[i] = (Process){v[i], ~0ULL};
    *count = n;
    return status;
}

int nvmlEventSetCreate(uintptr_t *set) { *set = 1; return OK; }
int nvmlEventSetFree(uintptr_t set) { listening = 0; return OK; }
int nvmlDeviceRegisterEvents(Device d, u64 types, uintptr_t set) {
    READ(d, "events")
    if (types != 8 || set != 1) return INVALID;
    listening |= 1ULL << d;
    return OK;
}
int nvmlEventSetWait_v2(uintptr_t set, struct { Device device; u64 type, data; } *out, unsigned ms) {
    FILE *file = open_key(0, "xids", "r");
    int index, found = 0;
    if (!file) return TIMEOUT;
    fseek(file, xids_read, SEEK_SET);
    while (!found && fscanf(file, "%d %llu", &index, &out->data) == 2) {
        xids_read = ftell(file);
        out->device = index + 1, out->type = 8;
        found = listening >> out->device & 1;
    }
    fclose(file);
    return found ? OK : TIMEOUT;
}

#ifdef OLD_DRIVER
int nvmlDeviceGetTemperature(Device d, unsigned sensor, unsigned *out) { READ(d, "celsius") *out = v[0]; return OK; }
int nvmlDeviceGetComputeRunningProcesses_v2(Device d, unsigned *count, Process *out) { return processes(d, count, out); }
ONE(CurrentClocksThrottleReasons, u64, "throttles")
ONE(RetiredPagesPendingStatus, unsigned, "retirement_pending")
#else
int nvmlDeviceGetTemperatureV(Device d, struct { unsigned version, sensor; int celsius; } *out) {
    READ(d, "celsius") out->celsius = v[0]; return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Device d, unsigned *count, Process *out) { return processes(d, count, out); }
ONE(CurrentClocksEventReasons, u64, "throttles")
int nvmlDeviceGetMemoryInfo_v2(Device d, struct { unsigned version; u64 total, reserved, free, used; } *out) {
    READ(d, "memory")
    out->total = v[0], out->reserved = v[1], out->used = v[2], out->free = v[0] - v[1] - v[2];
    return OK;
}
int nvmlDeviceGetRemappedRows(Device d, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    READ(d, "rows") *corrected = v[0], *uncorrected = v[1], *pending = v[2], *failed = v[3]; return OK;
}
/* "recovery" is the action, then the field's own status. Any other field is "field-ID-SCOPE". */
int nvmlDeviceGetFieldValues(Device d, int count, struct { unsigned id, scope; int64_t at, latency; unsigned type, status; u64 value; } *out) {
    if (out->id == 230) {
        READ(d, "recovery")
        out->type = 1, out->status = v[1], out->value = v[0];
        return OK;
    }
    for (char key[32], text[32] = ""; count--; out++) {
        snprintf(key, sizeof key, "field-%u-%u", out->id, out->scope);
        out->type = 3, out->status = slurp(d, key, text, sizeof text), out->value = atoll(text);
    }
    return OK;
}
#endif
