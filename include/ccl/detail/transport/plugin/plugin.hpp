#pragma once

#include "../../os/library.hpp"
#include "../../topo/plugin_nic.hpp"
#include "interface.hpp"
#include "plugin_log.hpp"

namespace ccl::inline v1::detail {

/// Memory that a plugin's comms may register.
struct PluginMemory {
  std::span<std::byte> bytes;
  bool on_device = false;
  Descriptor dma_buf{};

  [[nodiscard]] bool contains(const std::byte* address) const {
    const auto number = [](const std::byte* of) { return reinterpret_cast<std::uintptr_t>(of); };
    return number(address) - number(bytes.data()) < bytes.size();
  }
};

/// A loaded and initialised NCCL network plugin. It hides the differences between the interface's
/// versions.
class Plugin {
 public:
  /// `name` is a path, a library's file name, or the NAME of libnccl-net-NAME.so. If `network` is
  /// set, a plugin that calls itself otherwise is not started.
  [[gnu::cold]] static Result<std::unique_ptr<Plugin>> load(
      const std::string& name, const std::optional<std::string>& network, PluginConfig config) {
    Result<Library> library = open_library(name);
    if (!library) return library.error();
    auto plugin = std::make_unique<Plugin>();
    plugin->config_ = config;
    while (!library->find(plugin->table_, text("ncclNetPlugin_v{}", plugin->version_).c_str())) {
      if (--plugin->version_ >= oldest_plugin_version) continue;
      return Error{Errc::system, text("it exports none of ncclNetPlugin_v{} to _v{}",
                                      oldest_plugin_version, newest_plugin_version)};
    }
    if (network && upper_case(*network) != upper_case(plugin->name()))
      return invalid_argument("its network is {}, and CCL_NET is {}", plugin->name(), *network);
    if (MaybeError error = plugin->start()) return *error;
    return plugin;
  }

  Plugin() = default;
  Plugin(const Plugin&) = delete;
  Plugin& operator=(const Plugin&) = delete;
  ~Plugin() {
    const std::lock_guard lock{init_mutex()};
    if (must_finalize_ && table_->finalize != nullptr) table_->finalize(context_);
  }

  [[nodiscard]] std::string name() const {
    return table_->name != nullptr ? table_->name : "(no name)";
  }
  [[nodiscard]] int version() const { return version_; }
  [[nodiscard]] const std::vector<std::string>& devices() const { return devices_; }
  [[nodiscard]] const std::vector<PluginNic>& nics() const { return nics_; }
  [[nodiscard]] const PluginTable& table() const { return *table_; }

  /// Returns whether every device reaches device memory, given a dma-buf for it or not.
  [[nodiscard]] bool takes_device_memory(bool has_dma_buf) const {
    return (memory_kinds_ & (plugin_device_memory | (has_dma_buf ? plugin_dma_buf : 0))) != 0;
  }

  MaybeError listen(int device, PluginHandle& handle, void** listen_comm) const {
    if (version_ >= 11)
      return call("listen", table_->listen, context_, device, &handle, listen_comm);
    return call("listen", table_->listen, device, &handle, listen_comm);
  }

  /// This and the next three functions leave their result null if they must be called again.
  MaybeError connect(int device, PluginHandle& handle, void** comm) {
    const auto with = [this](auto... args) { return call("connect", table_->connect, args...); };
    if (version_ >= 11) return with(context_, device, &handle, comm, offload());
    if (version_ == 10) return with(device, &config_, &handle, comm, offload());
    return version_ >= 7 ? with(device, &handle, comm, offload()) : with(device, &handle, comm);
  }

  MaybeError accept(void* listen_comm, void** comm) const {
    if (version_ >= 7) return call("accept", table_->accept, listen_comm, comm, offload());
    return call("accept", table_->accept, listen_comm, comm);
  }

  MaybeError isend(void* comm, void* data, std::size_t bytes, void* mhandle, void** request) const {
    const auto with = [&](auto size, auto... profiler) {
      return call("isend", table_->isend, comm, data, size, 0, mhandle, profiler..., request);
    };
    if (version_ >= 10) return with(bytes, static_cast<void*>(nullptr));
    return version_ == 9 ? with(bytes) : with(static_cast<int>(bytes));
  }

  MaybeError irecv(void* comm, void* data, std::size_t bytes, void* mhandle, void** request) const {
    const auto with = [&](auto size, auto... profiler) {
      int tag = 0;
      return call("irecv", table_->irecv, comm, 1, &data, &size, &tag, &mhandle, &profiler...,
                  request);
    };
    if (version_ >= 10) return with(bytes, static_cast<void*>(nullptr));
    return version_ == 9 ? with(bytes) : with(static_cast<int>(bytes));
  }

  /// Sets `request` to null if there is nothing to wait for.
  MaybeError iflush(void* comm, void* data, std::size_t bytes, void* mhandle,
                    void** request) const {
    int size = static_cast<int>(bytes);
    return check("iflush", table_->iflush(comm, 1, &data, &size, &mhandle, request));
  }

  MaybeError reg_mr(void* comm, const PluginMemory& memory, void** mhandle) const {
    void* const data = memory.bytes.data();
    const std::size_t bytes = memory.bytes.size();
    const int kind = memory.on_device ? plugin_device_memory : plugin_host_memory;
    if (memory.dma_buf && (memory_kinds_ & plugin_dma_buf) != 0) {
      MaybeError error =
          check("regMrDmaBuf",
                table_->reg_mr_dma_buf(comm, data, bytes, kind, 0, memory.dma_buf.get(), mhandle));
      if (!error || !takes_device_memory(false)) return error;
    }
    if (version_ >= 8) return call("regMr", table_->reg_mr, comm, data, bytes, kind, mhandle);
    return call("regMr", table_->reg_mr, comm, data, static_cast<int>(bytes), kind, mhandle);
  }

  /// Sets `request` to null if it has completed.
  MaybeError test(void*& request) const {
    int done = 0;
    int bytes = 0;
    const int result = table_->test(request, &done, &bytes);
    if (result == 0 && done != 0) request = nullptr;
    return check("test", result);
  }

 private:
  static Result<Library> open_library(const std::string& name) {
    Result<Library> as_named = Library::open(name);
    if (as_named || name.find('/') != std::string::npos) return as_named;
    Result<Library> by_suffix = Library::open(text("libnccl-net-{}.so", name));
    if (by_suffix || name.find(".so") == std::string::npos) return by_suffix;
    return as_named;
  }

  template <class... Args>
  MaybeError call(const char* what, PluginTable::AnyFunction function, Args... args) const {
    return check(what, reinterpret_cast<int (*)(Args...)>(function)(args...));
  }

  /// Returns a place for the device handle of an offloading plugin, which ccl ignores.
  static void** offload() {
    thread_local void* none;
    none = nullptr;
    return &none;
  }

  [[nodiscard]] MaybeError check(const char* function, int result) const {
    const ScopeExit forget{[] { PluginLog::forget_warnings(); }};
    if (result == 0) return {};
    const std::string_view message = PluginLog::warnings();
    constexpr int remote_error = 6;
    return Error{result == remote_error ? Errc::peer_lost : Errc::system,
                 text("{} of the plugin {} returned {}{}{}", function, name(), result,
                      message.empty() ? "" : ": ", message)};
  }

  /// NCCL initialises and finalises one plugin at a time, so plugins need not be thread-safe there.
  static std::mutex& init_mutex() {
    static std::mutex mutex;
    return mutex;
  }

  MaybeError start() {
    const PluginTable& table = *table_;
    if (!(table.init && table.devices && table.get_properties && table.listen && table.connect &&
          table.accept && table.reg_mr && table.dereg_mr && table.isend && table.irecv &&
          table.test && table.close_send && table.close_recv && table.close_listen)) {
      return Error{Errc::system, "a function that it must have is null"};
    }
    const std::lock_guard lock{init_mutex()};
    int count = 0;
    if (MaybeError error = initialise()) return error;
    if (MaybeError error = check("devices", table.devices(&count))) return error;
    for (int device = 0; device < count; ++device) {
      PluginProperties properties{};
      if (MaybeError error = check("getProperties", table.get_properties(device, &properties)))
        return error;
      memory_kinds_ &= properties.memory_kinds();
      if ((memory_kinds_ & plugin_host_memory) == 0 || properties.needs_device_code(version_)) {
        return Error{Errc::system, "it does not deliver data to host memory"};
      }
      std::string name = properties.name != nullptr ? properties.name : "";
      // The plan tells devices apart by name, which the ports of one card may share.
      if (index_of(devices_, name) >= 0) name += text("#{}", device);
      devices_.push_back(name);
      nics_.push_back({name, properties.pci_path != nullptr ? properties.pci_path : "",
                       properties.megabits(version_), properties.port(version_)});
    }
    if (table.reg_mr_dma_buf == nullptr) memory_kinds_ &= ~plugin_dma_buf;
    if (table.iflush == nullptr) memory_kinds_ &= plugin_host_memory;
    return count > 0 ? MaybeError{} : Error{Errc::system, "it has no device"};
  }

  /// Before version 11, a plugin is initialised once in a process and never finalised. As in NCCL,
  /// one that has failed to initialise is not asked again.
  MaybeError initialise() {
    struct Outcome {
      const PluginTable* table;
      MaybeError error;
    };
    static auto& outcomes = *new std::vector<Outcome>;
    for (const Outcome& known : outcomes) {
      if (known.table == table_) return known.error;
    }
    const auto log = &PluginLog::write;
    const auto profiler = +[](void**, int, void*, std::int64_t, void*) { return 0; };
    MaybeError error;
    if (version_ >= 11) {
      const std::uint64_t comm_id = reinterpret_cast<std::uintptr_t>(this);
      error = call("init", table_->init, &context_, comm_id, &config_, log, profiler);
      must_finalize_ = !error;
    } else {
      error = version_ == 10 ? call("init", table_->init, log, profiler)
                             : call("init", table_->init, log);
    }
    if (!must_finalize_) outcomes.push_back({table_, error});
    return error;
  }

  const PluginTable* table_ = nullptr;
  int version_ = newest_plugin_version;
  void* context_ = nullptr;
  bool must_finalize_ = false;
  PluginConfig config_;
  /// The kinds of memory that all its devices take.
  int memory_kinds_ = ~0;
  std::vector<std::string> devices_;
  std::vector<PluginNic> nics_;
};

}  // namespace ccl::inline v1::detail
