#pragma once

#include <array>
#include <cstdarg>
#include <cstdio>
#include <memory>
#include <mutex>
#include <vector>

#include "../../os/library.hpp"
#include "../../util/lists.hpp"
#include "../../util/strings.hpp"

namespace ccl::inline v1::detail {

// These types mirror NCCL's interface to network plugins, versions 6 to 12. Every function returns
// 0 on success.

inline constexpr int oldest_plugin_version = 6;
inline constexpr int newest_plugin_version = 12;

using PluginHandle = std::array<std::byte, 128>;

/// The layout of the symbol `ncclNetPlugin_vN`. The parameters of the `AnyFunction` members differ
/// between versions. Before version 11, only the members up to `close_listen` may be read.
struct PluginTable {
  using AnyFunction = void (*)();

  const char* name;
  AnyFunction init;
  int (*devices)(int* count);
  int (*get_properties)(int device, void* properties);
  AnyFunction listen;
  AnyFunction connect;
  AnyFunction accept;
  AnyFunction reg_mr;
  AnyFunction reg_mr_dma_buf;
  int (*dereg_mr)(void* comm, void* mhandle);
  AnyFunction isend;
  AnyFunction irecv;
  AnyFunction iflush;
  int (*test)(void* request, int* done, int* sizes);
  int (*close_send)(void* comm);
  int (*close_recv)(void* comm);
  int (*close_listen)(void* listen_comm);
  std::array<AnyFunction, 3> unused;
  int (*finalize)(void* context);
};

/// Mirrors `ncclNetProperties_vN_t`, and is large enough for any version.
struct PluginProperties {
  const char* name;
  const char* pci_path;
  std::uint64_t guid;
  /// The integer fields, of which `ptrSupport` is the first. Versions 8 and 9 each inserted a field
  /// after it.
  std::array<int, 58> fields;

  [[nodiscard]] bool takes_host_memory() const { return (fields[0] & 1) != 0; }

  /// Checks `netDeviceType`. Such a plugin leaves its data for an NCCL kernel to unpack.
  [[nodiscard]] bool needs_device_code(int version) const {
    return version >= 7 && fields[version == 7 ? 6 : (version == 8 ? 7 : 8)] != 0;
  }
};

/// Mirrors `ncclNetCommConfig_vN_t`.
struct PluginConfig {
  int traffic_class = -1;
};

/// A loaded and initialised NCCL network plugin. It hides the differences between the interface's
/// versions.
class Plugin {
 public:
  /// `name` is a path, a library's file name, or the NAME of libnccl-net-NAME.so.
  [[gnu::cold]] static Result<std::unique_ptr<Plugin>> load(const std::string& name) {
    Result<Library> library = open_library(name);
    if (!library) return library.error();
    auto plugin = std::make_unique<Plugin>();
    while (!library->find(plugin->table_, text("ncclNetPlugin_v{}", plugin->version_).c_str())) {
      if (--plugin->version_ >= oldest_plugin_version) continue;
      return Error{Errc::system, text("it exports none of ncclNetPlugin_v{} to _v{}",
                                      oldest_plugin_version, newest_plugin_version)};
    }
    if (MaybeError error = plugin->start()) return *error;
    return plugin;
  }

  Plugin() = default;
  Plugin(const Plugin&) = delete;
  Plugin& operator=(const Plugin&) = delete;
  ~Plugin() {
    if (must_finalize_ && table_->finalize != nullptr) table_->finalize(context_);
  }

  [[nodiscard]] std::string name() const {
    return table_->name != nullptr ? table_->name : "(no name)";
  }
  [[nodiscard]] int version() const { return version_; }
  [[nodiscard]] const std::vector<std::string>& devices() const { return devices_; }
  [[nodiscard]] const PluginTable& table() const { return *table_; }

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

  MaybeError reg_mr(void* comm, void* data, std::size_t bytes, void** mhandle) const {
    constexpr int on_host = 1;
    if (version_ >= 8) return call("regMr", table_->reg_mr, comm, data, bytes, on_host, mhandle);
    return call("regMr", table_->reg_mr, comm, data, static_cast<int>(bytes), on_host, mhandle);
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

  static std::array<char, 256>& last_warning() {
    thread_local std::array<char, 256> message{};
    return message;
  }

  /// Keeps the plugin's last warning, since a call that fails logs the cause and returns only a
  /// code.
  [[gnu::format(printf, 5, 6)]] static void log(int level, unsigned long /*flags*/,
                                                const char* /*file*/, int /*line*/,
                                                const char* format, ...) {
    constexpr int warning = 2;
    if (level != warning) return;
    va_list arguments;
    va_start(arguments, format);
    (void)std::vsnprintf(last_warning().data(), last_warning().size(), format, arguments);
    va_end(arguments);
  }

  [[nodiscard]] MaybeError check(const char* function, int result) const {
    if (result == 0) return {};
    const std::string message{trimmed(std::exchange(last_warning(), {}).data())};
    constexpr int remote_error = 6;
    return Error{result == remote_error ? Errc::peer_lost : Errc::system,
                 text("{} of the plugin {} returned {}{}{}", function, name(), result,
                      message.empty() ? "" : ": ", message)};
  }

  MaybeError start() {
    const PluginTable& table = *table_;
    if (!(table.init && table.devices && table.get_properties && table.listen && table.connect &&
          table.accept && table.reg_mr && table.dereg_mr && table.isend && table.irecv &&
          table.test && table.close_send && table.close_recv && table.close_listen)) {
      return Error{Errc::system, "a function that it must have is null"};
    }
    // NCCL initialises one plugin at a time, so plugins need not be thread-safe here.
    static std::mutex init_mutex;
    const std::lock_guard lock{init_mutex};
    int count = 0;
    if (MaybeError error = initialise()) return error;
    if (MaybeError error = check("devices", table.devices(&count))) return error;
    for (int device = 0; device < count; ++device) {
      PluginProperties properties{};
      if (MaybeError error = check("getProperties", table.get_properties(device, &properties)))
        return error;
      if (!properties.takes_host_memory() || properties.needs_device_code(version_)) {
        return Error{Errc::system, "it does not deliver data to host memory"};
      }
      devices_.emplace_back(properties.name != nullptr ? properties.name : "");
    }
    return count > 0 ? MaybeError{} : Error{Errc::system, "it has no device"};
  }

  /// Before version 11, a plugin is initialised once in a process and never finalised.
  MaybeError initialise() {
    const auto profiler = +[](void**, int, void*, std::int64_t, void*) { return 0; };
    if (version_ >= 11) {
      const std::uint64_t comm_id = reinterpret_cast<std::uintptr_t>(this);
      MaybeError error = call("init", table_->init, &context_, comm_id, &config_, &log, profiler);
      must_finalize_ = !error;
      return error;
    }
    static auto& started = *new std::vector<const PluginTable*>;
    if (index_of(started, table_) >= 0) return {};
    MaybeError error = version_ == 10 ? call("init", table_->init, &log, profiler)
                                      : call("init", table_->init, &log);
    if (!error) started.push_back(table_);
    return error;
  }

  const PluginTable* table_ = nullptr;
  int version_ = newest_plugin_version;
  void* context_ = nullptr;
  bool must_finalize_ = false;
  PluginConfig config_;
  std::vector<std::string> devices_;
};

}  // namespace ccl::inline v1::detail
