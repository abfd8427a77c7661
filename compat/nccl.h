/* NCCL's C interface, as ccl implements it. docs/from-nccl.md lists the differences.
 * The names, values and layouts are NCCL's, since programs are compiled against them. */
#ifndef NCCL_H_
#define NCCL_H_

#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#ifdef __cplusplus
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#endif

/* The interface is that of NCCL 2.32, but the version is the last one without device code and
 * one-sided calls: programs go by it to leave those out. */
#define NCCL_MAJOR 2
#define NCCL_MINOR 27
#define NCCL_PATCH 7
#define NCCL_SUFFIX ""
#define NCCL_VERSION(major, minor, patch) \
  ((major) * ((major) <= 2 && (minor) <= 8 ? 1000 : 10000) + (minor) * 100 + (patch))
#define NCCL_VERSION_CODE 22707

#define NCCL_COMM_NULL NULL
#define NCCL_UNIQUE_ID_BYTES 128
#define NCCL_SPLIT_NOCOLOR (-1)
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
#define NCCL_REVOKE_DEFAULT 0
#define NCCL_SUSPEND_MEM 1
#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_GIN_ONLY 4
#define NCCL_WIN_CFT_COUNTED 8
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096
#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2
#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT (-1.0f)

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ncclComm* ncclComm_t;
typedef struct ncclWindow* ncclWindow_t;
typedef struct ncclParamHandle* ncclParamHandle_t;

typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef enum {
  ncclSuccess,
  ncclUnhandledCudaError,
  ncclSystemError,
  ncclInternalError,
  ncclInvalidArgument,
  ncclInvalidUsage,
  ncclRemoteError,
  ncclInProgress,
  ncclTimeout,
  ncclNumResults
} ncclResult_t;

typedef enum {
  ncclInt8,
  ncclUint8,
  ncclInt32,
  ncclUint32,
  ncclInt64,
  ncclUint64,
  ncclFloat16,
  ncclFloat32,
  ncclFloat64,
  ncclBfloat16,
  ncclFloat8e4m3,
  ncclFloat8e5m2,
  ncclNumTypes,
  ncclChar = ncclInt8,
  ncclInt = ncclInt32,
  ncclHalf = ncclFloat16,
  ncclFloat = ncclFloat32,
  ncclDouble = ncclFloat64
} ncclDataType_t;

/* Values from ncclNumOps on come from ncclRedOpCreatePreMulSum. */
typedef enum {
  ncclSum,
  ncclProd,
  ncclMax,
  ncclMin,
  ncclAvg,
  ncclNumOps,
  ncclMaxRedOp = INT_MAX
} ncclRedOp_t;

typedef enum { ncclScalarDevice, ncclScalarHostImmediate } ncclScalarResidence_t;

typedef enum {
  ncclHostCftDefault = INT_MIN,
  ncclHostCftEnable = 1,
  ncclHostCftDisable,
  ncclHostCftFallback
} ncclHostCftMode_t;

typedef enum {
  ncclNvlsHostModeDefault = INT_MIN,
  ncclNvlsHostModeEnable = 0,
  ncclNvlsHostModeDisableTransport,
  ncclNvlsHostModeDisableSymmetricMultimem,
  ncclNvlsHostModeDisable = INT_MAX
} ncclNvlsHostMode_t;

/* Structures that begin with `size` have grown from version to version. ccl touches no more of one
 * than that says. */

/* ccl follows `blocking` and `maxCTAs`. The rest tune parts of NCCL that it does not have. */
typedef struct {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int blocking;
  int cgaClusterSize;
  int minCTAs;
  int maxCTAs;
  const char* netName;
  int splitShare;
  int trafficClass;
  const char* commName;
  int collnetEnable;
  int CTAPolicy;
  int shrinkShare;
  int nvlsCTAs;
  int nChannelsPerNetPeer;
  int nvlinkCentricSched;
  int graphUsageMode;
  int numRmaCtx;
  int maxP2pPeers;
  int graphStreamOrdering;
  int launchOrderImplicit;
  int numRmaSig;
  int rmaEagerInit;
  int hostCftMode;
  int nvlsHostMode;
} ncclConfig_t;

/* clang-format off */
#define NCCL_CONFIG_INITIALIZER                                                           \
  {sizeof(ncclConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE,                               \
   INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL, INT_MIN, INT_MIN, NULL,                      \
   INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN,       \
   INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN}
/* clang-format on */

typedef struct ncclConfigExt {
  struct ncclConfigExt* next;
  struct {
    int vendorId;
    int optionId;
  } key;
  union {
    int i;
    const char* s;
    void* raw;
  } val;
} ncclConfigExt_t;

/* For one collective. ccl records the event just before the launch, and refuses a forced
 * `algSelection`. The rest are hints that it passes over. */
typedef struct {
  size_t size;
  unsigned int magic;
  unsigned int version;
  ncclConfigExt_t* ext;
  int minCTAs;
  int maxCTAs;
  int nvlsCTAs;
  int cgaClusterSize;
  const char* algSelection;
  int forceAlgSelection;
  int CTAPolicy;
  uint64_t userProfilerTag;
  cudaEvent_t launchCompletionEvent;
} ncclCollConfig_t;

/* clang-format off */
#define NCCL_COLLCONFIG_INITIALIZER                             \
  {sizeof(ncclCollConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, \
   NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL, 1, INT_MIN, 0, NULL}
/* clang-format on */

typedef enum { NCCL_ENCRYPTION_MODE_NONE, NCCL_ENCRYPTION_MODE_PSK } ncclEncryptionMode_t;

typedef struct {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int mode;
  const char* psk;
} ncclEncryptionConfig_t;

#define NCCL_ENCRYPTION_CONFIG_INITIALIZER                                                       \
  {sizeof(ncclEncryptionConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NCCL_ENCRYPTION_MODE_NONE, \
   NULL}

/* Every kind of support is reported as absent, and `nvmlDev` as -1. */
typedef struct {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int rank;
  int nRanks;
  int cudaDev;
  int nvmlDev;
  bool deviceApiSupport;
  bool multimemSupport;
  int ginType;
  int nLsaTeams;
  bool hostRmaSupport;
  int railedGinType;
  uint64_t commHash;
  int ginMinStride;
  int ginConnectionType;
  bool ginSupport[64];
  size_t devCommRuntimeVersionSize;
  bool cftSupport;
  bool cftMulticastSupport;
  bool cftCountedSupport;
} ncclCommProperties_t;

/* clang-format off */
#define NCCL_COMM_PROPERTIES_INITIALIZER                            \
  {sizeof(ncclCommProperties_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, \
   0, 0, 0, 0, false, false, 0, 0, false, 0, 0, 0, 0, {false}, 0, false, false, false}
/* clang-format on */

typedef struct {
  int nRanks;
  int rank;
  int stride;
} ncclTeam_t;

typedef struct {
  void* mcBasePtr;
} ncclMultimemHandle_t;

typedef struct {
  int opCnt;
  int peer;
  int sigIdx;
  int ctx;
} ncclWaitSignalDesc_t;

typedef enum {
  ncclStatGpuMemSuspend,
  ncclStatGpuMemSuspended,
  ncclStatGpuMemPersist,
  ncclStatGpuMemTotal
} ncclCommMemStat_t;

typedef struct {
  size_t size;
  unsigned int magic;
  unsigned int version;
  float estimatedTime;
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER \
  {sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT}

ncclResult_t ncclGetVersion(int* version);
const char* ncclGetErrorString(ncclResult_t result);
/* The process's latest error, with its cause and the rank at fault. `comm` may be null. */
const char* ncclGetLastError(ncclComm_t comm);
/* These have nothing to do, since each new communicator reads the settings again. */
void ncclResetDebugInit(void);
void ncclResetDebugInitInternal(void);
/* Only NCCL_ENCRYPTION_MODE_NONE is accepted. */
ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t* config);

/* Making and ending communicators. */
ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config);
ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int id_count,
                                      ncclUniqueId* ids, ncclConfig_t* config);
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int size, const int* devices);
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child,
                           ncclConfig_t* config);
ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int excluded_count, ncclComm_t* child,
                            ncclConfig_t* config, int flags);
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* id);
/* A new rank passes no `comm`. The others pass -1 as `rank`, and need not pass the ID. */
ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId* id, int rank,
                          ncclComm_t* child, ncclConfig_t* config);
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags);
ncclResult_t ncclCommFinalize(ncclComm_t comm);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommAbort(ncclComm_t comm);
/* The first two are collective. Between them, the communicator takes no operation. */
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value);

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state);
ncclResult_t ncclCommCount(ncclComm_t comm, int* size);
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank);
ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t* properties);

/* A program's kernels reach no other rank's memory, so each rank is alone in its LSA team. On an
 * error a team is all zeros, and a rank is -1. */
ncclTeam_t ncclTeamWorld(ncclComm_t comm);
ncclTeam_t ncclTeamRail(ncclComm_t comm);
ncclTeam_t ncclTeamLsa(ncclComm_t comm);
int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank);
int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank);

/* Memory. Only windows are registered by all ranks together. */
ncclResult_t ncclMemAlloc(void** memory, size_t bytes);
ncclResult_t ncclMemFree(void* memory);
ncclResult_t ncclCommRegister(ncclComm_t comm, void* buffer, size_t bytes, void** handle);
ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle);
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buffer, size_t bytes,
                                    ncclWindow_t* window, int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window);
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void** buffer);

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* Operations. Where a buffer has a part for each rank, `count` is that of one part. */
ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBcast(void* inout, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream);
ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclScatter(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);
ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);

/* The same collectives. `config` may be null. */
ncclResult_t ncclAllReduceConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                                 ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config);
ncclResult_t ncclReduceConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                              ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t* config);
ncclResult_t ncclReduceScatterConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                                     ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                     const ncclCollConfig_t* config);
ncclResult_t ncclBroadcastConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                                 int root, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config);
ncclResult_t ncclAllGatherConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                                 ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config);
ncclResult_t ncclAlltoAllConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                                ncclComm_t comm, cudaStream_t stream,
                                const ncclCollConfig_t* config);
ncclResult_t ncclGatherConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                              int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t* config);
ncclResult_t ncclScatterConfig(const void* in, void* out, size_t count, ncclDataType_t type,
                               int root, ncclComm_t comm, cudaStream_t stream,
                               const ncclCollConfig_t* config);

ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

/* Not offered: these say so, and return ncclInvalidUsage or zeros. An output becomes zero or null,
 * unless it is of a type from NCCL's device headers, which stays as it is. */

/* It ends the group and drops its calls. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* info);

ncclResult_t ncclPutSignal(const void* in, size_t count, ncclDataType_t type, int peer,
                           ncclWindow_t window, size_t offset, int signal, int context,
                           unsigned int flags, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclSignal(int peer, int signal, int context, unsigned int flags, ncclComm_t comm,
                        cudaStream_t stream);
ncclResult_t ncclWaitSignal(int count, ncclWaitSignalDesc_t* signals, ncclComm_t comm,
                            cudaStream_t stream);

ncclResult_t ncclParamBind(ncclParamHandle_t* parameter, const char* key);
ncclResult_t ncclParamGetI8(ncclParamHandle_t parameter, int8_t* value);
ncclResult_t ncclParamGetI16(ncclParamHandle_t parameter, int16_t* value);
ncclResult_t ncclParamGetI32(ncclParamHandle_t parameter, int32_t* value);
ncclResult_t ncclParamGetI64(ncclParamHandle_t parameter, int64_t* value);
ncclResult_t ncclParamGetU8(ncclParamHandle_t parameter, uint8_t* value);
ncclResult_t ncclParamGetU16(ncclParamHandle_t parameter, uint16_t* value);
ncclResult_t ncclParamGetU32(ncclParamHandle_t parameter, uint32_t* value);
ncclResult_t ncclParamGetU64(ncclParamHandle_t parameter, uint64_t* value);
ncclResult_t ncclParamGetStr(ncclParamHandle_t parameter, const char** value);
ncclResult_t ncclParamGet(ncclParamHandle_t parameter, void* value, int room, int* length);
ncclResult_t ncclParamGetParameter(const char* key, const char** value, int* length);
ncclResult_t ncclParamGetAllParameterKeys(const char*** keys, int* count);
void ncclParamDumpAll(void);

ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void* requirements, void* device_comm);
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const void* device_comm);
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void** pointer);
ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int peer, void** pointer);
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void** pointer);
ncclResult_t ncclGetMultimemDevicePointer(ncclWindow_t window, size_t offset,
                                          ncclMultimemHandle_t multimem, void** pointer);
ncclResult_t ncclGetPeerDeviceLeInfo(ncclWindow_t window, size_t offset, int peer, uint32_t* id,
                                     size_t* place);
ncclResult_t ncclGetCftDeviceLeInfo(ncclWindow_t window, size_t offset, int peer, ncclTeam_t team,
                                    uint32_t* id, size_t* place);
ncclResult_t ncclGetMultimemDeviceLeInfo(ncclWindow_t window, size_t offset, uint32_t* id,
                                         size_t* place);
ncclTeam_t ncclTeamCft(ncclComm_t comm, int mode);
ncclTeam_t ncclTeamCftMultimem(ncclComm_t comm);
ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam_t team, int barriers, void* handle,
                                             void* requirement);
ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t comm, ncclTeam_t team, int barriers,
                                             void* handle, void* requirement);
ncclResult_t ncclGinOutboxCreateRequirement(int blocks, int size_log2, void* handle,
                                            void* requirement);
ncclResult_t ncclGinInboxA2ACreateRequirement(ncclTeam_t team, int blocks, int size_log2,
                                              void* handle, void* requirement);
ncclResult_t ncclLLA2ACreateRequirement(int blocks, int slots, void* handle, void* requirement);
int ncclLLA2ACalcSlots(int count, int element_bytes);

/* Each function is also there as pnccl..., for a profiler that defines nccl... itself. */
#ifndef CCL_TWIN
#define CCL_TWIN(name) extern __typeof__(nccl##name) pnccl##name;
#endif
/* clang-format off */
CCL_TWIN(AllGather) CCL_TWIN(AllGatherConfig) CCL_TWIN(AllReduce) CCL_TWIN(AllReduceConfig)
CCL_TWIN(AlltoAll) CCL_TWIN(AlltoAllConfig) CCL_TWIN(Bcast) CCL_TWIN(Broadcast)
CCL_TWIN(BroadcastConfig) CCL_TWIN(CommAbort) CCL_TWIN(CommCount) CCL_TWIN(CommCuDevice)
CCL_TWIN(CommDeregister) CCL_TWIN(CommDestroy) CCL_TWIN(CommFinalize) CCL_TWIN(CommGetAsyncError)
CCL_TWIN(CommGetUniqueId) CCL_TWIN(CommGrow) CCL_TWIN(CommInitAll) CCL_TWIN(CommInitRank)
CCL_TWIN(CommInitRankConfig) CCL_TWIN(CommInitRankScalable) CCL_TWIN(CommMemStats)
CCL_TWIN(CommQueryProperties) CCL_TWIN(CommRegister) CCL_TWIN(CommResume) CCL_TWIN(CommRevoke)
CCL_TWIN(CommShrink) CCL_TWIN(CommSplit) CCL_TWIN(CommSuspend) CCL_TWIN(CommUserRank)
CCL_TWIN(CommWindowDeregister) CCL_TWIN(CommWindowRegister) CCL_TWIN(DevCommCreate)
CCL_TWIN(DevCommDestroy) CCL_TWIN(Gather) CCL_TWIN(GatherConfig) CCL_TWIN(GetCftDeviceLeInfo)
CCL_TWIN(GetErrorString) CCL_TWIN(GetLastError) CCL_TWIN(GetLsaDevicePointer)
CCL_TWIN(GetLsaMultimemDevicePointer) CCL_TWIN(GetMultimemDeviceLeInfo)
CCL_TWIN(GetMultimemDevicePointer) CCL_TWIN(GetPeerDeviceLeInfo) CCL_TWIN(GetPeerDevicePointer)
CCL_TWIN(GetUniqueId) CCL_TWIN(GetVersion) CCL_TWIN(GinBarrierCreateRequirement)
CCL_TWIN(GinInboxA2ACreateRequirement) CCL_TWIN(GinOutboxCreateRequirement) CCL_TWIN(GroupEnd)
CCL_TWIN(GroupSimulateEnd) CCL_TWIN(GroupStart) CCL_TWIN(LLA2ACalcSlots)
CCL_TWIN(LLA2ACreateRequirement) CCL_TWIN(LsaBarrierCreateRequirement) CCL_TWIN(MemAlloc)
CCL_TWIN(MemFree) CCL_TWIN(ParamBind) CCL_TWIN(ParamDumpAll) CCL_TWIN(ParamGet)
CCL_TWIN(ParamGetAllParameterKeys) CCL_TWIN(ParamGetI16) CCL_TWIN(ParamGetI32) CCL_TWIN(ParamGetI64)
CCL_TWIN(ParamGetI8) CCL_TWIN(ParamGetParameter) CCL_TWIN(ParamGetStr) CCL_TWIN(ParamGetU16)
CCL_TWIN(ParamGetU32) CCL_TWIN(ParamGetU64) CCL_TWIN(ParamGetU8) CCL_TWIN(PutSignal) CCL_TWIN(Recv)
CCL_TWIN(RedOpCreatePreMulSum) CCL_TWIN(RedOpDestroy) CCL_TWIN(Reduce) CCL_TWIN(ReduceConfig)
CCL_TWIN(ReduceScatter) CCL_TWIN(ReduceScatterConfig) CCL_TWIN(ResetDebugInit) CCL_TWIN(Scatter)
CCL_TWIN(ScatterConfig) CCL_TWIN(Send) CCL_TWIN(SetEncryption) CCL_TWIN(Signal) CCL_TWIN(TeamCft)
CCL_TWIN(TeamCftMultimem) CCL_TWIN(TeamLsa) CCL_TWIN(TeamRail) CCL_TWIN(TeamRankToLsa)
CCL_TWIN(TeamRankToWorld) CCL_TWIN(TeamWorld) CCL_TWIN(WaitSignal) CCL_TWIN(WinGetUserPtr)
/* clang-format on */
#undef CCL_TWIN

#ifdef __cplusplus
}
#endif

#endif
