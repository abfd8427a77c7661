#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "../detail/api/any_transport.hpp"
#include "../detail/settings/settings.hpp"
#include "../detail/transport/plugin/plugin_link.hpp"

namespace ccl::inline v1 {

/// A `Transport` through one of NCCL's network plugins, with which clouds supply their networks.
/// `CCL_NET_PLUGIN` names it. Without that, it takes libnccl-net.so if there is one that works.
class NetPlugin {
 public:
  static std::string name() { return "NetPlugin"; }
  /// Not part of the interface.
  static constexpr detail::NetworkKind network_kind = detail::NetworkKind::plugin;

  [[gnu::cold]] Result<Bytes> open(TransportContext& context) {
    detail::Membership& membership = context.membership();
    const std::optional<std::string>& asked = context.config().net_plugin;
    if (detail::upper_case(asked.value_or("")) == "NONE") {
      obstacle_ = "CCL_NET_PLUGIN is none";
    } else if (!load_any(asked.value_or("libnccl-net.so"), membership) && asked) {
      membership.log.warn_once(detail::text("CCL_NET_PLUGIN is {}, but {}", *asked, obstacle_));
    }
    if (!plugin_) return Bytes{};
    // A plugin puts its own defaults, such as NCCL_TOPO_FILE, into the environment as it starts.
    Result<Config> completed = detail::resolve_settings(context.config());
    if (!completed) return completed.error();
    membership.config = std::move(*completed);
    membership.plugin_nics = plugin_->nics();
    setup_thread_.emplace(membership.bind_thread ? membership.bind_thread
                                                 : detail::SetupThread::inherit_cuda_context());
    if (MaybeError error = context.listen(SocketKind::network)) return *error;
    return detail::Encoder{}.string(plugin_->name()).take();
  }

  Reach reach(TransportContext& /*context*/, int peer, ByteView address) const {
    if (!plugin_) return Reach::no(obstacle_);
    if (address.empty() || detail::Decoder{address}.string() != plugin_->name()) {
      return Reach::no(detail::text("rank {} does not have the plugin {}", peer, plugin_->name()));
    }
    return {.reached = true,
            .transport = name(),
            .reason = detail::text("{}, by version {} of the interface", plugin_->name(),
                                   plugin_->version()),
            .offloaded = true,
            .takes_device_memory = plugin_->takes_device_memory(true)};
  }

  [[nodiscard]] std::vector<std::string> nics(TransportContext& /*context*/) const {
    return plugin_ ? plugin_->devices() : std::vector<std::string>{};
  }

  /// A plugin registers memory for each comm, so this only records it for the links. It takes only
  /// a proxy's memory, which outlives them.
  Result<std::shared_ptr<void>> register_memory(TransportContext& /*context*/,
                                                const Memory& memory) {
    if (!plugin_ || !memory.is_landing) return std::shared_ptr<void>{};
    detail::Descriptor dma_buf{::fcntl(memory.dma_buf, F_DUPFD_CLOEXEC, 0)};
    if (memory.on_device && !plugin_->takes_device_memory(static_cast<bool>(dma_buf))) {
      return Error{Errc::system,
                   detail::text("the plugin {} does not take this GPU's memory", plugin_->name())};
    }
    const std::span<std::byte> bytes{const_cast<std::byte*>(memory.bytes.data()),
                                     memory.bytes.size()};
    auto added = std::make_shared<detail::PluginMemory>(
        detail::PluginMemory{bytes, memory.on_device, std::move(dma_buf)});
    registered_.emplace_back(added);
    return std::shared_ptr<void>{std::move(added)};
  }

  /// A link uses one device, so the links to a peer are spread over the devices.
  Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                        ByteView /*address*/) {
    const std::vector<std::string>& devices = plugin_->devices();
    const int planned = spec.nics.empty()
                            ? -1
                            : detail::index_of(devices, spec.nics[spec.channel % spec.nics.size()]);
    std::shared_ptr<const detail::PluginMemory> shared;
    for (const auto& known : registered_) {
      auto memory = known.lock();
      if (memory && memory->contains(spec.landing.data())) shared = std::move(memory);
    }
    const int device = planned >= 0 ? planned : static_cast<int>(spec.channel % devices.size());
    return detail::PluginLink::connect(context, spec, {*plugin_, *setup_thread_, device, shared});
  }

 private:
  /// A stack gets here with one of NCCL's own networks only if it cannot honour that.
  static std::optional<std::string> network_name(const Config& config) {
    return config.net == "IB" || config.net == "Socket" ? std::nullopt : config.net;
  }

  bool load_any(std::string_view names, const detail::Membership& membership) {
    detail::PluginLog::forward_to(membership.log);
    while (!names.empty() && !plugin_) {
      const std::string first{detail::trimmed(detail::take_until(names, ','))};
      if (first.empty()) continue;
      auto loaded = detail::Plugin::load(first, network_name(membership.config),
                                         {membership.config.traffic_class.value_or(-1)});
      if (loaded) {
        plugin_ = std::move(*loaded);
      } else {
        obstacle_ += detail::text("{}{} cannot be used: {}", obstacle_.empty() ? "" : "; ", first,
                                  loaded.error().what());
      }
    }
    return plugin_ != nullptr;
  }

  std::unique_ptr<detail::Plugin> plugin_;
  std::optional<detail::SetupThread> setup_thread_;
  std::vector<std::weak_ptr<const detail::PluginMemory>> registered_;
  std::string obstacle_;
};

}  // namespace ccl::inline v1
