package main

/*
#include <stdlib.h>
#include "mxcomm.h"

// cgo drops const. With these, the C compiler holds the exports to the header.
typedef const char const_char;
typedef const mxcomm_job const_job;
typedef const mxcomm_piece const_piece;
*/
import "C"

import (
	"errors"
	"fmt"
	"runtime/debug"
	"unsafe"

	"github.com/mxcomm/mxcomm/compress"
	"github.com/mxcomm/mxcomm/internal/codec/format"
)

var errNull = errors.New("a required pointer is null")

// guard runs the body of an export, and turns its error or panic into a message.
func guard(body func() error) (message *C.char) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			message = C.CString(fmt.Sprint("panic: ", cause))
		}
	}()
	if err := body(); err != nil {
		return C.CString(err.Error())
	}
	return nil
}

func parse(name *C.const_char) (compress.Codec, error) {
	if name == nil {
		return compress.Codec{}, errNull
	}
	return compress.Parse(C.GoString(name))
}

//export mxcomm_abi_version
func mxcomm_abi_version() C.uint32_t { return C.MXCOMM_ABI_VERSION }

//export mxcomm_free
func mxcomm_free(text *C.char) { C.free(unsafe.Pointer(text)) }

//export mxcomm_describe
func mxcomm_describe(codec *C.const_char, name **C.char, group *C.int64_t) *C.char {
	return guard(func() error {
		if name == nil || group == nil {
			return errNull
		}
		c, err := parse(codec)
		if err != nil {
			return err
		}
		*name, *group = C.CString(c.String()), C.int64_t(format.Spec(c).Group())
		return nil
	})
}

//export mxcomm_size
func mxcomm_size(codec *C.const_char, rows, cols C.int64_t, size *C.int64_t) *C.char {
	return guard(func() error {
		if size == nil {
			return errNull
		}
		c, err := parse(codec)
		if err != nil {
			return err
		}
		if rows < 0 || cols < 0 || cols > 0 && rows > maxValues/cols {
			return fmt.Errorf("a piece of %d rows and %d columns is negative or too large", rows, cols)
		}
		*size = C.int64_t(c.Size(int(rows), int(cols)))
		return nil
	})
}

//export mxcomm_kernel
func mxcomm_kernel(platform, device C.int32_t, name **C.char) *C.char {
	return guard(func() error {
		if name == nil {
			return errNull
		}
		kernel, err := kernelAt(place{platform, device})
		if err == nil {
			*name = C.CString(kernel)
		}
		return err
	})
}

//export mxcomm_encode
func mxcomm_encode(codec *C.const_char, job *C.const_job, pieces *C.const_piece, count C.int64_t) *C.char {
	return guard(func() error {
		c, err := newCall(codec, job, pieces, count)
		if err != nil {
			return err
		}
		return c.encode()
	})
}

//export mxcomm_decode
func mxcomm_decode(codec *C.const_char, job *C.const_job, pieces *C.const_piece, count C.int64_t) *C.char {
	return guard(func() error {
		c, err := newCall(codec, job, pieces, count)
		if err != nil {
			return err
		}
		return c.decode()
	})
}

// newCall checks what the codecs cannot: that the pointers can become slices.
func newCall(codec *C.const_char, job *C.const_job, pieces *C.const_piece, count C.int64_t) (call, error) {
	c, err := parse(codec)
	switch {
	case err != nil:
		return call{}, err
	case job == nil, pieces == nil && count > 0, job.values == nil && job.length > 0, job.encoded == nil && job.size > 0:
		return call{}, errNull
	case count < 0, job.length < 0, job.size < 0, job.length > maxValues:
		return call{}, fmt.Errorf("%d pieces, %d values and %d bytes: a count is negative or too large", count, job.length, job.size)
	case job.dtype < C.MXCOMM_FLOAT32, job.dtype > C.MXCOMM_FLOAT16:
		return call{}, fmt.Errorf("unknown dtype %d", job.dtype)
	}
	return call{c, job, unsafe.Slice((*compress.Piece)(unsafe.Pointer(pieces)), count)}, nil
}
