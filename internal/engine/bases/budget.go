package bases

import (
	"errors"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/mxcomm/mxcomm/internal/raw"
)

// Block is memory for bases.
type Block struct {
	Address uintptr
	Free    func()
	bytes   int
}

// OnHost returns zeroed memory outside Go's heap, which goes back to the system when it is freed.
func OnHost(bytes int) (Block, error) {
	memory, err := unix.Mmap(-1, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return Block{}, err
	}
	keepFromChildren(memory)
	return Block{Address: raw.Address(memory), Free: func() { _ = unix.Munmap(memory) }}, nil
}

// Budget caps the bytes of the caches that share it. They may run on different threads.
type Budget struct {
	mu                sync.Mutex
	limit, used, peak int
}

// NewBudget returns a budget of so many bytes.
func NewBudget(bytes int) *Budget { return &Budget{limit: bytes} }

// Used returns the bytes that bases take now, and the most that they have taken.
func (b *Budget) Used() (now, peak int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used, b.peak
}

func (b *Budget) left() int {
	used, _ := b.Used()
	return b.limit - used
}

func (b *Budget) allocate(bytes int, allocate func(int) (Block, error)) (Block, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if bytes == 0 {
		return Block{}, nil
	}
	if bytes > b.limit-b.used {
		return Block{}, errors.New("another group has taken the room")
	}
	block, err := allocate(bytes)
	if err != nil {
		return Block{}, err
	}
	block.bytes, b.used = bytes, b.used+bytes
	b.peak = max(b.peak, b.used)
	return block, nil
}

func (b *Budget) free(block Block) {
	if block.bytes > 0 {
		block.Free()
		b.mu.Lock()
		defer b.mu.Unlock()
		b.used -= block.bytes
	}
}
