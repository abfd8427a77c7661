#pragma once

#include "trace_file.hpp"

namespace ccl::inline v1::detail {

/// The trace files of the process. They stay open until it ends, so that its later communicators
/// add to them.
class TraceFiles {
 public:
  struct Request {
    std::string pattern;
    int rank;
    int size;
    /// Whether the process has no other rank of this communicator. All such communicators share a
    /// file, although the process may have another rank in each, as in PyTorch's process groups.
    bool is_whole_process;
  };

  [[gnu::cold]] static Result<TraceFile*> open(const Request& request, const Log& log) {
    auto& files = instance_of_process<TraceFiles>();
    const std::lock_guard lock{files.mutex_};
    const std::string path = path_of(request);
    for (Entry& entry : files.entries_) {
      const bool is_same_rank = request.is_whole_process && entry.request.is_whole_process &&
                                request.pattern == entry.request.pattern;
      if (!is_same_rank && entry.path != path) continue;
      entry.file.renew();
      return &entry.file;
    }
    TraceFile& file = files.entries_.emplace_back(request, path, log).file;
    int failure = file.open(path);
    if (failure == EWOULDBLOCK) {
      const std::string other = with_suffix(path, text("-{}-{}", short_host_name(), ::getpid()));
      log.warn("another process is writing {}, so this trace goes to {}", escaped(path),
               escaped(other));
      failure = file.open(other);
    }
    if (failure == 0) return &file;
    files.entries_.pop_back();
    const std::string what = text("cannot write the trace file {} (CCL_TRACE_FILE)", escaped(path));
    if (failure != ELOOP && failure != ESPIPE && failure != ENXIO) return file_error(failure, what);
    return Error{Errc::system, what + ": it must be a regular file, and not a link to one"};
  }

 private:
  struct Entry {
    Entry(Request first, std::string own_path, const Log& log)
        : request{std::move(first)}, path{std::move(own_path)}, file{request.rank, log} {}

    Request request;
    std::string path;
    TraceFile file;
  };

  /// Inserts the suffix before the extension.
  static std::string with_suffix(std::string path, const std::string& suffix) {
    const std::size_t dot = path.find_last_of("./");
    const bool has_extension = dot != std::string::npos && path[dot] == '.';
    return path.insert(has_extension ? dot : path.size(), suffix);
  }

  static std::string path_of(const Request& request) {
    const auto expand = [&](int rank, int pid) {
      return expand_log_path(request.pattern, short_host_name(), pid, rank);
    };
    const std::string path = expand(request.rank, ::getpid());
    const bool is_own = request.size == 1 || expand(0, 0) != expand(1, 0) ||
                        (request.is_whole_process && expand(0, 0) != expand(0, 1));
    return is_own ? path : with_suffix(path, text("-{}", request.rank));
  }

  std::mutex mutex_;
  std::list<Entry> entries_;
};

}  // namespace ccl::inline v1::detail
