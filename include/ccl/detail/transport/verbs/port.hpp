#pragma once

#include <ifaddrs.h>
#include <infiniband/verbs.h>

#include <cstring>

#include "../../../config.hpp"
#include "../../../transport.hpp"
#include "../../topo/hca_setting.hpp"
#include "../../util/function.hpp"
#include "rails.hpp"

namespace ccl::inline v1::detail {

/// Releases a libibverbs object with the function `Destroy`.
template <auto Destroy>
struct VerbsDeleter {
  void operator()(auto* handle) const noexcept { (void)Destroy(handle); }
};

template <class T, auto Destroy>
using VerbsHandle = std::unique_ptr<T, VerbsDeleter<Destroy>>;
using MemoryRegion = VerbsHandle<ibv_mr, &ibv_dereg_mr>;

inline std::uintptr_t address_of(ByteView bytes) {
  return reinterpret_cast<std::uintptr_t>(bytes.data());
}

/// Queues and registered memory count as locked memory, so this names that limit if it may be the
/// cause.
[[gnu::cold]] inline Error verbs_error(int cause, std::string_view what) {
  Error error = system_error(cause, "cannot {}", what);
  const rlim_t limit = resource_limit(RLIMIT_MEMLOCK);
  if ((cause != ENOMEM && cause != EPERM) || limit == RLIM_INFINITY) return error;
  return {Errc::system,
          text("{}; `ulimit -l` is {} KiB, and RDMA needs it raised", error.what(), limit >> 10)};
}

/// What the CCL_IB_ settings say about a queue pair.
struct QueuePairSettings {
  std::uint16_t pkey_index = 0;
  std::uint8_t traffic_class = 0;
  std::uint8_t service_level = 0;
  /// A packet is sent again after 4.096 us times 2 to this power. With 0 it never is.
  std::uint8_t timeout = 0;
  std::uint8_t retry_count = 0;

  static QueuePairSettings of(const Config& config, bool is_ethernet) {
    const auto byte = [](int value) { return static_cast<std::uint8_t>(value < 0 ? 0 : value); };
    // As in NCCL, the communicator's traffic class stands in for whichever the fabric uses.
    const auto or_class = [&](std::optional<int> own, bool applies) {
      return byte(own.value_or(-1) >= 0 || !applies ? own.value_or(0)
                                                    : config.traffic_class.value_or(0));
    };
    const int timeout = config.ib_timeout.value_or(20);
    return {.pkey_index = static_cast<std::uint16_t>(config.ib_pkey.value_or(0)),
            .traffic_class = or_class(config.ib_tc, is_ethernet),
            .service_level = or_class(config.ib_sl, !is_ethernet),
            // The field has five bits, and NCCL's manual gives larger values as unlimited.
            .timeout = byte(timeout < 32 ? timeout : 0),
            // NCCL's default is 7, which Soft-RoCE takes as unlimited.
            .retry_count = byte(config.ib_retry_cnt.value_or(6))};
  }
};

/// An active port of an RDMA device, with its open context and protection domain.
struct VerbsPort {
  std::string device;
  std::uint8_t number = 1;
  VerbsHandle<ibv_context, &ibv_close_device> context{};
  VerbsHandle<ibv_pd, &ibv_dealloc_pd> pd{};
  ibv_device_attr device_attr{};
  ibv_port_attr port_attr{};
  int gid_index = 0;
  Subnet subnet{};
  QueuePairSettings settings{};
  bool relaxed_ordering = false;

  [[nodiscard]] bool is_ethernet() const { return port_attr.link_layer == IBV_LINK_LAYER_ETHERNET; }

  /// Names the port as in "mlx5_0:1".
  [[nodiscard]] std::string label() const { return text("{}:{}", device, int{number}); }

  /// Registers memory. Device memory is registered by its dma-buf if that works, and otherwise
  /// needs the kernel module nvidia-peermem.
  [[nodiscard, gnu::cold]] Result<MemoryRegion> register_memory(const Memory& memory) const {
    // Read-only pages can be registered only without write access.
    constexpr unsigned writable =
        IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    // Relaxed ordering is an optional flag, which is dropped if the kernel or the NIC lacks it.
    const unsigned access = (memory.is_landing ? writable : 0) |
                            (relaxed_ordering ? unsigned{IBV_ACCESS_RELAXED_ORDERING} : 0);
    void* const start = const_cast<std::byte*>(memory.bytes.data());
    const std::uintptr_t address = address_of(memory.bytes);
    const std::size_t size = memory.bytes.size();
    const std::string what = text("register {} bytes of {}memory with {}", size,
                                  memory.on_device ? "device " : "", device);
    if (size > device_attr.max_mr_size) return verbs_error(EMSGSIZE, what);
    MemoryRegion mr;
    if (memory.dma_buf >= 0) {
      mr.reset(
          ibv_reg_dmabuf_mr(pd.get(), 0, size, address, memory.dma_buf, static_cast<int>(access)));
    }
    if (!mr) mr.reset(ibv_reg_mr_iova2(pd.get(), start, size, address, access));
    if (!mr) return verbs_error(errno, what);
    return mr;
  }
};

using VerbsPorts = std::vector<std::shared_ptr<const VerbsPort>>;

/// Rates how likely a GID is to reach other hosts. Link-local addresses come last. Otherwise RoCE
/// v2 comes before v1, since it is routed, and then IPv4 before IPv6.
[[gnu::cold]] inline int gid_score(const ibv_gid_entry& entry) {
  const std::uint8_t* const raw = entry.gid.raw;
  const bool is_ipv4 = Subnet{std::bit_cast<Gid>(entry.gid)}.is_ipv4();
  const bool is_link_local =
      is_ipv4 ? raw[12] == 169 && raw[13] == 254 : raw[0] == 0xfe && (raw[1] & 0xc0) == 0x80;
  return (is_link_local ? 0 : 4) + (entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? 2 : 0) +
         (is_ipv4 ? 1 : 0);
}

/// A RoCE GID is an IP address, and has the netmask of the interface that holds it. Without such an
/// interface this assumes /24 for IPv4, as NCCL does.
[[gnu::cold]] inline Subnet subnet_of(const Gid& gid, bool is_ethernet) {
  Subnet subnet{gid};
  const bool is_ipv4 = subnet.is_ipv4();
  if (is_ipv4) subnet.prefix_bits = 96 + 24;
  ifaddrs* first = nullptr;
  if (!is_ethernet || ::getifaddrs(&first) != 0) return subnet;
  const ScopeExit free_list{[first] { ::freeifaddrs(first); }};
  const std::size_t bytes = is_ipv4 ? sizeof(in_addr) : sizeof(in6_addr);
  const std::size_t offset =
      is_ipv4 ? offsetof(sockaddr_in, sin_addr) : offsetof(sockaddr_in6, sin6_addr);
  const auto host_of = [&](const sockaddr* address) {
    return std::span{reinterpret_cast<const std::uint8_t*>(address) + offset, bytes};
  };
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_netmask == nullptr ||
        entry->ifa_addr->sa_family != (is_ipv4 ? AF_INET : AF_INET6) ||
        std::memcmp(host_of(entry->ifa_addr).data(), &gid[gid.size() - bytes], bytes) != 0)
      continue;
    subnet.prefix_bits = is_ipv4 ? 96 : 0;
    for (const std::uint8_t mask : host_of(entry->ifa_netmask))
      subnet.prefix_bits += std::popcount(mask);
  }
  return subnet;
}

/// Opens the ports that can be used, and notes why the others cannot.
class PortScan {
 public:
  VerbsPorts ports;
  /// Says why each skipped port was skipped, or why there is no port at all.
  std::string skip_reasons;

  /// A port must be able to queue `depth` work requests, and to send `max_bytes` in one.
  [[gnu::cold]] PortScan(const Config& config, int depth, std::size_t max_bytes)
      : config_{config}, depth_{depth}, max_bytes_{max_bytes} {
    int count = 0;
    const VerbsHandle<ibv_device*, &ibv_free_device_list> devices{ibv_get_device_list(&count)};
    if (!devices && errno == ELIBACC) {
      skip_reasons = "libibverbs.so.1 is missing, or older than rdma-core 32";
    } else if (!devices || count == 0) {
      skip_reasons = "there is no RDMA device";
    }
    for (int index = 0; devices && index < count; ++index) {
      for (int number = 1; open_port(devices.get()[index], number); ++number) {
      }
    }
    // A rank's ports must all be able to reach a peer's, and InfiniBand is the likelier fabric.
    bool has_infiniband = false;
    for (const auto& port : ports) has_infiniband = has_infiniband || !port->is_ethernet();
    if (has_infiniband) std::erase_if(ports, [](const auto& port) { return port->is_ethernet(); });
  }

  void skip(std::string_view port, std::string_view reason) {
    append_listed(skip_reasons, text("{} {}", port, reason));
  }

 private:
  /// Opens one port, or notes why not. Returns whether the device has another port.
  bool open_port(ibv_device* device, int number) {
    VerbsPort port{ibv_get_device_name(device), static_cast<std::uint8_t>(number)};
    const std::string filter = config_.ib_hca.value_or("");
    if (!hca_matches(filter, port.device))
      return skip(port.device, "does not match CCL_IB_HCA=" + filter), false;
    port.context.reset(ibv_open_device(device));
    if (!port.context || ibv_query_device(port.context.get(), &port.device_attr) != 0 ||
        ibv_query_port(port.context.get(), port.number, &port.port_attr) != 0) {
      return skip(port.device, system_error(errno, "cannot be opened").what()), false;
    }
    const bool has_more = number < port.device_attr.phys_port_cnt;
    const std::string problem = hca_matches(filter, port.device, number)
                                    ? prepare(port)
                                    : "does not match CCL_IB_HCA=" + filter;
    if (problem.empty()) {
      ports.push_back(std::make_shared<VerbsPort>(std::move(port)));
    } else {
      skip(port.label(), problem);
    }
    return has_more;
  }

  /// Picks the GID and allocates the protection domain. Returns why the port is unusable, or
  /// nothing.
  std::string prepare(VerbsPort& port) const {
    if (port.port_attr.state != IBV_PORT_ACTIVE) return "is down";
    if (port.context->device->transport_type != IBV_TRANSPORT_IB)
      return "is neither InfiniBand nor RoCE";
    if (port.device_attr.max_qp_wr < depth_ || port.device_attr.max_cqe < 2 * depth_ ||
        port.device_attr.max_sge < 2 || port.port_attr.max_msg_sz < max_bytes_) {
      return "has queues or messages that are too small";
    }
    const int asked = port.is_ethernet() ? config_.ib_gid_index.value_or(-1) : 0;
    int best = -1;
    for (int index = 0; index < port.port_attr.gid_tbl_len; ++index) {
      ibv_gid_entry entry{};
      if ((asked >= 0 && index != asked) ||
          ibv_query_gid_ex(port.context.get(), port.number, static_cast<std::uint32_t>(index),
                           &entry, 0) != 0 ||
          gid_score(entry) <= best)
        continue;
      best = gid_score(entry);
      port.gid_index = index;
      port.subnet.gid = std::bit_cast<Gid>(entry.gid);
    }
    if (best < 0)
      return asked < 0 ? "has no GID" : text("has no GID at CCL_IB_GID_INDEX={}", asked);
    port.subnet = subnet_of(port.subnet.gid, port.is_ethernet());
    port.settings = QueuePairSettings::of(config_, port.is_ethernet());
    if (port.settings.service_level > 15) {
      return text("is InfiniBand, where the traffic class is a service level of 0 to 15, not {}",
                  int{port.settings.service_level});
    }
    port.relaxed_ordering = config_.ib_pci_relaxed_ordering != 0;
    if (port.settings.pkey_index != 0 && port.settings.pkey_index >= port.port_attr.pkey_tbl_len) {
      return text("has no partition key at CCL_IB_PKEY={}, which is an index and not the key",
                  port.settings.pkey_index);
    }
    port.pd.reset(ibv_alloc_pd(port.context.get()));
    return port.pd ? "" : system_error(errno, "has no protection domain to spare").what();
  }

  const Config& config_;
  int depth_;
  std::size_t max_bytes_;
};

}  // namespace ccl::inline v1::detail
