// A stand-in for libnvidia-ml.so.1, built against NVIDIA's own header.
//
// STANDIN_GPUS describes one GPU a line, in the order of the sscanf below.
// STANDIN_INIT is the status of nvmlInit. STANDIN_FABRIC is the newest version
// of the fabric structure that it knows. Built with -DOLD_DRIVER, it lacks the
// calls that came with Hopper and later.

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_GPUS = 16, MAX_MIG = 7, SWITCH = -1 };

typedef struct {
    char name[96], uuid[96], cluster[40];
    unsigned domain, bus, major, minor, mebibytes, generation, width, numa, c2c;
    unsigned links, links_down, version, speed, state, status, clique, mig, instances, handle_status;
    int peer; // the GPU at the far end of every link, or SWITCH
} gpu_t;

static gpu_t gpus[MAX_GPUS], migs[MAX_GPUS][MAX_MIG];
static unsigned count;

#define G (*gpu(device))

static gpu_t *gpu(nvmlDevice_t device) { return *(gpu_t **)&device; }

static nvmlReturn_t handle(gpu_t *g, nvmlDevice_t *device) {
    memcpy(device, &g, sizeof g);
    return NVML_SUCCESS;
}

static int setting(const char *name, int otherwise) {
    const char *text = getenv(name);
    return text ? atoi(text) : otherwise;
}

nvmlReturn_t nvmlInit_v2(void) {
    const char *text = getenv("STANDIN_GPUS");
    for (count = 0; text && count < MAX_GPUS; count++) {
        gpu_t *g = &gpus[count];
        int used = 0;
        sscanf(text, " %95[^|]| %95s %39s %u %u %u %u %u %u %u %u %u %u %u %u %u %u %u %u %u %u %u %d%n", g->name, g->uuid,
               g->cluster, &g->domain, &g->bus, &g->major, &g->minor, &g->mebibytes, &g->generation, &g->width, &g->numa,
               &g->c2c, &g->links, &g->links_down, &g->version, &g->speed, &g->state, &g->status, &g->clique, &g->mig,
               &g->instances, &g->handle_status, &g->peer, &used);
        if (!used) break;
        text += used;
    }
    return setting("STANDIN_INIT", NVML_SUCCESS);
}

nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

const char *nvmlErrorString(nvmlReturn_t status) {
    switch (status) {
    case NVML_ERROR_GPU_IS_LOST: return "GPU is lost";
    case NVML_ERROR_LIB_RM_VERSION_MISMATCH: return "Driver/library version mismatch";
    default: return "Unknown Error";
    }
}

#define ANSWER(condition, statement)                       \
    {                                                      \
        if (!(condition)) return NVML_ERROR_NOT_SUPPORTED; \
        statement;                                         \
        return NVML_SUCCESS;                               \
    }

#define LINK_ANSWER(statement)                                                   \
    {                                                                            \
        if (G.links && link >= G.links) return NVML_ERROR_INVALID_ARGUMENT;      \
        ANSWER(G.links, statement)                                               \
    }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *n) ANSWER(1, *n = count)

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned i, nvmlDevice_t *device) {
    return gpus[i].handle_status ? gpus[i].handle_status : handle(&gpus[i], device);
}

static void locate(gpu_t *g, nvmlPciInfo_t *pci) { *pci = (nvmlPciInfo_t){.domain = g->domain, .bus = g->bus}; }

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *text, unsigned size) ANSWER(1, snprintf(text, size, "%s", G.name))
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *text, unsigned size) ANSWER(1, snprintf(text, size, "%s", G.uuid))
nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) ANSWER(1, locate(&G, pci))
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *m) ANSWER(1, m->total = (unsigned long long)G.mebibytes << 20)
nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor) ANSWER(1, (*major = G.major, *minor = G.minor))
nvmlReturn_t nvmlDeviceGetMaxPcieLinkGeneration(nvmlDevice_t device, unsigned *n) ANSWER(1, *n = G.generation)
nvmlReturn_t nvmlDeviceGetMaxPcieLinkWidth(nvmlDevice_t device, unsigned *n) ANSWER(1, *n = G.width)
nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t *on) LINK_ANSWER(*on = link >= G.links_down)
nvmlReturn_t nvmlDeviceGetNvLinkVersion(nvmlDevice_t device, unsigned link, unsigned *version) LINK_ANSWER(*version = G.version)

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned link, nvmlPciInfo_t *pci)
    LINK_ANSWER(locate(G.peer == SWITCH ? &(gpu_t){.domain = 0xffffffff, .bus = 0xff} : &gpus[G.peer], pci))

#ifndef OLD_DRIVER

nvmlReturn_t nvmlDeviceGetMemoryAffinity(nvmlDevice_t device, unsigned words, unsigned long *nodes, nvmlAffinityScope_t scope)
    ANSWER(G.numa / 64 < words && scope == NVML_AFFINITY_SCOPE_NODE, nodes[G.numa / 64] = 1ul << G.numa % 64)
nvmlReturn_t nvmlDeviceGetC2cModeInfoV(nvmlDevice_t device, nvmlC2cModeInfo_v1_t *info) ANSWER(G.c2c, info->isC2cEnabled = 1)
nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *now, unsigned *pending) ANSWER(1, *now = *pending = G.mig)
nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *n) ANSWER(1, *n = MAX_MIG)

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned link, nvmlIntNvLinkDeviceType_t *type)
    LINK_ANSWER(*type = G.peer == SWITCH ? NVML_NVLINK_DEVICE_TYPE_SWITCH : NVML_NVLINK_DEVICE_TYPE_GPU)

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned i, nvmlDevice_t *instance) {
    if (i >= G.instances) return NVML_ERROR_NOT_FOUND;
    gpu_t *m = &migs[&G - gpus][i];
    snprintf(m->name, sizeof m->name, "%.70s MIG 1g.10gb", G.name);
    snprintf(m->uuid, sizeof m->uuid, "MIG-%u%.80s", i, G.uuid + 5);
    m->mebibytes = 9984;
    return handle(m, instance);
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int n, nvmlFieldValue_t *fields) {
    for (nvmlFieldValue_t *f = fields; f < fields + n; f++) {
        int is_count = f->fieldId == NVML_FI_DEV_NVLINK_LINK_COUNT;
        int is_speed = f->fieldId == NVML_FI_DEV_NVLINK_GET_SPEED && f->scopeId < G.links && G.speed;
        f->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
        f->nvmlReturn = is_count || is_speed ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
        f->value.uiVal = is_count ? G.links : is_speed ? G.speed : 7; // a failed field's value means nothing
    }
    return NVML_SUCCESS;
}

#define FILL_FABRIC(info)                                                                             \
    for (int i = 0; i < 16; i++) sscanf(G.cluster + 2 * i, "%2hhx", &(info)->clusterUuid[i]);         \
    (info)->state = G.state, (info)->status = G.status, (info)->cliqueId = G.clique

nvmlReturn_t nvmlDeviceGetGpuFabricInfo(nvmlDevice_t device, nvmlGpuFabricInfo_t *info) ANSWER(G.state, FILL_FABRIC(info))

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t *info) {
    int newest = setting("STANDIN_FABRIC", 3);
    if (info->version == nvmlGpuFabricInfo_v3 && newest >= 3) ANSWER(G.state, FILL_FABRIC(info))
    if (info->version == nvmlGpuFabricInfo_v2 && newest >= 2) ANSWER(G.state, FILL_FABRIC((nvmlGpuFabricInfo_v2_t *)info))
    return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
}

#endif
