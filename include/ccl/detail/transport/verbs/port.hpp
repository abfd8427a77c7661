#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "../../../config.hpp"
#include "../../../transport.hpp"
#include "../../topo/hca_setting.hpp"
#include "handles.hpp"

namespace ccl::inline v1::detail {

/// An active port of an RDMA device, opened.
struct VerbsPort {
  std::string device;
  std::uint8_t number = 1;
  DeviceContext context{};
  ProtectionDomain domain{};
  ibv_device_attr limits{};
  ibv_port_attr state{};
  int gid_index = 0;
  ibv_gid gid{};

  [[nodiscard]] bool is_ethernet() const { return state.link_layer == IBV_LINK_LAYER_ETHERNET; }

  /// "mlx5_0:1"
  [[nodiscard]] std::string label() const { return text("{}:{}", device, int{number}); }

  /// Device memory goes by its dma-buf if that works, and else needs the module nvidia-peermem.
  [[nodiscard, gnu::cold]] Result<MemoryRegion> pin(const Memory& memory) const {
    // Read-only pages can be lent only if nothing asks to write them.
    const unsigned access = memory.is_landing ? IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                                    IBV_ACCESS_REMOTE_READ
                                              : 0;
    void* const start = const_cast<std::byte*>(memory.bytes.data());
    const auto address = reinterpret_cast<std::uintptr_t>(start);
    const std::size_t size = memory.bytes.size();
    const std::string what = text("register {} bytes of {}memory with {}", size,
                                  memory.on_device ? "device " : "", device);
    if (size > limits.max_mr_size) return verbs_error(EMSGSIZE, what);
    MemoryRegion region;
    if (memory.dma_buf >= 0) {
      region.reset(ibv_reg_dmabuf_mr(domain.get(), 0, size, address, memory.dma_buf,
                                     static_cast<int>(access)));
    }
    if (!region) region.reset(ibv_reg_mr_iova2(domain.get(), start, size, address, access));
    if (!region) return verbs_error(errno, what);
    return region;
  }
};

using VerbsPorts = std::vector<std::shared_ptr<const VerbsPort>>;

/// The entry of a GID table that is likeliest to reach other hosts, or -1: RoCE v2 before v1, since
/// it is routed, and then IPv4, IPv6 and link-local addresses.
[[gnu::cold]] inline int best_gid(const std::vector<ibv_gid_entry>& table) {
  int best = -1;
  int highest = 0;
  for (const ibv_gid_entry& entry : table) {
    constexpr std::array<std::uint8_t, 12> ipv4_prefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
    const std::uint8_t* const raw = entry.gid.raw;
    const bool is_ipv4 = std::memcmp(raw, ipv4_prefix.data(), ipv4_prefix.size()) == 0;
    const bool is_link_local =
        is_ipv4 ? raw[12] == 169 && raw[13] == 254 : raw[0] == 0xfe && (raw[1] & 0xc0) == 0x80;
    const int merit = 1 + (is_link_local ? 0 : 4) +
                      (entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? 2 : 0) + (is_ipv4 ? 1 : 0);
    if (merit > highest) best = static_cast<int>(entry.gid_index);
    highest = merit > highest ? merit : highest;
  }
  return best;
}

/// Opens the ports that can be used, and notes why the others cannot.
class PortScan {
 public:
  VerbsPorts ports;
  /// Why some port was passed over, or why there is none.
  std::string refusals;

  /// Each port must be able to queue `depth` requests and send `largest` bytes in one.
  [[gnu::cold]] PortScan(const Config& config, int depth, std::size_t largest)
      : config_{config}, depth_{depth}, largest_{largest} {
    int count = 0;
    const DeviceList devices{ibv_get_device_list(&count)};
    if (!devices && errno == ELIBACC) {
      refusals = "libibverbs.so.1 is missing, or older than rdma-core 32";
    } else if (!devices || count == 0) {
      refusals = "there is no RDMA device";
    }
    for (int index = 0; devices && index < count; ++index) {
      for (int number = 1; consider(devices.get()[index], number); ++number) {
      }
    }
    // A rank's ports must all be able to reach a peer's, and InfiniBand is the likelier fabric.
    bool has_infiniband = false;
    for (const auto& port : ports) has_infiniband = has_infiniband || !port->is_ethernet();
    if (has_infiniband) std::erase_if(ports, [](const auto& port) { return port->is_ethernet(); });
  }

  void refuse(std::string_view port, std::string_view reason) {
    refusals += text("{}{} {}", refusals.empty() ? "" : ", ", port, reason);
  }

 private:
  /// Returns whether the device has a further port.
  bool consider(ibv_device* device, int number) {
    VerbsPort port{ibv_get_device_name(device), static_cast<std::uint8_t>(number)};
    const std::string wanted = config_.ib_hca.value_or("");
    if (!hca_matches(wanted, port.device))
      return refuse(port.device, "does not match CCL_IB_HCA=" + wanted), false;
    port.context.reset(ibv_open_device(device));
    if (!port.context || ibv_query_device(port.context.get(), &port.limits) != 0 ||
        ibv_query_port(port.context.get(), port.number, &port.state) != 0) {
      return refuse(port.device, system_error(errno, "cannot be opened").what()), false;
    }
    const bool has_more = number < port.limits.phys_port_cnt;
    const std::string obstacle = hca_matches(wanted, port.device, number)
                                     ? prepare(port)
                                     : "does not match CCL_IB_HCA=" + wanted;
    if (obstacle.empty()) {
      ports.push_back(std::make_shared<VerbsPort>(std::move(port)));
    } else {
      refuse(port.label(), obstacle);
    }
    return has_more;
  }

  std::string prepare(VerbsPort& port) const {
    if (port.state.state != IBV_PORT_ACTIVE) return "is down";
    if (port.context->device->transport_type != IBV_TRANSPORT_IB)
      return "is neither InfiniBand nor RoCE";
    if (port.limits.max_qp_wr < depth_ || port.limits.max_cqe < 2 * depth_ ||
        port.limits.max_sge < 2 || port.state.max_msg_sz < largest_) {
      return "has queues or messages that are too small";
    }
    std::vector<ibv_gid_entry> table;
    const int asked = port.is_ethernet() ? config_.ib_gid_index.value_or(-1) : 0;
    for (int index = 0; index < port.state.gid_tbl_len; ++index) {
      ibv_gid_entry entry{};
      if ((asked < 0 || index == asked) &&
          ibv_query_gid_ex(port.context.get(), port.number, static_cast<std::uint32_t>(index),
                           &entry, 0) == 0) {
        table.push_back(entry);
      }
    }
    port.gid_index = best_gid(table);
    if (port.gid_index < 0)
      return asked < 0 ? "has no GID" : text("has no GID at CCL_IB_GID_INDEX={}", asked);
    for (const ibv_gid_entry& entry : table) {
      if (static_cast<int>(entry.gid_index) == port.gid_index) port.gid = entry.gid;
    }
    port.domain.reset(ibv_alloc_pd(port.context.get()));
    return port.domain ? "" : system_error(errno, "has no protection domain to spare").what();
  }

  const Config& config_;
  int depth_;
  std::size_t largest_;
};

}  // namespace ccl::inline v1::detail
