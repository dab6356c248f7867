// The kernels of peer memory. peer.go mirrors their structures.
#include "../copy.h"
#include "gate.h"

namespace gate {
typedef Gate Arguments;
KERNEL(peer_gate, block_threads) { run_gate(a); }
}  // namespace gate

namespace copies {
struct Arguments : Copies {
  u64 blocks;  // The grid has a band of so many blocks for each copy.
};
KERNEL(peer_copy, 2048) { copy(a.list[band_index()], 0, a.blocks); }
}  // namespace copies
