#pragma once

typedef void (*Kernel)(const void *parameter);

// Runs a grid on waves of that many lanes, and reports whether the kernels
// were built for that many threads. One call at a time.
bool run_grid(Kernel kernel, const void *parameter, unsigned blocks, unsigned bands, unsigned threads, unsigned lanes);
