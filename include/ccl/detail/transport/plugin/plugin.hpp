#pragma once

#include <array>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../../os/library.hpp"
#include "../../util/lists.hpp"
#include "../../util/words.hpp"
#include "interface.hpp"

namespace ccl::inline v1::detail {

/// A network plugin, started, behind one set of calls for all its versions.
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

  MaybeError listen(int device, PluginHandle& handle, void** listener) const {
    return failure("listen", version_ >= 11
                                 ? call(table_->listen, context_, device, handle.data(), listener)
                                 : call(table_->listen, device, handle.data(), listener));
  }

  /// This and the next three leave their result null to be called again.
  MaybeError connect(int device, PluginHandle& handle, void** end) {
    void* const bytes = handle.data();
    if (version_ >= 11)
      return failure("connect", call(table_->connect, context_, device, bytes, end, offload()));
    if (version_ == 10)
      return failure("connect", call(table_->connect, device, &config_, bytes, end, offload()));
    return failure("connect", version_ >= 7 ? call(table_->connect, device, bytes, end, offload())
                                            : call(table_->connect, device, bytes, end));
  }

  MaybeError accept(void* listener, void** end) const {
    return failure("accept", version_ >= 7 ? call(table_->accept, listener, end, offload())
                                           : call(table_->accept, listener, end));
  }

  MaybeError send(void* end, void* data, std::size_t bytes, void* region, void** request) const {
    void* const no_profile = nullptr;
    if (version_ >= 10)
      return failure("isend", call(table_->send, end, data, bytes, 0, region, no_profile, request));
    return failure("isend", version_ == 9 ? call(table_->send, end, data, bytes, 0, region, request)
                                          : call(table_->send, end, data, static_cast<int>(bytes),
                                                 0, region, request));
  }

  MaybeError receive(void* end, void* data, std::size_t bytes, void* region, void** request) const {
    int tag = 0;
    int narrow = static_cast<int>(bytes);
    void* no_profile = nullptr;
    if (version_ >= 10)
      return failure("irecv", call(table_->receive, end, 1, &data, &bytes, &tag, &region,
                                   &no_profile, request));
    return failure("irecv",
                   version_ == 9
                       ? call(table_->receive, end, 1, &data, &bytes, &tag, &region, request)
                       : call(table_->receive, end, 1, &data, &narrow, &tag, &region, request));
  }

  MaybeError register_memory(void* end, void* data, std::size_t bytes, void** region) const {
    constexpr int on_host = 1;
    return failure("regMr", version_ >= 8
                                ? call(table_->register_memory, end, data, bytes, on_host, region)
                                : call(table_->register_memory, end, data, static_cast<int>(bytes),
                                       on_host, region));
  }

  /// Sets a request that is done to null.
  MaybeError test(void*& request) const {
    int done = 0;
    int bytes = 0;
    const int result = table_->test(request, &done, &bytes);
    if (result == 0 && done != 0) request = nullptr;
    return failure("test", result);
  }

 private:
  static Result<Library> open_library(const std::string& name) {
    Result<Library> as_named = Library::open(name);
    if (as_named || name.find('/') != std::string::npos) return as_named;
    Result<Library> by_suffix = Library::open(text("libnccl-net-{}.so", name));
    if (by_suffix || name.find(".so") == std::string::npos) return by_suffix;
    return as_named;
  }

  template <class... Arguments>
  static int call(PluginTable::Varies function, Arguments... arguments) {
    return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  }

  /// Where a plugin would describe its code for the GPU.
  static void** offload() {
    thread_local void* none;
    none = nullptr;
    return &none;
  }

  static std::array<char, 256>& last_warning() {
    thread_local std::array<char, 256> words{};
    return words;
  }

  /// A plugin logs why a call fails, and returns only a code.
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

  [[nodiscard]] MaybeError failure(const char* function, int result) const {
    if (result == 0) return {};
    const std::string words{trimmed(std::exchange(last_warning(), {}).data())};
    constexpr int remote_error = 6;
    return Error{result == remote_error ? Errc::peer_lost : Errc::system,
                 text("{} of the plugin {} returned {}{}{}", function, name(), result,
                      words.empty() ? "" : ": ", words)};
  }

  MaybeError start() {
    const PluginTable& table = *table_;
    if (!(table.init && table.devices && table.properties && table.listen && table.connect &&
          table.accept && table.register_memory && table.deregister_memory && table.send &&
          table.receive && table.test && table.close_send && table.close_receive &&
          table.close_listen)) {
      return Error{Errc::system, "a function that it must have is null"};
    }
    // NCCL starts plugins one at a time, so they need not be ready for anything else.
    static std::mutex starting;
    const std::lock_guard lock{starting};
    int count = 0;
    if (MaybeError error = failure("init", initialise())) return error;
    if (MaybeError error = failure("devices", table.devices(&count))) return error;
    for (int device = 0; device < count; ++device) {
      PluginProperties properties{};
      if (MaybeError error = failure("getProperties", table.properties(device, &properties)))
        return error;
      if (!properties.takes_host_memory() || properties.needs_device_code(version_)) {
        return Error{Errc::system, "it does not deliver data to host memory"};
      }
      devices_.emplace_back(properties.name != nullptr ? properties.name : "");
    }
    return count > 0 ? MaybeError{} : Error{Errc::system, "it has no device"};
  }

  /// Before version 11, a plugin is started once in a process and never stopped.
  int initialise() {
    const PluginLogger logger = log;
    const PluginProfiler profiler = [](void**, int, void*, std::int64_t, void*) { return 0; };
    if (version_ >= 11) {
      const int result =
          call(table_->init, &context_, std::uint64_t{reinterpret_cast<std::uintptr_t>(this)},
               &config_, logger, profiler);
      must_finalize_ = result == 0;
      return result;
    }
    static auto& started = *new std::vector<const PluginTable*>;
    if (index_of(started, table_) >= 0) return 0;
    const int result =
        version_ == 10 ? call(table_->init, logger, profiler) : call(table_->init, logger);
    if (result == 0) started.push_back(table_);
    return result;
  }

  const PluginTable* table_ = nullptr;
  int version_ = newest_plugin_version;
  void* context_ = nullptr;
  bool must_finalize_ = false;
  PluginConfig config_;
  std::vector<std::string> devices_;
};

}  // namespace ccl::inline v1::detail
