// A stand-in for NCCL over the stand-in driver, whose device memory is the
// host's. Each message is a file in the folder that the id names, so ranks may
// be threads or processes. It is strict where NCCL would hang or corrupt, and
// it lists each communicator's calls in the file `calls` of that folder.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <list>
#include <string>
#include <unistd.h>
#include <vector>

namespace fs = std::filesystem;

enum { success = 0, systemError = 2, invalidArgument = 4, invalidUsage = 5, inProgress = 7 };

struct Id {
  char folder[124];
  uint32_t check;  // the last bytes, to show that all 128 were passed
};
struct Config {
  size_t size;
  unsigned magic, version;
  int blocking;
};
struct Receive {
  char *data;
  size_t bytes;
  fs::path file;
};
struct Comm {
  fs::path folder;
  int rank, error = success;
  std::vector<int> sent, received;
  std::list<Receive> waiting;
  pid_t thread = gettid();  // that joined

  void log(const char *call) const { std::ofstream(folder / "calls", std::ios::app) << std::to_string(sent.size()) + " " + call + "\n"; }

  fs::path file(int from, int to, int number) const {
    return folder / (std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number));
  }
};

static thread_local int depth;

// Before 2.27, a thread holds the unfinished work of one communicator, and no
// other thread can finish it.
static thread_local Comm *held;

static int release() {
  const char *number = getenv("MXCOMM_TEST_NCCL_RELEASE");
  return number ? atoi(number) : 21805;
}

static bool onItsThread(const Comm *c) { return release() >= 22700 || (c->thread == gettid() && held == c); }

static int freeComm(Comm *c, const char *call) {
  if (!onItsThread(c)) return invalidUsage;
  c->log(call);
  held = nullptr;
  delete c;
  return success;
}

static bool usable(const Comm *c, int type, int peer) {
  return onItsThread(c) && depth > 0 && type == 1 && peer >= 0 && peer < int(c->sent.size());
}

static int post(Comm *c, const char *data, size_t bytes, int peer) {
  fs::path file = c->file(c->rank, peer, c->sent[peer]++), part = file.string() + ".part";
  std::ofstream(part, std::ios::binary).write(data, bytes);
  return rename(part.c_str(), file.c_str()) ? systemError : success;
}

static void expect(Comm *c, char *data, size_t bytes, int peer) {
  c->waiting.push_back({data, bytes, c->file(peer, c->rank, c->received[peer]++)});
}

extern "C" {

int ncclGetVersion(int *number) { return *number = release(), success; }

int ncclGetUniqueId(Id *id) {
  snprintf(id->folder, sizeof id->folder, "%s/XXXXXX", getenv("MXCOMM_TEST_NCCL_FOLDER"));
  id->check = 0x12345678;
  return mkdtemp(id->folder) ? success : systemError;
}

int ncclCommInitRankConfig(Comm **out, int ranks, Id id, int rank, Config *config) {
  if (id.check != 0x12345678 || rank >= ranks || config->size != sizeof *config || config->magic != 0xcafebeef || config->blocking)
    return invalidArgument;
  *out = held = new Comm{id.folder, rank, success, std::vector<int>(ranks), std::vector<int>(ranks), {}};
  held->log("init");
  return inProgress;
}

int ncclGroupStart() { return ++depth, success; }
int ncclGroupEnd() { return depth-- > 0 ? inProgress : invalidUsage; }

int ncclSend(const char *data, size_t bytes, int type, int peer, Comm *c, void *) {
  if (!usable(c, type, peer)) return invalidUsage;
  c->log("send");
  return post(c, data, bytes, peer);
}

int ncclRecv(char *data, size_t bytes, int type, int peer, Comm *c, void *) {
  if (!usable(c, type, peer)) return invalidUsage;
  c->log("recv");
  expect(c, data, bytes, peer);
  return success;
}

int ncclAllGather(const char *own, char *all, size_t bytes, int type, Comm *c, void *) {
  const int ranks = c->sent.size();
  const bool overlaps = own < all + ranks * bytes && all < own + bytes;
  if (!onItsThread(c) || type != 1 || (overlaps && own != all + c->rank * bytes)) return invalidUsage;
  c->log("gather");
  for (int peer = 0; peer < ranks; peer++) {
    if (const int status = post(c, own, bytes, peer)) return status;
    expect(c, all + peer * bytes, bytes, peer);
  }
  return inProgress;
}

int ncclCommGetAsyncError(Comm *c, int *state) {
  c->waiting.remove_if([c](const Receive &r) {
    if (!fs::exists(r.file)) return false;
    if (fs::file_size(r.file) != r.bytes) c->error = invalidUsage;
    std::ifstream(r.file, std::ios::binary).read(r.data, r.bytes);
    return fs::remove(r.file);
  });
  *state = c->error ? c->error : c->waiting.empty() ? success : inProgress;
  return success;
}

int ncclCommFinalize(Comm *c) { return onItsThread(c) ? inProgress : invalidUsage; }
int ncclCommDestroy(Comm *c) { return freeComm(c, "destroy"); }
int ncclCommAbort(Comm *c) { return freeComm(c, "abort"); }
const char *ncclGetErrorString(int status) { return status == invalidUsage ? "invalid usage" : "failed"; }
const char *ncclGetLastError(Comm *) { return "in the stand-in"; }
}
