// Stands in for -libverbs, so that a machine without rdma-core can load the library. Each function
// that ccl's headers call is passed on to the real one; a new one fails to link until it is here.
#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <cerrno>

namespace {

/// Returns null if there is no libibverbs, or it is too old for this function. The library is never
/// unloaded.
template <class Function>
Function* look_up(const char* name) {
  static void* const library = ::dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
  return library != nullptr ? reinterpret_cast<Function*>(::dlsym(library, name)) : nullptr;
}

}  // namespace

// The parentheses keep verbs.h's own macros of these names away.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define CCL_FORWARD(Result, name, parameters, arguments)      \
  Result(name) parameters {                                   \
    static auto* const real = look_up<decltype(name)>(#name); \
    return real arguments;                                    \
  }
// NOLINTEND(bugprone-macro-parentheses)

// Every other function needs a device from this one.
ibv_device**(ibv_get_device_list)(int* count) {
  static auto* const real = look_up<decltype(ibv_get_device_list)>("ibv_get_device_list");
  static const bool is_recent = look_up<void>("_ibv_query_gid_ex") != nullptr;
  if (real != nullptr && is_recent) return real(count);
  errno = ELIBACC;
  return nullptr;
}

// It is newer than the rest, and ccl can do without it.
ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* domain, uint64_t offset, size_t bytes, uint64_t address, int file,
                          int access) {
  static auto* const real = look_up<decltype(ibv_reg_dmabuf_mr)>("ibv_reg_dmabuf_mr");
  if (real != nullptr) return real(domain, offset, bytes, address, file, access);
  errno = EOPNOTSUPP;
  return nullptr;
}

// clang-format off
CCL_FORWARD(void, ibv_free_device_list, (ibv_device** list), (list))
CCL_FORWARD(const char*, ibv_get_device_name, (ibv_device* device), (device))
CCL_FORWARD(ibv_context*, ibv_open_device, (ibv_device* device), (device))
CCL_FORWARD(int, ibv_close_device, (ibv_context* context), (context))
CCL_FORWARD(int, ibv_query_device, (ibv_context* context, ibv_device_attr* limits),
            (context, limits))
CCL_FORWARD(int, ibv_query_port,
            (ibv_context* context, uint8_t port, _compat_ibv_port_attr* state),
            (context, port, state))
CCL_FORWARD(int, _ibv_query_gid_ex,
            (ibv_context* context, uint32_t port, uint32_t index, ibv_gid_entry* entry,
             uint32_t flags, size_t bytes),
            (context, port, index, entry, flags, bytes))
CCL_FORWARD(ibv_pd*, ibv_alloc_pd, (ibv_context* context), (context))
CCL_FORWARD(int, ibv_dealloc_pd, (ibv_pd* domain), (domain))
CCL_FORWARD(ibv_mr*, ibv_reg_mr_iova2,
            (ibv_pd* domain, void* start, size_t bytes, uint64_t address, unsigned access),
            (domain, start, bytes, address, access))
CCL_FORWARD(int, ibv_dereg_mr, (ibv_mr* region), (region))
CCL_FORWARD(ibv_comp_channel*, ibv_create_comp_channel, (ibv_context* context), (context))
CCL_FORWARD(int, ibv_destroy_comp_channel, (ibv_comp_channel* channel), (channel))
CCL_FORWARD(ibv_cq*, ibv_create_cq,
            (ibv_context* context, int depth, void* tag, ibv_comp_channel* channel, int vector),
            (context, depth, tag, channel, vector))
CCL_FORWARD(int, ibv_destroy_cq, (ibv_cq* queue), (queue))
CCL_FORWARD(int, ibv_get_cq_event, (ibv_comp_channel* channel, ibv_cq** queue, void** tag),
            (channel, queue, tag))
CCL_FORWARD(void, ibv_ack_cq_events, (ibv_cq* queue, unsigned count), (queue, count))
CCL_FORWARD(ibv_qp*, ibv_create_qp, (ibv_pd* domain, ibv_qp_init_attr* wanted), (domain, wanted))
CCL_FORWARD(int, ibv_modify_qp, (ibv_qp* pair, ibv_qp_attr* change, int fields),
            (pair, change, fields))
CCL_FORWARD(int, ibv_destroy_qp, (ibv_qp* pair), (pair))
CCL_FORWARD(const char*, ibv_wc_status_str, (ibv_wc_status status), (status))
// clang-format on
