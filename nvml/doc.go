// Package nvml describes a host's NVIDIA GPUs through the NVIDIA Management
// Library, which comes with the driver and is loaded at run time.
// MXCOMM_NVML_LIBRARY names a library to load in its place.
//
// It needs cgo. Built without, it reports NVML as absent.
package nvml

import "github.com/mxcomm/mxcomm/topology"

// Probe lists the GPUs in PCI order, with each MIG instance as a device. Index
// follows CUDA_VISIBLE_DEVICES, and is -1 for a device that it hides.
//
// The error wraps [topology.ErrAbsent] where there is no library, driver or
// GPU. Where only some calls fail, Probe returns what it learned beside the error.
func Probe() ([]topology.Device, error) { return probe() }
