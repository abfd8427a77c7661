// Preloaded into a worker, which looks up libibverbs' functions at run time, this wraps
// ibv_modify_qp. It prints what the driver reports for each queue pair that becomes ready to send.
//
// VERBS_SPY_TIMEOUTS in the environment makes that many moves to RTR time out, as ARP can.

#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

namespace {

int modify_qp(ibv_qp* qp, ibv_qp_attr* wanted, int mask) {
  static const char* const timeouts = std::getenv("VERBS_SPY_TIMEOUTS");
  static std::atomic<int> left{timeouts != nullptr ? std::stoi(timeouts) : 0};
  if (wanted->qp_state == IBV_QPS_RTR && left-- > 0) return ETIMEDOUT;
  const int result = ibv_modify_qp(qp, wanted, mask);
  if (result != 0 || wanted->qp_state != IBV_QPS_RTS) return result;
  ibv_qp_attr found{};
  ibv_qp_init_attr unused{};
  const int fields = IBV_QP_AV | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_PKEY_INDEX;
  if (const int cause = ibv_query_qp(qp, &found, fields, &unused)) return cause;
  // Soft-RoCE does not keep the service level.
  (void)std::fprintf(stderr, "spy: tc %d sl %d timeout %d retry %d pkey %d\n",
                     found.ah_attr.grh.traffic_class, wanted->ah_attr.sl, found.timeout,
                     found.retry_cnt, found.pkey_index);
  return 0;
}

}  // namespace

extern "C" void* dlsym(void* library, const char* name) noexcept {
  if (std::string_view{name} == "ibv_modify_qp") return reinterpret_cast<void*>(&modify_qp);
  return reinterpret_cast<decltype(&dlsym)>(::dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34"))(library,
                                                                                        name);
}
