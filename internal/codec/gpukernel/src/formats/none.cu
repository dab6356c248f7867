// float32 as it is, which casts.h defines.
#include "../kernels.h"

FORMAT_KERNELS(none, None)
