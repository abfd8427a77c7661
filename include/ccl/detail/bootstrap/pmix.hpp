#pragma once

#include <condition_variable>

#include "../os/thread.hpp"
#include "../util/deadline.hpp"
#include "launcher_variables.hpp"
#include "name_service.hpp"

namespace ccl::inline v1::detail {

/// Open MPI's name service, through the PMIx library that mpirun itself uses.
class Pmix final : public NameService {
 public:
  Pmix() = default;
  Pmix(const Pmix&) = delete;
  Pmix& operator=(const Pmix&) = delete;
  ~Pmix() override {
    if (finalizes_ && !is_stuck_) sign_off(finalize_);
  }

  [[gnu::cold]] MaybeError connect(const Variables& environment,
                                   std::chrono::milliseconds timeout) {
    timeout_ = timeout;
    if (environment.find("PMIX_NAMESPACE") == nullptr) {
      return invalid_argument(
          "PMIX_NAMESPACE is not set, so the ranks cannot ask mpirun for rank 0's address");
    }
    const std::string path = find_library();
    // The plugins of a PMIx that is itself a plugin expect its symbols to be global.
    if (path.find(plugin_name) != std::string::npos)
      (void)::dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
    Result<Library> library = Library::open(path);
    if (!library) library = Library::open(usual_library);
    if (!library)
      return invalid_argument("its PMIx library does not load ({})", library.error().what());
    int (*init)(Process*, void*, std::size_t) = nullptr;
    int (*is_initialized)() = nullptr;
    if (!library->find(init, "PMIx_Init") || !library->find(is_initialized, "PMIx_Initialized") ||
        !library->find(finalize_, "PMIx_Finalize") || !library->find(publish_, "PMIx_Publish") ||
        !library->find(look_up_, "PMIx_Lookup")) {
      return invalid_argument("its PMIx library lacks a function");
    }
    // MPI_Init may yet be called. In Open MPI 4 it fails if this rank has signed off before, and in
    // Open MPI 5 if it has not. The library counts its users, so one that is there stays connected.
    const bool stays =
        is_initialized() == 0 && environment.find("OMPI_MCA_orte_hnp_uri") != nullptr;
    const auto self = std::make_shared<Process>();
    if (MaybeError error = call("PMIx_Init", [init, self] { return init(self.get(), nullptr, 0); }))
      return error;
    finalizes_ = !stays;
    if (stays) on_clean_exit([finalize = finalize_] { sign_off(finalize); });
    text("ccl-{}", self->name_space.data()).copy(key_.data(), key_.size() - 1);
    return {};
  }

  [[gnu::cold]] MaybeError publish(const std::string& word) override {
    return call("PMIx_Publish", [publish = publish_, key = key_, word] {
      const Info info{key, 0, {string_type, const_cast<char*>(word.c_str())}};
      return publish(&info, 1);
    });
  }

  [[gnu::cold]] Result<std::string> look_up() override {
    const auto word = std::make_shared<std::string>();
    const MaybeError error = call("PMIx_Lookup", [look_up = look_up_, key = key_, word] {
      Published entry{.key = key};
      const int status = look_up(&entry, 1, nullptr, 0);
      if (entry.value.type == string_type && entry.value.string != nullptr) {
        const ScopeExit free_string{[&] { std::free(entry.value.string); }};
        *word = entry.value.string;
      }
      return status == not_found ? 0 : status;
    });
    if (error) return *error;
    return *word;
  }

 private:
  // These are pmix_key_t, pmix_proc_t, pmix_value_t, pmix_info_t and pmix_pdata_t of PMIx's ABI.
  using EntryKey = std::array<char, 512>;
  struct Process {
    std::array<char, 256> name_space{};
    std::uint32_t rank = 0;
  };
  struct Value {
    std::uint16_t type = 0;
    char* string = nullptr;
    std::array<void*, 2> rest_of_union{};
  };
  struct Info {
    EntryKey key{};
    std::uint32_t flags = 0;
    Value value{};
  };
  struct Published {
    Process publisher{};
    EntryKey key{};
    Value value{};
  };
  static constexpr std::uint16_t string_type = 3;
  static constexpr int not_found = -46;
  static constexpr const char* plugin_name = "/mca_pmix_pmix";
  static constexpr const char* usual_library = "libpmix.so.2";

  /// PMIx waits for mpirun without a limit. So `function` runs on a thread of its own, which is
  /// left behind at the timeout, and it must own all that it uses. Returns its status, if it has
  /// ended.
  [[gnu::cold]] static Result<std::optional<int>> run_within(std::chrono::milliseconds timeout,
                                                             const Function<int()>& function) {
    struct Outcome {
      std::mutex mutex;
      std::condition_variable changed;
      std::optional<int> status;
    };
    const auto outcome = std::make_shared<Outcome>();
    // PMIx's own thread inherits the name.
    const MaybeError error = Thread::start_detached("pmix", [outcome, function] {
      const int status = function();
      const std::lock_guard lock{outcome->mutex};
      outcome->status = status;
      outcome->changed.notify_one();
    });
    if (error) return *error;
    RunningClock clock;
    const Clock::time_point deadline = deadline_after(timeout, clock.now());
    std::unique_lock lock{outcome->mutex};
    while (!outcome->status && clock.now() < deadline)
      outcome->changed.wait_for(lock, RunningClock::max_sleep);
    return outcome->status;
  }

  [[gnu::cold]] MaybeError call(const char* name, const Function<int()>& function) {
    const Result<std::optional<int>> status = run_within(timeout_, function);
    if (!status) return status.error();
    is_stuck_ = !*status;
    if (is_stuck_)
      return invalid_argument("mpirun has not answered {} within {}", name,
                              duration_text(timeout_));
    if (**status != 0) return invalid_argument("{} failed with status {}", name, **status);
    return {};
  }

  [[gnu::cold]] static void sign_off(int (*finalize)(const Info*, std::size_t)) {
    (void)run_within(std::chrono::seconds{5}, [finalize] { return finalize(nullptr, 0); });
  }

  /// Open MPI often brings its own PMIx, in a folder that the loader does not search, and version 4
  /// may have it inside a plugin. So this looks at what this process or its launcher has loaded.
  [[gnu::cold]] static std::string find_library() {
    for (ProcessStatus process = process_status(0); process; process = parent_of(process)) {
      if (process_stat(process.pid, "").st_uid != ::geteuid()) break;
      const std::string maps = process_file(process.pid, "maps");
      for (const std::string_view name : {"/libpmix.so", plugin_name}) {
        const std::size_t found = maps.find(name);
        if (found == std::string::npos) continue;
        const std::size_t start = maps.rfind(" /", found) + 1;
        return maps.substr(start, maps.find('\n', found) - start);
      }
    }
    return usual_library;
  }

  int (*finalize_)(const Info*, std::size_t) = nullptr;
  int (*publish_)(const Info*, std::size_t) = nullptr;
  int (*look_up_)(Published*, std::size_t, const Info*, std::size_t) = nullptr;
  std::chrono::milliseconds timeout_{};
  bool finalizes_ = false;
  bool is_stuck_ = false;  ///< A call is still waiting for mpirun.
  EntryKey key_{};
};

}  // namespace ccl::inline v1::detail
