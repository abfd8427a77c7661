#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "../detail/transport/plugin/plugin_link.hpp"

namespace ccl::inline v1 {

/// A `Transport` through one of NCCL's network plugins, with which clouds supply their networks.
/// `CCL_NET_PLUGIN` names it. Without that, it takes libnccl-net.so if there is one that works.
class NetPlugin {
 public:
  static std::string name() { return "NetPlugin"; }

  [[gnu::cold]] Result<Bytes> open(TransportContext& context) {
    const std::optional<std::string>& asked = context.config().net_plugin;
    if (detail::upper_case(asked.value_or("")) == "NONE") {
      obstacle_ = "CCL_NET_PLUGIN is none";
    } else if (!load_any(asked.value_or("libnccl-net.so")) && asked) {
      return detail::invalid_argument("CCL_NET_PLUGIN is {}, but {}", *asked, obstacle_);
    }
    if (!plugin_) return Bytes{};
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
            .offloaded = true};
  }

  [[nodiscard]] std::vector<std::string> nics(TransportContext& /*context*/) const {
    return plugin_ ? plugin_->devices() : std::vector<std::string>{};
  }

  /// A link uses one device, so the links to a peer are spread over the devices.
  Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                        ByteView /*address*/) {
    const std::vector<std::string>& devices = plugin_->devices();
    const int planned = spec.nics.empty()
                            ? -1
                            : detail::index_of(devices, spec.nics[spec.channel % spec.nics.size()]);
    return detail::PluginLink::connect(
        context, spec, *plugin_,
        planned >= 0 ? planned : static_cast<int>(spec.channel % devices.size()));
  }

 private:
  bool load_any(std::string_view names) {
    while (!names.empty() && !plugin_) {
      const std::string first{detail::take_until(names, ',')};
      auto loaded = detail::Plugin::load(std::string{detail::trimmed(first)});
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
  std::string obstacle_;
};

}  // namespace ccl::inline v1
