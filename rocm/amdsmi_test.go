package rocm

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"testing"
)

// installed is loaded once: a second time, it is found by name and has no path.
var installed = sync.OnceValues(load)

// standIn builds an AMD SMI in a folder that ROCM_PATH can name.
func standIn(t *testing.T) (folder, library string) {
	t.Helper()
	l, err := installed()
	if err != nil || l.dialect != &rocmSMI {
		lacking(t, "ROCm SMI 7, such as conda-forge's rocm-smi, named by ROCM_PATH or MXCOMM_ROCM_SMI_LIBRARY")
	}
	if _, err := exec.LookPath("cc"); err != nil {
		lacking(t, "a C compiler")
	}
	folder = t.TempDir()
	library = filepath.Join(folder, "lib/libamd_smi.so.27")
	must(t, os.Mkdir(filepath.Dir(library), 0o755))
	compile := exec.Command("cc", "-std=gnu17", "-shared", "-fPIC", fmt.Sprintf("-DROCM_SMI=%q", l.path), "testdata/amdsmi.c", "-o", library, "-ldl")
	if text, err := compile.CombinedOutput(); err != nil {
		t.Fatalf("build the stand-in for AMD SMI: %v\n%s", err, text)
	}
	return folder, library
}

// probe asks ROCm SMI, and requires the same of AMD SMI: the stand-in, or the
// real one that MXCOMM_TEST_AMD_SMI names.
func probe(t *testing.T, sys string, environment ...string) outcome {
	t.Helper()
	_, library := standIn(t)
	want := probeOnce(t, sys, environment...)
	got := probeOnce(t, sys, append(environment, "MXCOMM_ROCM_SMI_LIBRARY="+cmp.Or(os.Getenv("MXCOMM_TEST_AMD_SMI"), library))...)
	if got.Absent != want.Absent || (got.Error == "") != (want.Error == "") || len(got.Devices) != len(want.Devices) {
		t.Fatalf("AMD SMI gives %+v\nROCm SMI gives %+v", got, want)
	}
	for i, d := range got.Devices {
		if d.Name != "" {
			d.Name = want.Devices[i].Name // each library has its own table of names
		}
		if !reflect.DeepEqual(d, want.Devices[i]) {
			t.Fatalf("AMD SMI gives %+v\nROCm SMI gives %+v", d, want.Devices[i])
		}
	}
	return want
}

func TestAMDSMIAlone(t *testing.T) {
	folder, _ := standIn(t)
	if l, _ := installed(); !filepath.IsAbs(l.path) {
		t.Skip("ROCm SMI is on the loader's path, so it cannot be absent")
	}
	sys := mi210.build(t)
	alone := func(setting string) outcome {
		return probeOnce(t, sys, "ROCM_PATH="+folder, "MXCOMM_ROCM_SMI_LIBRARY=", setting)
	}
	for setting, name := range map[string]string{"AMD_SMI_NAME=Instinct MI210": "Instinct MI210", "AMD_SMI_RELEASE=26": "0x740f"} {
		if o := alone(setting); o.Error != "" || len(o.Devices) != 8 || o.Devices[7].Name != name || o.Devices[7].Arch != "gfx90a" {
			t.Errorf("with %s: %+v", setting, o)
		}
	}
	if o := alone("AMD_SMI_RELEASE=25"); !o.Absent || !strings.Contains(o.Error, "install ROCm SMI") {
		t.Errorf("with a release whose structures differ: %+v", o)
	}
}
