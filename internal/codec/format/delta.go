package format

// DeltaName names the lossless codec, whose bytes package delta defines. It has no Spec, since
// the length of its messages depends on their values. A plan needs only the sizes here.
const DeltaName = "delta"

const (
	// DeltaBlock is how many values share a code's parameters, and DeltaTile how many share a checksum.
	DeltaBlock, DeltaTile = 1024, 8 * 1024
	// DeltaHeadBytes is the size of a message's head, and DeltaEntryBytes that of each tile's entry after it.
	DeltaHeadBytes, DeltaEntryBytes = 8, 12
)

// DeltaUnchanged is the length of a message in which no value has changed. None is shorter.
func DeltaUnchanged(values int) int {
	return DeltaHeadBytes + DeltaEntryBytes*((values+DeltaTile-1)/DeltaTile)
}

// DeltaBound is room for any message of so many values, in a multiple of 16 bytes.
func DeltaBound(values int, t DType) int {
	words, planes := (values+1)/2+(values+DeltaBlock-1)/DeltaBlock, t.Size()/2
	return (DeltaUnchanged(values) + 4*words*planes + 15) &^ 15
}
