package driver

// symbol is a function of a driver.
type symbol int

const (
	initialize symbol = iota
	errorString
	deviceCount
	deviceGet
	deviceName
	deviceUUID
	devicePCI
	deviceAttribute
	deviceProperties
	contextRetain
	contextRelease
	contextPush
	contextPop
	getDevice
	setDevice
	exchangeCaptureMode
	memoryAlloc
	memoryFree
	hostAlloc
	hostFree
	copyToDevice
	copyToHost
	copyOnDevice
	streamCreate
	streamDestroy
	streamSynchronize
	streamQuery
	streamWait
	eventCreate
	eventDestroy
	eventRecord
	eventQuery
	eventSynchronize
	eventElapsed
	moduleLoad
	moduleUnload
	moduleFunction
	launch
	allocWithFlags
	ipcExport
	ipcOpen
	ipcClose
	physicalGranularity
	physicalCreate
	physicalRelease
	physicalExport
	physicalImport
	addressReserve
	addressFree
	addressMap
	addressUnmap
	addressAllow
	hostRegister
	hostUnregister
	hostAddress
	streamWaitValue
	streamCapture
	symbolCount
)

// symbolNames pairs functions that take the same arguments, errorString apart.
// An empty name is not needed on that platform.
var symbolNames = [symbolCount]struct{ cuda, hip string }{
	initialize:          {"cuInit", "hipInit"},
	errorString:         {"cuGetErrorString", "hipGetErrorString"},
	deviceCount:         {"cuDeviceGetCount", "hipGetDeviceCount"},
	deviceGet:           {"cuDeviceGet", "hipDeviceGet"},
	deviceName:          {"cuDeviceGetName", "hipDeviceGetName"},
	deviceUUID:          {"cuDeviceGetUuid_v2", "hipDeviceGetUuid"},
	devicePCI:           {"cuDeviceGetPCIBusId", "hipDeviceGetPCIBusId"},
	deviceAttribute:     {cuda: "cuDeviceGetAttribute"},
	deviceProperties:    {hip: "hipGetDevicePropertiesR0600"},
	contextRetain:       {cuda: "cuDevicePrimaryCtxRetain"},
	contextRelease:      {cuda: "cuDevicePrimaryCtxRelease_v2"},
	contextPush:         {cuda: "cuCtxPushCurrent_v2"},
	contextPop:          {cuda: "cuCtxPopCurrent_v2"},
	getDevice:           {hip: "hipGetDevice"},
	setDevice:           {hip: "hipSetDevice"},
	exchangeCaptureMode: {"cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode"},
	memoryAlloc:         {"cuMemAlloc_v2", "hipMalloc"},
	memoryFree:          {"cuMemFree_v2", "hipFree"},
	hostAlloc:           {"cuMemHostAlloc", "hipHostMalloc"},
	hostFree:            {"cuMemFreeHost", "hipHostFree"},
	copyToDevice:        {"cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync"},
	copyToHost:          {"cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync"},
	copyOnDevice:        {"cuMemcpyDtoDAsync_v2", "hipMemcpyDtoDAsync"},
	streamCreate:        {"cuStreamCreate", "hipStreamCreateWithFlags"},
	streamDestroy:       {"cuStreamDestroy_v2", "hipStreamDestroy"},
	streamSynchronize:   {"cuStreamSynchronize", "hipStreamSynchronize"},
	streamQuery:         {"cuStreamQuery", "hipStreamQuery"},
	streamWait:          {"cuStreamWaitEvent", "hipStreamWaitEvent"},
	eventCreate:         {"cuEventCreate", "hipEventCreateWithFlags"},
	eventDestroy:        {"cuEventDestroy_v2", "hipEventDestroy"},
	eventRecord:         {"cuEventRecord", "hipEventRecord"},
	eventQuery:          {"cuEventQuery", "hipEventQuery"},
	eventSynchronize:    {"cuEventSynchronize", "hipEventSynchronize"},
	eventElapsed:        {"cuEventElapsedTime", "hipEventElapsedTime"},
	moduleLoad:          {"cuModuleLoadData", "hipModuleLoadData"},
	moduleUnload:        {"cuModuleUnload", "hipModuleUnload"},
	moduleFunction:      {"cuModuleGetFunction", "hipModuleGetFunction"},
	launch:              {"cuLaunchKernel", "hipModuleLaunchKernel"},
	allocWithFlags:      {hip: "hipExtMallocWithFlags"},
	ipcExport:           {"cuIpcGetMemHandle", "hipIpcGetMemHandle"},
	ipcOpen:             {"cuIpcOpenMemHandle_v2", "hipIpcOpenMemHandle"},
	ipcClose:            {"cuIpcCloseMemHandle", "hipIpcCloseMemHandle"},
	physicalGranularity: {cuda: "cuMemGetAllocationGranularity"},
	physicalCreate:      {cuda: "cuMemCreate"},
	physicalRelease:     {cuda: "cuMemRelease"},
	physicalExport:      {cuda: "cuMemExportToShareableHandle"},
	physicalImport:      {cuda: "cuMemImportFromShareableHandle"},
	addressReserve:      {cuda: "cuMemAddressReserve"},
	addressFree:         {cuda: "cuMemAddressFree"},
	addressMap:          {cuda: "cuMemMap"},
	addressUnmap:        {cuda: "cuMemUnmap"},
	addressAllow:        {cuda: "cuMemSetAccess"},
	hostRegister:        {cuda: "cuMemHostRegister_v2"},
	hostUnregister:      {cuda: "cuMemHostUnregister"},
	hostAddress:         {cuda: "cuMemHostGetDevicePointer_v2"},
	streamWaitValue:     {cuda: "cuStreamWaitValue32_v2"},
	streamCapture:       {"cuStreamGetCaptureInfo_v2", "hipStreamGetCaptureInfo_v2"},
}
