// Preloaded into a worker, which looks up libibverbs' functions at run time, this wraps
// some of them. It prints what the driver reports for each queue pair that becomes ready to send,
// the ordering of each memory region, and a line for each payload that is put and for each flush.
//
// VERBS_SPY_TIMEOUTS in the environment makes that many moves to RTR time out, as ARP can.

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

namespace {

std::atomic<decltype(ibv_context_ops::post_send)> real_post_send{nullptr};

/// A flush is a read of one byte. It is slowed down here, so that payloads arrive meanwhile.
int post_send(ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** refused) {
  if (request->opcode == IBV_WR_RDMA_WRITE) (void)std::fputs("spy: put\n", stderr);
  if (request->opcode == IBV_WR_RDMA_READ && request->sg_list->length == 1) {
    (void)std::fputs("spy: flush\n", stderr);
    ::usleep(20'000);
  }
  return real_post_send.load()(qp, request, refused);
}

ibv_mr* reg_mr(ibv_pd* domain, void* start, size_t bytes, uint64_t address, unsigned access) {
  const bool is_relaxed = (access & IBV_ACCESS_RELAXED_ORDERING) != 0;
  (void)std::fprintf(stderr, "spy: %s ordering\n", is_relaxed ? "relaxed" : "strict");
  return ibv_reg_mr_iova2(domain, start, bytes, address, access);
}

int modify_qp(ibv_qp* qp, ibv_qp_attr* wanted, int mask) {
  static const char* const timeouts = std::getenv("VERBS_SPY_TIMEOUTS");
  static std::atomic<int> left{timeouts != nullptr ? std::stoi(timeouts) : 0};
  if (wanted->qp_state == IBV_QPS_RTR && left-- > 0) return ETIMEDOUT;
  if (auto& post = qp->context->ops.post_send; post != &post_send) {
    real_post_send = post;
    post = &post_send;
  }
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
  if (std::string_view{name} == "ibv_reg_mr_iova2") return reinterpret_cast<void*>(&reg_mr);
  return reinterpret_cast<decltype(&dlsym)>(::dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34"))(library,
                                                                                        name);
}
