// The kernels of the codec delta. delta_launch.go mirrors their arguments.
#include "../copy.h"
#include "decode.h"
#include "encode.h"

namespace {

// Shares gives each item of a list its own range of the grid, so that items of unlike sizes leave no threads idle.
template <u32 Most> struct Shares {
  u32 count, ends[Most];

  DEVICE u32 start(u32 item) const { return item ? ends[item - 1] : 0; }

  DEVICE u32 item_at(u32 index) const {
    u32 item = 0;
    KEEP_LOOP for (u32 n = count; n > 1; n -= n / 2) {
      if (ends[item + n / 2 - 1] <= index) item += n / 2;
    }
    return item;
  }
};

// So many fit in the 4 KiB of parameters that every driver takes.
constexpr u32 max_messages = 88;

}  // namespace

namespace delta_encoding {
typedef Encoding Arguments;
KERNEL(delta_encode_16, 768) { encode_tile<1>(a, block_index()); }
KERNEL(delta_encode_32, 512) { encode_tile<2>(a, block_index()); }
KERNEL(delta_gather, 1536) { gather_tiles(a, block_index()); }
}  // namespace delta_encoding

namespace delta_decoding {
struct Arguments {
  Message list[max_messages];
  u64 verdict;
  u32 exponent_shift;
  Shares<max_messages> shares;
};

template <u32 Planes> DEVICE void decode_share(const Arguments &a) {
  const u32 item = a.shares.item_at(block_index());
  decode_tile<Planes>(a.list[item], block_index() - a.shares.start(item), a.exponent_shift, a.verdict);
}

KERNEL(delta_decode_16, 1024) { decode_share<1>(a); }
KERNEL(delta_decode_32, 768) { decode_share<2>(a); }
}  // namespace delta_decoding

namespace delta_asserting {
typedef Assertion Arguments;
KERNEL(delta_assert, block_threads) { assert_verdict(a); }
}  // namespace delta_asserting

namespace delta_copying {
struct Arguments : Copies {
  Shares<max_copies> shares;
};

KERNEL(delta_copy, 2048) {
  const u32 item = a.shares.item_at(block_index()), start = a.shares.start(item);
  copy(a.list[item], start, a.shares.ends[item] - start);
}
}  // namespace delta_copying
