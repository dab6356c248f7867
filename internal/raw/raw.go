// Package raw views values as the bytes that hold them.
package raw

import "unsafe"

// Bytes shares s's memory, in the machine's byte order.
func Bytes[T float32 | uint16](s []T) []byte {
	var value T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(value)))
}

// At views memory that lies outside Go's heap.
func At(addr uintptr, bytes int) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(nil, addr)), bytes)
}

// Address is where memory starts.
func Address(memory []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(memory))) }
