// A NCCL with no GPU and no peers. It is built on the real header, so it sees what we pass as the
// real one would. It writes each call to `calls`, and the test sets the other variables.
#include <nccl.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

extern "C" {

char calls[4096];
volatile int version = NCCL_VERSION_CODE, init_result, async_result, holds_init;

#define NOTE(...) (sprintf(calls + strlen(calls), __VA_ARGS__), ncclSuccess)

ncclResult_t ncclGetVersion(int* out) { return *out = version, ncclSuccess; }
// As the real one, it calls its own functions through the dynamic linker.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  int found;
  ncclGetVersion(&found);
  return memset(id, found % 100, sizeof *id), ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* given) {
  ncclConfig_t c = NCCL_CONFIG_INITIALIZER;
  memcpy(&c, given, given->size);
  NOTE("init %d of %d, id %d, magic %d, version %u, blocking %d, blocks %d to %d, name %s, "
       "channels %d, graphs %d, host puts %d;",
       rank, ranks, id.internal[127], c.magic == NCCL_API_MAGIC, c.version, c.blocking, c.minCTAs,
       c.maxCTAs, c.commName, c.nChannelsPerNetPeer, c.graphUsageMode, c.numRmaCtx);
  *comm = reinterpret_cast<ncclComm_t>(calls);
  if (holds_init) {
    while (holds_init) usleep(1000);
    NOTE("gave up;");
  }
  return ncclResult_t(init_result);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* out) {
  return *out = ncclResult_t(async_result), ncclSuccess;
}

ncclResult_t ncclGroupStart() { return NOTE("("); }
ncclResult_t ncclGroupEnd() { return NOTE(")"); }
ncclResult_t ncclCommAbort(ncclComm_t) {
  NOTE("abort");
  holds_init = 0;
  return ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t) { return NOTE("destroy"); }
const char* ncclGetErrorString(ncclResult_t result) { return result == ncclRemoteError ? "remote" : "other"; }
const char* ncclGetLastError(ncclComm_t) { return "the link is down"; }

ncclResult_t ncclSend(const void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) {
  return ncclInvalidUsage;
}
ncclResult_t ncclRecv(void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) {
  return ncclInvalidUsage;
}

static_assert(ncclInProgress == 7 && ncclUint8 == 1, "as csrc/host/nccl.cpp has them");
}
