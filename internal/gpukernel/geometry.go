package gpukernel

// The shape of a block, as in src/base.h, encode.h and decode.h.
const (
	// Threads is the number of threads in a block.
	Threads    = 256
	encodeTile = 4 * Threads // slots
	decodeTile = 4 * Threads
	// A band's values should fit in the cache several times.
	bandTiles = 256
)
