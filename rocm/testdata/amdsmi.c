// A stand-in for AMD SMI. Like the real one, it answers from ROCm SMI, which it
// loads from the path ROCM_SMI, and it fills the whole of each structure.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { invalid = 1, unsupported = 2, drm_error = 6, not_initialized = 32, no_driver = 34 };

static void *rsmi;
static uint32_t devices;
static char processors[256];  // a handle is the address of one; a socket's is its first processor's

#define RSMI(name, ...) (((int (*)())dlsym(rsmi, #name))(__VA_ARGS__) ? unsupported : 0)
#define INDEX(handle) ((uint32_t)((handle) - processors))

int amdsmi_get_lib_version(uint32_t *version) {
  memset(version, 0, 24);
  *version = getenv("AMD_SMI_RELEASE") ? atoi(getenv("AMD_SMI_RELEASE")) : 27;
  return 0;
}

int amdsmi_init(uint64_t flags) {
  if (flags != 2) return invalid;
  rsmi = dlopen(ROCM_SMI, RTLD_NOW);
  if (RSMI(rsmi_init, 0L) || RSMI(rsmi_num_monitor_devices, &devices)) return no_driver;
  return 0;
}

int amdsmi_shut_down(void) { return rsmi ? RSMI(rsmi_shut_down) : not_initialized; }

int amdsmi_get_gpu_bdf_id(char *p, uint64_t *id) { return RSMI(rsmi_dev_pci_id_get, INDEX(p), id); }

static char *socket_of(char *p) {
  uint64_t own, other;
  amdsmi_get_gpu_bdf_id(p, &own);
  for (char *first = processors;; first++)
    if (!amdsmi_get_gpu_bdf_id(first, &other) && !((own ^ other) & ~0xf0000007ull)) return first;
}

// list gives a socket's processors or, for no socket, the sockets.
static int list(char *socket, uint32_t *count, char **handles) {
  uint32_t found = 0;
  for (char *p = processors; p < processors + devices; p++) {
    if (socket_of(p) != (socket ? socket : p) || (handles && found == *count)) continue;
    if (handles) handles[found] = p;
    found++;
  }
  *count = found;
  return 0;
}

int amdsmi_get_socket_handles(uint32_t *count, char **sockets) { return list(NULL, count, sockets); }
int amdsmi_get_processor_handles(char *socket, uint32_t *count, char **handles) { return list(socket, count, handles); }

// Without AMD_SMI_NAME, it fails as it does for a process that cannot open the GPU.
int amdsmi_get_gpu_asic_info(char *p, char *info) {
  memset(info, 0xff, 896);
  if (!getenv("AMD_SMI_NAME")) return drm_error;
  strcpy(info, getenv("AMD_SMI_NAME"));
  return 0;
}

int amdsmi_get_gpu_kfd_info(char *p, char *info) {
  memset(info, 0xff, 64);
  return RSMI(rsmi_dev_node_id_get, INDEX(p), info + 8);
}

int amdsmi_get_xgmi_info(char *p, char *info) {
  memset(info, 0xff, 64);
  return RSMI(rsmi_dev_xgmi_hive_id_get, INDEX(p), info + 8);
}

int amdsmi_get_gpu_id(char *p, uint16_t *id) { return RSMI(rsmi_dev_id_get, INDEX(p), id); }

int amdsmi_get_gpu_compute_partition(char *p, char *text, uint32_t size) {
  return RSMI(rsmi_dev_compute_partition_get, INDEX(p), text, size);
}

int amdsmi_get_gpu_memory_total(char *p, int kind, uint64_t *bytes) {
  return RSMI(rsmi_dev_memory_total_get, INDEX(p), kind, bytes);
}

int amdsmi_topo_get_numa_node_number(char *p, uint32_t *node) { return RSMI(rsmi_topo_get_numa_node_number, INDEX(p), node); }

int amdsmi_topo_get_link_type(char *a, char *b, uint64_t *hops, int *kind) {
  return RSMI(rsmi_topo_get_link_type, INDEX(a), INDEX(b), hops, kind);
}

int amdsmi_get_minmax_bandwidth_between_processors(char *a, char *b, uint64_t *lowest, uint64_t *highest) {
  return RSMI(rsmi_minmax_bandwidth_get, INDEX(a), INDEX(b), lowest, highest);
}
