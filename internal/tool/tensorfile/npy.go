package tensorfile

import (
	"archive/zip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"path"
	"regexp"
	"strconv"
	"strings"
)

const (
	npyMagic     = "\x93NUMPY"
	maxNPYHeader = 1 << 20 // only records with thousands of fields pass 64 KiB
	maxDeflate   = 1032    // the best ratio that the format allows
)

var errObjects = errors.New("it is a pickled array of Python objects, which can run code when it is loaded; if you trust it, convert it: " +
	`numpy.savez("out.npz", *numpy.load(FILE, allow_pickle=True)) for a list of arrays`)

// The header is a Python dict with these three keys. A list as descr describes records.
var (
	npyDescr   = regexp.MustCompile(`['"]descr['"]\s*:\s*(?:['"]([^'"]*)['"]|\[)`)
	npyFortran = regexp.MustCompile(`['"]fortran_order['"]\s*:\s*(True|False)\b`)
	npyShape   = regexp.MustCompile(`['"]shape['"]\s*:\s*\(\s*((?:\d+L?\s*,\s*)*(?:\d+L?)?)\s*\)`)
	npyNumber  = regexp.MustCompile(`^([<>|=]?)([fiucbV])(\d{1,2})$`)
	digits     = regexp.MustCompile(`\d+`)
)

// parseNPY reads the header at the start of r, which holds size bytes.
func parseNPY(r io.Reader, size int64, name string) (Tensor, error) {
	header, start, err := readNPYHeader(r, size)
	if err != nil {
		return Tensor{}, err
	}
	descr, fortran, shape := npyDescr.FindStringSubmatch(header), npyFortran.FindStringSubmatch(header), npyShape.FindStringSubmatch(header)
	if descr == nil || fortran == nil || shape == nil {
		return Tensor{}, fmt.Errorf("the .npy header lacks a valid descr, fortran_order or shape: %.100q", strings.TrimSpace(header))
	}
	t := Tensor{Name: name, Shape: []int{}, Bytes: size - start, start: start}
	long := 0
	for _, text := range digits.FindAllString(shape[1], maxDims+1) {
		d, err := strconv.Atoi(text)
		if err != nil {
			return Tensor{}, fmt.Errorf("the dimension %.40s claims more values than a file can hold", text)
		}
		t.Shape = append(t.Shape, d)
		if d > 1 {
			long++
		}
	}
	t.fortran = fortran[1] == "True" && long > 1 // else both orders are the same
	n, err := count(t.Shape)
	if err != nil {
		return Tensor{}, err
	}
	width := t.setNPYType(descr[1])
	switch claimed := n * width; {
	case width == 0:
	case claimed > t.Bytes:
		return Tensor{}, fmt.Errorf("truncated: the header claims %d bytes (%s %v), and %d follow it", claimed, t.DType, t.Shape, t.Bytes)
	case claimed < t.Bytes:
		return Tensor{}, fmt.Errorf("the header claims %d bytes (%s %v), but %d follow it; for several arrays in one file use numpy.savez", claimed, t.DType, t.Shape, t.Bytes)
	}
	return t, nil
}

func readNPYHeader(r io.Reader, size int64) (header string, end int64, err error) {
	// Version 1 gives the header's length in two bytes, later ones in four.
	var lead [12]byte
	if _, err := io.ReadFull(r, lead[:10]); err != nil {
		return "", 0, fmt.Errorf("truncated inside the .npy header: %w", err)
	}
	if string(lead[:6]) != npyMagic {
		return "", 0, fmt.Errorf("not a .npy file: it starts with %q", lead[:6])
	}
	switch lead[6] {
	case 1:
		end = 10
	case 2, 3:
		end = 12
	default:
		return "", 0, fmt.Errorf(".npy version %d.%d is unknown; versions 1 to 3 are read", lead[6], lead[7])
	}
	if _, err := io.ReadFull(r, lead[10:end]); err != nil {
		return "", 0, fmt.Errorf("truncated inside the .npy header: %w", err)
	}
	length := int64(binary.LittleEndian.Uint32(lead[8:]))
	if length > size-end {
		return "", 0, fmt.Errorf("truncated: the .npy header claims to be %d bytes long, and %d are left", length, size-end)
	}
	if length > maxNPYHeader {
		return "", 0, fmt.Errorf("the .npy header is %d bytes long; the limit is %d", length, maxNPYHeader)
	}
	text := make([]byte, length)
	if _, err := io.ReadFull(r, text); err != nil {
		return "", 0, fmt.Errorf("reading the .npy header: %w", err)
	}
	return string(text), end + length, nil
}

// setNPYType returns the bytes a value takes, or 0 for types other than numbers.
func (t *Tensor) setNPYType(descr string) int64 {
	number := npyNumber.FindStringSubmatch(descr)
	switch {
	case descr == "":
		t.DType, t.Unreadable = "record", notFloat("record")
		return 0
	case strings.HasPrefix(descr, "|O"):
		t.DType, t.Unreadable = "object", errObjects
		return 0
	case number == nil:
		t.DType = fmt.Sprintf("%.20q", descr)
		t.Unreadable = notFloat(t.DType)
		return 0
	}
	width, _ := strconv.ParseInt(number[3], 10, 64)
	family := map[string]string{"f": "float", "i": "int", "u": "uint", "c": "complex", "b": "bool", "V": "void"}[number[2]]
	t.DType = fmt.Sprint(family, 8*width)
	switch descr {
	case "|b1":
		t.DType = "bool"
	case "<V2", ">V2":
		// NumPy has no name for ml_dtypes' bfloat16, but plain bytes get no byte order.
		t.DType = "bfloat16"
	case "|V2":
		t.Unreadable = errors.New("its type is two raw bytes; if they are bfloat16, save array.view(ml_dtypes.bfloat16)")
		return width
	}
	t.setElement(number[1] == ">")
	return width
}

// setElement derives the reader from DType.
func (t *Tensor) setElement(bigEndian bool) {
	kind, ok := kinds[t.DType]
	if !ok {
		t.Unreadable = notFloat(t.DType)
	}
	t.element = element{kind, bigEndian}
}

func parseNPZ(r io.ReaderAt, size int64) ([]Tensor, error) {
	archive, err := zip.NewReader(r, size)
	if err != nil {
		return nil, fmt.Errorf("truncated or damaged .npz: %w", err)
	}
	var tensors []Tensor
	left := uint64(size)
	for _, member := range archive.File {
		if path.Base(member.Name) == "data.pkl" { // torch.save
			return nil, errPickle
		}
		name, ok := strings.CutSuffix(member.Name, ".npy")
		if !ok || strings.HasPrefix(name, "__MACOSX/") {
			continue
		}
		most := member.CompressedSize64
		if member.Method != zip.Store {
			most *= maxDeflate
		}
		if member.CompressedSize64 > left || member.UncompressedSize64 > most {
			return nil, fmt.Errorf("%q claims %d bytes, more than the file holds", member.Name, member.UncompressedSize64)
		}
		left -= member.CompressedSize64
		t, err := parseMember(member, name)
		if err != nil {
			return nil, fmt.Errorf("%q: %w", member.Name, err)
		}
		tensors = append(tensors, t)
	}
	if len(tensors) == 0 && len(archive.File) > 0 {
		return nil, errors.New("it is a zip archive with no .npy file inside")
	}
	return tensors, checkNames(tensors)
}

func parseMember(member *zip.File, name string) (Tensor, error) {
	r, err := member.Open()
	if err != nil {
		return Tensor{}, err
	}
	defer r.Close()
	t, err := parseNPY(r, int64(member.UncompressedSize64), name)
	t.member = member
	return t, err
}

// npyHeader is what numpy.save writes before float32 values in C order.
func npyHeader(shape []int) []byte {
	dims := strings.ReplaceAll(strings.Trim(fmt.Sprint(shape), "[]"), " ", ", ")
	if len(shape) == 1 {
		dims += ","
	}
	text := "{'descr': '<f4', 'fortran_order': False, 'shape': (" + dims + "), }"
	text += strings.Repeat(" ", 63-(10+len(text))%64) + "\n" // values start at a multiple of 64
	return append(binary.LittleEndian.AppendUint16([]byte(npyMagic+"\x01\x00"), uint16(len(text))), text...)
}
