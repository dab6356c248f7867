package bases

import "golang.org/x/sys/unix"

// keepFromChildren spares a fork, as of a data loader's workers, from sharing the pages, each of which
// the next step would then have to copy. It also asks for huge pages. A kernel may decline either.
func keepFromChildren(memory []byte) {
	_ = unix.Madvise(memory, unix.MADV_DONTFORK)
	_ = unix.Madvise(memory, unix.MADV_HUGEPAGE)
}
