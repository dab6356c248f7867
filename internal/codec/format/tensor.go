package format

// Tensor is values in host memory.
type Tensor struct {
	data  []byte
	dtype DType
}

// View takes little-endian values of a type as a tensor.
func View(data []byte, dtype DType) Tensor { return Tensor{data, dtype} }

// Bytes is the tensor's memory.
func (t Tensor) Bytes() []byte { return t.data }

// DType is the type of the values.
func (t Tensor) DType() DType { return t.dtype }

// Len is the number of values.
func (t Tensor) Len() int { return len(t.data) / t.dtype.Size() }
