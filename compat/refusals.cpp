// The functions that NCCL exports and ccl does not support.
#include <cstddef>
#include <cstdint>

#include "group.hpp"

namespace compat {
namespace {

constexpr const char* no_one_sided_calls = "ccl has no one-sided calls";
constexpr const char* no_parameters =
    "ccl does not have NCCL's parameters; ccl-info shows its settings";
constexpr const char* no_device_code = "ccl has no interface for device code";

/// The outputs become zero, for a caller that does not look at the result.
template <class... Outputs>
ncclResult_t refuse(const char* function, const char* reason, Outputs*... outputs) {
  ((outputs != nullptr ? void(*outputs = {}) : void()), ...);
  return guarded(function, [&] { throw Failure{ncclInvalidUsage, reason}; });
}

/// The rest of its group must not start without it.
ncclResult_t refuse_one_sided(const char* function) {
  return grouped(function, [] { throw Failure{ncclInvalidUsage, no_one_sided_calls}; });
}

}  // namespace
}  // namespace compat

using compat::no_device_code;
using compat::no_parameters;
using compat::refuse;

ncclResult_t ncclPutSignal(const void*, size_t, ncclDataType_t, int, ncclWindow_t, size_t, int, int,
                           unsigned int, ncclComm_t, cudaStream_t) {
  return compat::refuse_one_sided(__func__);
}

ncclResult_t ncclSignal(int, int, int, unsigned int, ncclComm_t, cudaStream_t) {
  return compat::refuse_one_sided(__func__);
}

ncclResult_t ncclWaitSignal(int, ncclWaitSignalDesc_t*, ncclComm_t, cudaStream_t) {
  return compat::refuse_one_sided(__func__);
}

ncclResult_t ncclParamBind(ncclParamHandle_t* parameter, const char*) {
  return refuse(__func__, no_parameters, parameter);
}

ncclResult_t ncclParamGetI8(ncclParamHandle_t, int8_t* value) {
  return refuse(__func__, no_parameters, value);
}

ncclResult_t ncclParamGetI16(ncclParamHandle_t, int16_t* value) {
  return refuse(__func__, no_parameters, value);
}

ncclResult_t ncclParamGetI32(ncclParamHandle_t, int32_t* value) {
  return refuse(__func__, no_parameters, value);
}

ncclResult_t ncclParamGetI64(ncclParamHandle_t, int64_t* value) {
  return refuse(__func__, no_parameters, value);
}

ncclResult_t ncclParamGetU8(ncclParamHandle_t, uint8_t* value) {
  return refuse(__func__, no_parameters, value);
}

ncclResult_t ncclParamGetU16(ncclParamHandle_t, uint16_t* value) {
  return refuse(__func__, no_parameters, value);
}

ncclResult_t ncclParamGetU32(ncclParamHandle_t, uint32_t* value) {
  return refuse(__func__, no_parameters, value);
}

ncclResult_t ncclParamGetU64(ncclParamHandle_t, uint64_t* value) {
  return refuse(__func__, no_parameters, value);
}

ncclResult_t ncclParamGetStr(ncclParamHandle_t, const char** value) {
  return refuse(__func__, no_parameters, value);
}

ncclResult_t ncclParamGet(ncclParamHandle_t, void*, int, int* length) {
  return refuse(__func__, no_parameters, length);
}

ncclResult_t ncclParamGetParameter(const char*, const char** value, int* length) {
  return refuse(__func__, no_parameters, value, length);
}

ncclResult_t ncclParamGetAllParameterKeys(const char*** keys, int* count) {
  return refuse(__func__, no_parameters, keys, count);
}

void ncclParamDumpAll() { refuse(__func__, no_parameters); }

ncclResult_t ncclDevCommCreate(ncclComm_t, const void*, void*) {
  return refuse(__func__, no_device_code);
}

ncclResult_t ncclDevCommDestroy(ncclComm_t, const void*) {
  return refuse(__func__, no_device_code);
}

ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t, size_t, int, void** pointer) {
  return refuse(__func__, no_device_code, pointer);
}

ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t, size_t, int, void** pointer) {
  return refuse(__func__, no_device_code, pointer);
}

ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t, size_t, void** pointer) {
  return refuse(__func__, no_device_code, pointer);
}

ncclResult_t ncclGetMultimemDevicePointer(ncclWindow_t, size_t, ncclMultimemHandle_t,
                                          void** pointer) {
  return refuse(__func__, no_device_code, pointer);
}

ncclResult_t ncclGetPeerDeviceLeInfo(ncclWindow_t, size_t, int, uint32_t* id, size_t* place) {
  return refuse(__func__, no_device_code, id, place);
}

ncclResult_t ncclGetCftDeviceLeInfo(ncclWindow_t, size_t, int, ncclTeam_t, uint32_t* id,
                                    size_t* place) {
  return refuse(__func__, no_device_code, id, place);
}

ncclResult_t ncclGetMultimemDeviceLeInfo(ncclWindow_t, size_t, uint32_t* id, size_t* place) {
  return refuse(__func__, no_device_code, id, place);
}

ncclTeam_t ncclTeamCft(ncclComm_t, int) {
  refuse(__func__, no_device_code);
  return {};
}

ncclTeam_t ncclTeamCftMultimem(ncclComm_t) {
  refuse(__func__, no_device_code);
  return {};
}

ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam_t, int, void*, void*) {
  return refuse(__func__, no_device_code);
}

ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t, ncclTeam_t, int, void*, void*) {
  return refuse(__func__, no_device_code);
}

ncclResult_t ncclGinOutboxCreateRequirement(int, int, void*, void*) {
  return refuse(__func__, no_device_code);
}

ncclResult_t ncclGinInboxA2ACreateRequirement(ncclTeam_t, int, int, void*, void*) {
  return refuse(__func__, no_device_code);
}

ncclResult_t ncclLLA2ACreateRequirement(int, int, void*, void*) {
  return refuse(__func__, no_device_code);
}

int ncclLLA2ACalcSlots(int, int) {
  refuse(__func__, no_device_code);
  return 0;
}
