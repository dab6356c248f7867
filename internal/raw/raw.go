// Package raw views values as the bytes that hold them.
package raw

import "unsafe"

// Bytes shares s's memory, in the machine's byte order.
func Bytes[T float32 | uint16](s []T) []byte {
	var value T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(value)))
}
