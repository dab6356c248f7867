// A stand-in for the CUDA driver and the HIP runtime. Device memory is host
// memory, and work is done by the time that it is enqueued. It refuses what a
// real driver refuses: calls without a context, stray or unaligned accesses,
// images for another architecture, and allocating or waiting during a capture.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "base.h"
#include "standin.h"

namespace {

enum Status {
  success = 0,
  invalid_value = 1,
  out_of_memory = 2,
  no_device = 100,
  invalid_device = 101,
  invalid_image = 200,
  invalid_context = 201,
  peer_access_unsupported = 217,
  not_found = 500,
  illegal_address = 700,
  assertion_failed = 710,
  not_permitted = 800,
  capture_unsupported = 900,
};

// What tests set and read, through standin_setting.
std::atomic<long> devices{8}, capability{90}, gfx{942}, capturing, corrupt, launches, modules, allocations, unmappable, unshared, imex{1};

thread_local std::vector<long> contexts;  // CUDA's stack
thread_local int hip_device, capture_mode;

std::mutex device_lock;
std::map<u64, size_t> memory;
Status fault;  // of the running kernel

struct Module {
  bool hip;
  std::string image;
};

struct Function {
  Kernel kernel;
  unsigned lanes;
  size_t parameter_bytes;  // CUDA only
};
std::map<std::pair<std::string, bool>, Function> functions;

typedef std::chrono::steady_clock::time_point Event;

// PyTorch's CPU tensors stand in for a GPU's in the Python package's tests.
const bool any_memory = getenv("MXCOMM_TEST_ANY_MEMORY");

bool allocated(u64 address, size_t size) {
  if (any_memory) return true;
  auto next = memory.upper_bound(address);
  return next != memory.begin() && address + size <= std::prev(next)->first + std::prev(next)->second;
}

bool forbidden() { return capturing && capture_mode != 2; }

int allocate(u64 *address, size_t size) {
  if (forbidden()) return capture_unsupported;
  if (size == 0) return invalid_value;
  if (size > 1ull << 37) return out_of_memory;
  // Untouched pages cost nothing, so tests can index a huge tensor.
  void *p = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (p == MAP_FAILED) return out_of_memory;
  memset(p, 0xA5, lesser(size, size_t(1) << 22));
  std::lock_guard hold(device_lock);
  memory[*address = u64(p)] = size;
  allocations++;
  return success;
}

int release(u64 address) {
  if (forbidden()) return capture_unsupported;
  std::lock_guard hold(device_lock);
  auto found = memory.find(address);
  if (found == memory.end()) return invalid_value;
  munmap((void *)address, found->second);
  memory.erase(found);
  allocations--;
  return success;
}

int copy(u64 dst, u64 src, size_t size, bool to_device, bool from_device) {
  std::lock_guard hold(device_lock);
  if ((to_device && !allocated(dst, size)) || (from_device && !allocated(src, size))) return invalid_value;
  memmove((void *)dst, (void *)src, size);
  if (corrupt && !to_device) ((u8 *)dst)[size / 2] ^= 1;
  return success;
}

int load_module(Module **module, const char *image, bool hip) {
  size_t size = strlen(image);
  if (hip) {
    // An ELF file for AMDGPU, whose flags name the processor and whose section table comes last.
    auto field = [&](int at) { return *(const u16 *)(image + at); };
    if (memcmp(image, "\177ELF", 4) || field(18) != 224 || u8(field(48)) != (gfx == 942 ? 0x4C : 0x4F)) return invalid_image;
    size = *(const u64 *)(image + 40) + field(58) * field(60);
  } else if (const char *target = strstr(image, ".target sm_"); !target || atoi(target + 11) > capability) {
    return invalid_image;
  }
  *module = new Module{hip, std::string(image, size)};
  modules++;
  return success;
}

int find_function(Function **function, Module *module, const char *name) {
  const std::string symbol = module->hip ? name + std::string(".kd") : std::string(".entry ") + name + "(";
  Dl_info self;
  dladdr((void *)find_function, &self);
  void *kernel = dlsym(dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD), name);
  if (!kernel || module->image.find(symbol) == std::string::npos) return not_found;
  std::lock_guard hold(device_lock);
  const size_t bytes = module->hip ? 0 : atoi(&module->image[module->image.find('[', module->image.find(symbol)) + 1]);
  *function = &(functions[{name, module->hip}] = {Kernel(kernel), module->hip ? 64u : 32u, bytes});
  return success;
}

int launch(Function *f, unsigned blocks, unsigned bands, unsigned threads, void **parameters) {
  std::lock_guard hold(device_lock);
  fault = success;
  if (blocks * bands == 0 || bands > 65535 || !run_grid(f->kernel, parameters[0], blocks, bands, threads, f->lanes)) return invalid_value;
  launches++;
  return fault;
}

const char *describe(int status) {
  switch (status) {
    case out_of_memory: return "out of memory";
    case no_device: return "no device";
    case peer_access_unsupported: return "peer access is not supported between these two devices";
    case not_permitted: return "operation not permitted";
    case illegal_address: return "a kernel made a stray or unaligned access";
    case assertion_failed: return "device-side assert triggered";
    case capture_unsupported: return "not permitted during a capture";
    default: return "refused by the stand-in driver";
  }
}

}  // namespace

u64 check_access(u64 address, u32 size) {
  alignas(16) static u8 harmless[16];
  if (address % size == 0 && allocated(address, size)) return address;
  fault = illegal_address;
  return u64(harmless);
}

void fail_stream(u64 address) {
  fprintf(stderr, "stand-in GPU: %s\n", (const char *)address);
  fault = assertion_failed;
}

// Defines a function under both of its names. CUDA's needs a current context.
#define BOTH(cuda, hip_name, parameters, ...) \
  int cuda parameters { [[maybe_unused]] const bool hip = false; __VA_ARGS__; return success; } \
  int hip_name parameters { [[maybe_unused]] const bool hip = true; __VA_ARGS__; return success; }
#define IN_CONTEXT(cuda, hip_name, parameters, ...) \
  BOTH(cuda, hip_name, parameters, if (!hip && contexts.empty()) return invalid_context; __VA_ARGS__)

#include "graphs.h"
#include "sharing.h"

extern "C" {

void *standin_setting(const char *name) {
  static const std::map<std::string, std::atomic<long> *> settings = {
      {"devices", &devices}, {"capability", &capability}, {"gfx", &gfx},         {"capturing", &capturing},
      {"corrupt", &corrupt}, {"launches", &launches},     {"modules", &modules}, {"allocations", &allocations},
      {"unmappable", &unmappable}, {"unshared", &unshared}, {"imex", &imex},
  };
  return settings.at(name);
}

int cuGetErrorString(int status, const char **text) { return *text = describe(status), success; }
const char *hipGetErrorString(int status) { return describe(status); }

BOTH(cuInit, hipInit, (unsigned), if (devices == 0) return no_device)
BOTH(cuDeviceGetCount, hipGetDeviceCount, (int *count), *count = devices)
BOTH(cuDeviceGet, hipDeviceGet, (int *device, int index), if (index >= devices) return invalid_device; *device = index)
BOTH(cuDeviceGetName, hipDeviceGetName, (char *name, int size, int), snprintf(name, size, "Stand-in GPU"))
BOTH(cuDeviceGetPCIBusId, hipDeviceGetPCIBusId, (char *id, int size, int device), snprintf(id, size, "0000:%02X:00.0", 0x1A + device))
BOTH(cuDeviceGetUuid_v2, hipDeviceGetUuid, (char *id, int device), memcpy(id, "0123456789abcdef", 16); id[15] = '0' + device)

// With one multiprocessor, small tensors get the launches that large ones do elsewhere.
int cuDeviceGetAttribute(int *value, int attribute, int) {
  *value = attribute == 16 ? 1 : attribute == 75 ? capability / 10 : capability % 10;
  return attribute == 16 || attribute == 75 || attribute == 76 ? success : invalid_value;
}

int hipGetDevicePropertiesR0600(char *properties, int) {
  memset(properties, 0, 1472);
  properties[388] = 1;
  sprintf(properties + 1160, "gfx%ld:sramecc+:xnack-", gfx.load());
  return success;
}

int cuDevicePrimaryCtxRetain(long *context, int device) { return *context = device + 1, success; }
int cuDevicePrimaryCtxRelease_v2(int) { return success; }
int cuCtxPushCurrent_v2(long context) { return contexts.push_back(context), success; }
int cuCtxPopCurrent_v2(long *) { return contexts.empty() ? invalid_context : (contexts.pop_back(), success); }
int cuCtxGetCurrent(long *context) { return *context = contexts.empty() ? 0 : contexts.back(), success; }
int hipGetDevice(int *device) { return *device = hip_device, success; }
int hipSetDevice(int device) { return device < devices ? (hip_device = device, success) : invalid_device; }
BOTH(cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode, (int *mode), std::swap(*mode, capture_mode))

IN_CONTEXT(cuMemAlloc_v2, hipMalloc, (u64 *address, size_t size), return allocate(address, size))
IN_CONTEXT(cuMemFree_v2, hipFree, (u64 address), return release(address))
IN_CONTEXT(cuMemHostAlloc, hipHostMalloc, (u64 *address, size_t size, unsigned), return allocate(address, size))
IN_CONTEXT(cuMemFreeHost, hipHostFree, (u64 address), return release(address))
IN_CONTEXT(cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, (u64 dst, u64 src, size_t size, void *), return copy(dst, src, size, true, false))
IN_CONTEXT(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, (u64 dst, u64 src, size_t size, void *), return copy(dst, src, size, false, true))
IN_CONTEXT(cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync, (u64 dst, u64 src, size_t size, void *), return copy(dst, src, size, true, true))

IN_CONTEXT(cuStreamCreate, hipStreamCreateWithFlags, (char **stream, unsigned), *stream = new char)
IN_CONTEXT(cuStreamDestroy_v2, hipStreamDestroy, (char *stream), delete stream)
IN_CONTEXT(cuStreamSynchronize, hipStreamSynchronize, (char *), if (forbidden()) return capture_unsupported)
IN_CONTEXT(cuStreamQuery, hipStreamQuery, (char *), )
IN_CONTEXT(cuStreamWaitEvent, hipStreamWaitEvent, (char *, Event *, unsigned), )

IN_CONTEXT(cuEventCreate, hipEventCreateWithFlags, (Event **event, unsigned), *event = new Event)
IN_CONTEXT(cuEventDestroy_v2, hipEventDestroy, (Event *event), delete event)
IN_CONTEXT(cuEventRecord, hipEventRecord, (Event *event, char *), *event = std::chrono::steady_clock::now())
IN_CONTEXT(cuEventQuery, hipEventQuery, (Event *), )
IN_CONTEXT(cuEventSynchronize, hipEventSynchronize, (Event *), if (forbidden()) return capture_unsupported)
IN_CONTEXT(cuEventElapsedTime, hipEventElapsedTime, (float *milliseconds, Event *start, Event *end),
           *milliseconds = std::chrono::duration<float, std::milli>(*end - *start).count())

IN_CONTEXT(cuModuleLoadData, hipModuleLoadData, (Module **module, const char *image), return load_module(module, image, hip))
IN_CONTEXT(cuModuleUnload, hipModuleUnload, (Module *module), delete module; modules--)
IN_CONTEXT(cuModuleGetFunction, hipModuleGetFunction, (Function **f, Module *module, const char *name), return find_function(f, module, name))
IN_CONTEXT(cuLaunchKernel, hipModuleLaunchKernel,
           (Function *f, unsigned blocks, unsigned bands, unsigned grid_z, unsigned threads, unsigned block_y, unsigned block_z,
            unsigned shared, char *stream, void **parameters, void **extra),
           if (grid_z * block_y * block_z != 1 || shared || extra) return invalid_value;
           if (!captures(stream)) return launch(f, blocks, bands, threads, parameters);
           graph->push_back([=, kept = std::string((char *)parameters[0], f->parameter_bytes)] {
             void *parameter = (void *)kept.data();
             return launch(f, blocks, bands, threads, &parameter);
           }))

}  // extern "C"
