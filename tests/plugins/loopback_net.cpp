// A network plugin in NCCL's manner, over loopback sockets. It is written from NCCL's description
// and shares no code with ccl's loader. CCL_TEST_PLUGIN_VERSION says which interface it exports.
//
// Where a network interface has the name of a device, the device uses that instead of loopback.
//
// Like NCCL's own for InfiniBand, it holds back a send until its receive is posted. It prints a
// line if a comm is closed with requests in flight, and one with its number of flushes. These
// variables of the environment change it:
//
// LOOPBACK_NET_FAULT      init, devices, connect or isend fails; with "silence" it never connects
// LOOPBACK_NET_MEMORY     its ptrSupport; what it receives into device memory shows only at iflush
// LOOPBACK_NET_CLASS      the traffic class that it must be given, from version 10 on
// LOOPBACK_NET_PCI_PATH   the pciPath of its first device, which has 400 Gb/s
// LOOPBACK_NET_TOPO_FILE  init sets NCCL_TOPO_FILE to this, as aws-ofi-nccl does

#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <list>
#include <string>
#include <string_view>

#if !defined(CCL_TEST_PLUGIN_VERSION)
#define CCL_TEST_PLUGIN_VERSION 8
#endif

namespace {

constexpr int version = CCL_TEST_PLUGIN_VERSION;
constexpr int system_failure = 2;
constexpr int misuse = 5;
constexpr int remote_failure = 6;

using Logger = void (*)(int, unsigned long, const char*, int, const char*, ...);
Logger logger = nullptr;

bool has_fault(std::string_view name) {
  const char* const fault = std::getenv("LOOPBACK_NET_FAULT");
  if (fault == nullptr || name != fault) return false;
  logger(2, 16, __FILE__, __LINE__, "the cable is out in %s", fault);
  return true;
}

constexpr int on_host = 1;
constexpr int on_device = 2;
constexpr int by_dma_buf = 4;

int memory_kinds() {
  const char* const kinds = std::getenv("LOOPBACK_NET_MEMORY");
  return kinds != nullptr ? std::stoi(kinds) : on_host;
}

/// Returns this thread's GPU, in a program that has a CUDA runtime.
int current_gpu() {
  int gpu = -1;
  if (void* const function = ::dlsym(RTLD_DEFAULT, "cudaGetDevice"))
    reinterpret_cast<int (*)(int*)>(function)(&gpu);
  return gpu;
}

struct End;

struct Region {
  std::string_view bytes;
  int kind;
};

struct Request {
  End* end;
  char* data;
  std::uint64_t size;
  /// What is received for the device waits here for its flush.
  std::string hidden{};
  std::size_t moved = 0;
};

struct End {
  explicit End(int own, bool sending = false) : socket{own}, sends{sending} {
    const int on = 1;
    ::setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  }
  End(const End&) = delete;
  End& operator=(const End&) = delete;
  ~End() {
    if (!requests.empty() || !regions.empty())
      (void)std::fputs("loopback: a comm was closed while it was in use\n", stderr);
    if (flushes != 0)
      (void)std::fprintf(stderr, "loopback: %d flushes for %d payloads\n", flushes, flushed);
    ::close(socket);
  }

  [[nodiscard]] bool is_full() const { return requests.size() + (flush.size != 0 ? 1 : 0) == 8; }

  /// Real plugins say "not yet" too.
  bool stalls() { return ++calls % 3 == 1; }

  int socket;
  bool sends;
  int gpu = current_gpu();
  int calls = 0;
  std::deque<Request> requests;
  std::deque<Request> unflushed;
  /// Its size is the number of payloads that the flush in flight will show.
  Request flush{this, nullptr, 0};
  int flushes = 0;
  int flushed = 0;
  std::list<Region> regions;
};

End& end_of(void* end) { return *static_cast<End*>(end); }

int init(Logger log) {
  logger = log;
  logger(3, 16, __FILE__, __LINE__, "Loopback %d is starting", version);
  if (const char* const file = std::getenv("LOOPBACK_NET_TOPO_FILE"))
    ::setenv("NCCL_TOPO_FILE", file, 0);
  return has_fault("init") ? system_failure : 0;
}

int devices(int* count) {
  *count = has_fault("devices") ? 0 : 2;
  return 0;
}

struct Properties {
  const char* name;
  const char* pci_path;
  std::uint64_t guid;
  int pointer_support;
  /// Versions 8 and 9 each put a flag before the speed and the port.
  int flags_speed_and_port[4];
};

int properties(int device, Properties* out) {
  *out = {device == 0 ? "loop0" : "loop1", nullptr, 0, memory_kinds(), {}};
  if (device == 0) out->pci_path = std::getenv("LOOPBACK_NET_PCI_PATH");
  int* const speed = out->flags_speed_and_port + (version >= 8 ? 1 : 0) + (version >= 9 ? 1 : 0);
  speed[0] = 400'000;
  speed[1] = 1;
  return 0;
}

/// Ties the socket to the device's interface, if there is one, and returns the address to use.
sockaddr_in attach(int socket, int device) {
  ifreq request{};
  std::memcpy(request.ifr_name, device == 0 ? "loop0" : "loop1", 5);
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  if (::ioctl(socket, SIOCGIFADDR, &request) != 0) return address;
  ::setsockopt(socket, SOL_SOCKET, SO_BINDTODEVICE, request.ifr_name, IFNAMSIZ);
  std::memcpy(&address, &request.ifr_addr, sizeof address);
  return address;
}

int listen_on(int device, void* handle, void** listener) {
  auto* const end = new End{::socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)};
  *listener = end;
  sockaddr_in address = attach(end->socket, device);
  socklen_t length = sizeof address;
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  if (::bind(end->socket, generic, length) != 0 || ::listen(end->socket, 1) != 0 ||
      ::getsockname(end->socket, generic, &length) != 0) {
    return system_failure;
  }
  std::memset(handle, 0, 128);
  std::memcpy(handle, &address, sizeof address);
  return 0;
}

/// It keeps its progress in the handle, as real plugins do.
int connect_to(int device, void* handle, void** out) {
  if (has_fault("connect")) return system_failure;
  if (static_cast<char*>(handle)[127]++ == 0 || has_fault("silence")) return 0;
  auto* const end = new End{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), true};
  *out = end;
  attach(end->socket, device);
  return ::connect(end->socket, static_cast<sockaddr*>(handle), sizeof(sockaddr_in)) == 0
             ? 0
             : remote_failure;
}

int accept_from(void* listener, void** out) {
  const int socket = ::accept4(end_of(listener).socket, nullptr, nullptr, SOCK_CLOEXEC);
  if (socket >= 0) *out = new End{socket};
  return 0;
}

int add_region(void* end, void* data, std::size_t size, int kind, void** region) {
  *region = &end_of(end).regions.emplace_back(Region{{static_cast<char*>(data), size}, kind});
  return 0;
}

template <class Size>
int register_memory(void* end, void* data, Size size, int kind, void** region) {
  if ((kind & memory_kinds()) == 0) return misuse;
  return add_region(end, data, static_cast<std::size_t>(size), kind, region);
}

int register_dma_buf(void* end, void* data, std::size_t size, int kind, std::uint64_t offset,
                     int file, void** region) {
  if ((memory_kinds() & by_dma_buf) == 0 || offset != 0 || ::fcntl(file, F_GETFD) < 0)
    return misuse;
  return add_region(end, data, size, kind, region);
}

int deregister_memory(void* end, void* region) {
  end_of(end).regions.remove_if([&](const Region& known) { return &known == region; });
  return 0;
}

/// Returns null unless `handle` is a region of this comm that holds all the bytes.
const Region* region_of(const End& end, const void* handle, const char* data, std::uint64_t size) {
  for (const Region& known : end.regions) {
    if (&known == handle && data >= known.bytes.data() &&
        data + size <= known.bytes.data() + known.bytes.size())
      return &known;
  }
  return nullptr;
}

/// Each receive sends a byte, which lets one send start.
int start(End& end, void* data, std::uint64_t size, void* handle, void** request) {
  char* const bytes = static_cast<char*>(data);
  const Region* const region = region_of(end, handle, bytes, size);
  if (region == nullptr || end.is_full()) return misuse;
  *request = nullptr;
  if (end.stalls()) return 0;
  char credit = 0;
  const ssize_t moved = end.sends ? ::recv(end.socket, &credit, 1, MSG_DONTWAIT)
                                  : ::send(end.socket, &credit, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (moved <= 0) return moved < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : remote_failure;
  Request& added = end.requests.emplace_back(Request{&end, bytes, size});
  if (!end.sends && region->kind == on_device) added.hidden.resize(size);
  *request = &added;
  return 0;
}

/// A flush shows all that was received before it began.
int flush(void* comm, int count, void** data, int* sizes, void** regions, void** request) {
  End& end = end_of(comm);
  if (count != 1 || end.gpu != current_gpu() || end.unflushed.empty() || end.is_full() ||
      end.flush.size != 0 ||
      region_of(end, *regions, static_cast<char*>(*data), static_cast<std::uint64_t>(*sizes)) ==
          nullptr)
    return misuse;
  end.flush.size = end.unflushed.size();
  ++end.flushes;
  *request = &end.flush;
  return 0;
}

template <class Size>
int send_from(void* end, void* data, Size size, int /*tag*/, void* region, void** request) {
  if (has_fault("isend")) return system_failure;
  return start(end_of(end), data, static_cast<std::uint64_t>(size), region, request);
}

template <class Size>
int receive_into(void* end, int count, void** data, Size* sizes, int* /*tags*/, void** regions,
                 void** request) {
  return count != 1
             ? misuse
             : start(end_of(end), *data, static_cast<std::uint64_t>(*sizes), *regions, request);
}

/// A message is its size and then its bytes.
int test(void* handle, int* done, int* size) {
  Request& request = *static_cast<Request*>(handle);
  End& end = *request.end;
  *done = 0;
  if (&request == &end.flush) {
    if (++end.flush.moved % 16 != 0) return 0;
    for (; end.flush.size != 0; --end.flush.size, ++end.flushed, end.unflushed.pop_front()) {
      const Request& oldest = end.unflushed.front();
      oldest.hidden.copy(oldest.data, oldest.size);
    }
    *done = 1;
    return 0;
  }
  if (&request != &end.requests.front()) return 0;
  char* const data = request.hidden.empty() ? request.data : request.hidden.data();
  constexpr std::size_t prefix = sizeof request.size;
  while (request.moved < prefix || request.moved < prefix + request.size) {
    const bool in_prefix = request.moved < prefix;
    char* const at = in_prefix ? reinterpret_cast<char*>(&request.size) + request.moved
                               : data + request.moved - prefix;
    const std::size_t left = prefix + (in_prefix ? 0 : request.size) - request.moved;
    const ssize_t moved = end.sends ? ::send(end.socket, at, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                    : ::recv(end.socket, at, left, MSG_DONTWAIT);
    if (moved <= 0) return moved < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : remote_failure;
    request.moved += static_cast<std::size_t>(moved);
  }
  *done = 1;
  *size = static_cast<int>(request.size);
  if (!request.hidden.empty()) end.unflushed.push_back(std::move(request));
  end.requests.pop_front();
  return 0;
}

int close_end(void* end) {
  delete static_cast<End*>(end);
  return 0;
}

// What later versions add to the parameters.

struct Settings {
  int traffic_class;

  [[nodiscard]] bool is_expected() const {
    const char* const expected = std::getenv("LOOPBACK_NET_CLASS");
    return traffic_class == (expected != nullptr ? std::stoi(expected) : -1);
  }
};

/// Like aws-ofi-nccl, it needs a communicator to connect on one thread of its own, on which its GPU
/// is current.
struct Context {
  int gpu = current_gpu();
  pid_t creator = ::gettid();
  pid_t connector = 0;
};

bool is_usable(void* handle) {
  Context& context = *static_cast<Context*>(handle);
  if (context.connector == 0 && ::gettid() != context.creator) context.connector = ::gettid();
  if (context.connector == ::gettid() && context.gpu == current_gpu()) return true;
  logger(2, 16, __FILE__, __LINE__, "called on the wrong thread, with GPU %d", current_gpu());
  return false;
}

int init_with_profiler(Logger log, void* /*profiler*/) { return init(log); }
int init_with_context(void** context, std::uint64_t /*id*/, Settings* settings, Logger log,
                      void* /*profiler*/) {
  const int result = settings->is_expected() ? init(log) : misuse;
  if (result == 0) *context = new Context;
  return result;
}
int finalize(void* context) {
  delete static_cast<Context*>(context);
  return 0;
}
int listen_in(void* context, int device, void* handle, void** listener) {
  return is_usable(context) ? listen_on(device, handle, listener) : misuse;
}
int connect_offloading(int device, void* handle, void** out, void** offload) {
  return *offload == nullptr ? connect_to(device, handle, out) : misuse;
}
int connect_with_settings(int device, Settings* settings, void* handle, void** out,
                          void** offload) {
  return settings->is_expected() ? connect_offloading(device, handle, out, offload) : misuse;
}
int connect_in(void* context, int device, void* handle, void** out, void** offload) {
  return is_usable(context) ? connect_offloading(device, handle, out, offload) : misuse;
}
int accept_offloading(void* listener, void** out, void** offload) {
  return *offload == nullptr ? accept_from(listener, out) : misuse;
}
int send_profiled(void* end, void* data, std::size_t size, int tag, void* region, void* /*profile*/,
                  void** request) {
  return send_from(end, data, size, tag, region, request);
}
int receive_profiled(void* end, int count, void** data, std::size_t* sizes, int* tags,
                     void** regions, void** /*profiles*/, void** request) {
  return receive_into(end, count, data, sizes, tags, regions, request);
}

template <class Function>
const void* any(Function* function) {
  return reinterpret_cast<const void*>(function);
}

}  // namespace

#define CCL_TEST_SYMBOL_OF(number) ncclNetPlugin_v##number
#define CCL_TEST_SYMBOL(number) CCL_TEST_SYMBOL_OF(number)

extern "C" {
const void* CCL_TEST_SYMBOL(CCL_TEST_PLUGIN_VERSION)[22] = {
    "Loopback",
    version >= 11 ? any(init_with_context) : (version == 10 ? any(init_with_profiler) : any(init)),
    any(devices),
    any(properties),
    version >= 11 ? any(listen_in) : any(listen_on),
    version >= 10 ? (version == 10 ? any(connect_with_settings) : any(connect_in))
                  : (version >= 7 ? any(connect_offloading) : any(connect_to)),
    version >= 7 ? any(accept_offloading) : any(accept_from),
    version >= 8 ? any(register_memory<std::size_t>) : any(register_memory<int>),
    any(register_dma_buf),
    any(deregister_memory),
    version >= 10 ? any(send_profiled)
                  : (version == 9 ? any(send_from<std::size_t>) : any(send_from<int>)),
    version >= 10 ? any(receive_profiled)
                  : (version == 9 ? any(receive_into<std::size_t>) : any(receive_into<int>)),
    any(flush),
    any(test),
    any(close_end),
    any(close_end),
    any(close_end),
    nullptr,
    nullptr,
    nullptr,
    any(finalize),
    nullptr};
}
