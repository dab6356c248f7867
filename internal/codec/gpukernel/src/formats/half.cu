// bf16 and fp16, which casts.h defines.
#include "../kernels.h"

FORMAT_KERNELS(half, Half)
