// The part of driver.cc that shares memory between processes. A handle names a
// memory file among its owner's descriptors.
#pragma once

namespace {

struct Handle {
  long pid, file, size, fabric, unused[4];
};

constexpr size_t grain = 2 << 20;
constexpr int fabric_handle = 8;

// What cuMemCreate and cuMemImportFromShareableHandle return.
struct Physical {
  int file;
  size_t size;
};

int new_file(size_t size) {
  const int file = memfd_create("stand-in", MFD_CLOEXEC);
  const std::string litter(lesser(size, size_t(1) << 20), '\xA5');
  return ftruncate(file, size) == 0 && write(file, litter.data(), litter.size()) > 0 ? file : -1;
}

int open_file(const Handle &h, bool fabric, int *file) {
  if (h.fabric != fabric || h.pid == getpid()) return invalid_value;
  if (unmappable) return peer_access_unsupported;
  const std::string path = "/proc/" + std::to_string(h.pid) + "/fd/" + std::to_string(h.file);
  *file = unshared ? new_file(h.size) : open(path.c_str(), O_RDWR | O_CLOEXEC);
  return *file < 0 ? invalid_value : success;
}

u64 map_file(u64 at, size_t size, int file) {
  return u64(mmap((void *)at, size, PROT_READ | PROT_WRITE, MAP_SHARED | (at ? MAP_FIXED : 0), file, 0));
}

int remember(u64 address, size_t size) {
  std::lock_guard hold(device_lock);
  allocations++;
  return memory.emplace(address, size).second ? success : invalid_value;
}

int forget(u64 address) {
  std::lock_guard hold(device_lock);
  allocations--;
  return memory.erase(address) ? success : invalid_value;
}

// The memory loses its contents, which our callers have yet to write.
int export_ipc(Handle *h, u64 address) {
  std::lock_guard hold(device_lock);
  if (!memory.count(address)) return invalid_value;
  *h = {getpid(), new_file(memory[address]), long(memory[address])};
  return map_file(address, h->size, h->file) == address ? success : out_of_memory;
}

int open_ipc(u64 *address, const Handle &h, unsigned flags) {
  int file;
  if (const int status = flags == 1 ? open_file(h, false, &file) : invalid_value) return status;
  *address = map_file(0, h.size, file);
  close(file);
  return remember(*address, h.size);
}

bool describes_fabric(const int *p) { return p[0] == 1 && p[1] == fabric_handle && p[2] == 1 && p[3] == contexts.back() - 1; }

}  // namespace

#define CUDA_ONLY(name, parameters, ...) \
  int name parameters { if (contexts.empty()) return invalid_context; __VA_ARGS__; return success; }

extern "C" {

int hipExtMallocWithFlags(u64 *address, size_t size, unsigned flags) { return flags == 3 ? allocate(address, size) : invalid_value; }
IN_CONTEXT(cuIpcGetMemHandle, hipIpcGetMemHandle, (Handle *h, u64 address), return export_ipc(h, address))
IN_CONTEXT(cuIpcOpenMemHandle_v2, hipIpcOpenMemHandle, (u64 *address, Handle h, unsigned flags), return open_ipc(address, h, flags))
IN_CONTEXT(cuIpcCloseMemHandle, hipIpcCloseMemHandle, (u64 address), return release(address))

CUDA_ONLY(cuMemGetAllocationGranularity, (size_t *size, const int *p, int), *size = grain; if (!describes_fabric(p)) return invalid_value)
CUDA_ONLY(cuMemCreate, (Physical **made, size_t size, const int *p, u64),
          if (size % grain || !describes_fabric(p)) return invalid_value;
          if (!imex) return not_permitted;
          *made = new Physical{new_file(size), size})
CUDA_ONLY(cuMemRelease, (Physical *p), close(p->file); delete p)
CUDA_ONLY(cuMemExportToShareableHandle, (Handle *h, Physical *p, int kind, u64),
          *h = {getpid(), p->file, long(p->size), true}; if (kind != fabric_handle) return invalid_value)
CUDA_ONLY(cuMemImportFromShareableHandle, (Physical **made, const Handle *h, int kind),
          *made = new Physical{-1, size_t(h->size)}; return open_file(*h, kind == fabric_handle, &(*made)->file))
CUDA_ONLY(cuMemAddressReserve, (void **address, size_t size, size_t, u64, u64),
          *address = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))
CUDA_ONLY(cuMemAddressFree, (void *address, size_t size), munmap(address, size))
CUDA_ONLY(cuMemMap, (u64 address, size_t size, size_t, Physical *p, u64),
          if (size != p->size || map_file(address, size, p->file) != address) return invalid_value)
CUDA_ONLY(cuMemSetAccess, (u64 address, size_t size, const int *access, size_t count),
          return count == 1 && access[0] == 1 && access[1] == contexts.back() - 1 && access[2] == 3 ? remember(address, size) : invalid_value)
CUDA_ONLY(cuMemUnmap, (u64 address, size_t), return forget(address))

CUDA_ONLY(cuMemHostRegister_v2, (u64 address, size_t size, unsigned), return remember(address, size))
CUDA_ONLY(cuMemHostUnregister, (u64 address), return forget(address))
CUDA_ONLY(cuMemHostGetDevicePointer_v2, (u64 *address, u64 host, unsigned), *address = host)
CUDA_ONLY(cuStreamWaitValue32_v2, (char *stream, std::atomic<u32> *word, u32 bits, unsigned how),
          const auto wait = [=] { while (!(*word & bits)) usleep(50); return int(success); };
          if (how != 2) return invalid_value;
          if (!captures(stream)) return wait();
          graph->push_back(wait))

}  // extern "C"
