package driver

import (
	"errors"
	"fmt"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Info describes a visible device.
type Info struct {
	Platform string
	Index    int // among the visible devices
	Name     string
	UUID     string // "GPU-" and what the vendor's tools print
	PCI      string // lower case, such as "0000:3b:00.0"
	Arch     string // such as "sm_90" or "gfx942"
	// Multiprocessors is what AMD calls compute units.
	Multiprocessors int
}

// Devices lists the platform's visible devices. It creates no context.
func Devices(platform string) ([]Info, error) {
	l, err := load(platform)
	if err != nil {
		return nil, err
	}
	count, err := l.count()
	if err != nil {
		return nil, err
	}
	devices := make([]Info, count)
	for i := range devices {
		if devices[i], _, err = l.describe(i); err != nil {
			return nil, err
		}
	}
	return devices, nil
}

func (l *library) count() (int, error) {
	var count int32
	err := l.call(deviceCount, uintptr(unsafe.Pointer(&count)))
	if hasStatus(err, statusNoDevice) || err == nil && count == 0 {
		return 0, fmt.Errorf("%w: the %s driver sees no device", ErrUnavailable, l.platform)
	}
	return int(count), err
}

// describe also returns the driver's handle for the device.
func (l *library) describe(index int) (Info, uintptr, error) {
	var handle int32
	if err := l.call(deviceGet, uintptr(unsafe.Pointer(&handle)), uintptr(index)); err != nil {
		return Info{}, 0, err
	}
	device := uintptr(handle)
	var name, pci [256]byte
	var id [16]byte
	arch, multiprocessors, err := l.properties(device)
	err = errors.Join(err,
		l.call(deviceName, uintptr(unsafe.Pointer(&name)), uintptr(len(name)), device),
		l.call(devicePCI, uintptr(unsafe.Pointer(&pci)), uintptr(len(pci)), device),
		l.call(deviceUUID, uintptr(unsafe.Pointer(&id)), device))
	uuid := fmt.Sprintf("%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:])
	if l.platform == HIP {
		uuid = unix.ByteSliceToString(id[:]) // already hexadecimal text
	}
	return Info{
		Platform: l.platform,
		Index:    index,
		Name:     unix.ByteSliceToString(name[:]),
		UUID:     "GPU-" + uuid,
		PCI:      strings.ToLower(unix.ByteSliceToString(pci[:])),
		Arch:     arch,

		Multiprocessors: int(multiprocessors),
	}, device, err
}

func (l *library) properties(device uintptr) (arch string, multiprocessors int32, err error) {
	if l.platform == HIP {
		// hipDeviceProp_tR0600, whose layout is frozen by its suffix.
		var properties struct {
			_                   [0]uint64
			_                   [388]byte
			multiProcessorCount int32
			_                   [768]byte
			gcnArchName         [256]byte
			_                   [56]byte
		}
		err := l.call(deviceProperties, uintptr(unsafe.Pointer(&properties)), device)
		// Features follow the name: "gfx942:sramecc+:xnack-".
		arch, _, _ := strings.Cut(unix.ByteSliceToString(properties.gcnArchName[:]), ":")
		return arch, properties.multiProcessorCount, err
	}
	const multiprocessorCount, capabilityMajor, capabilityMinor = 16, 75, 76
	var major, minor int32
	err = errors.Join(
		l.call(deviceAttribute, uintptr(unsafe.Pointer(&multiprocessors)), multiprocessorCount, device),
		l.call(deviceAttribute, uintptr(unsafe.Pointer(&major)), capabilityMajor, device),
		l.call(deviceAttribute, uintptr(unsafe.Pointer(&minor)), capabilityMinor, device))
	return fmt.Sprintf("sm_%d%d", major, minor), multiprocessors, err
}
