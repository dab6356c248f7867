// rot2 to rot8, whose width is an argument. They have skeletons of their own,
// and plain terms reach them through memory, as sums.
#include "../rotated/encode.h"

KERNEL(rotated_encode, 768) { RotatedEncoder<false>(a).run<false>(); }
KERNEL(rotated_encode_general, 512) { RotatedEncoder<true>(a).run<false>(); }
KERNEL(rotated_decode, 896) { RotatedDecoder<4, false>(a).run(); }
KERNEL(rotated_decode_wide, 1024) { RotatedDecoder<8, false>(a).run(); }
KERNEL(rotated_sum_encode, 512) { RotatedEncoder<true>(a).run<true>(); }
KERNEL(rotated_sum_decode, 512) { RotatedDecoder<4, true>(a).run(); }
