#pragma once

#include <array>
#include <climits>
#include <list>

#include "../os/fork.hpp"
#include "../os/log.hpp"
#include "../util/search.hpp"
#include "escape.hpp"

namespace ccl::inline v1::detail {

/// Returns `,"key":value`, which is how events take their fields.
[[gnu::cold]] inline std::string json_field(const char* key, std::string_view value) {
  return text(",\"{}\":{}", key, escaped(value, true));
}
[[gnu::cold]] inline std::string json_field(const char* key, std::int64_t value) {
  return text(",\"{}\":{}", key, value);
}

/// One rank's file in the Trace Event Format. Any thread may use it.
///
/// Each event is written at once, so a process that is killed loses none. Every write ends with the
/// slices that are still open and with the closing brackets, which the next write replaces. So the
/// file is complete JSON between any two events.
class TraceFile {
 public:
  /// Slices of one kind. Those that overlap get a row each, which is a thread to the viewer.
  struct Track {
    std::string name;
    std::vector<int> free_rows{};
  };

  TraceFile(int rank, Log log) : rank_{rank}, log_{std::move(log)} {}

  /// Locks the file, and renames any earlier one. Returns an errno value, which is EWOULDBLOCK if
  /// another process is writing it. A full disk is no error, but ends the trace.
  [[gnu::cold]] int open(const std::string& path) {
    if (const int failure = lock(path)) return failure;
    std::array<char, PATH_MAX> absolute{};
    if (::realpath(path.c_str(), absolute.data()) == nullptr) return errno;
    path_ = absolute.data();
    if (const int failure = status(file_).st_size == 0 ? 0 : rotate()) return failure;
    end_on(start());
    return 0;
  }

  /// Begins the file again if it has been removed.
  [[gnu::cold]] void renew() {
    const std::lock_guard lock{mutex_};
    if (!file_ || status(file_).st_nlink != 0) return;
    kept_bytes_ = 0;
    end_on(open(std::string{path_}));
  }

  /// The track lives as long as the file does. A program may make splits without end, so from some
  /// number on they share one.
  [[gnu::cold]] Track& track(std::string name) {
    const std::lock_guard lock{mutex_};
    const auto has_name = [&](const Track& one) { return one.name == name; };
    if (tracks_.size() >= max_tracks && find_in(tracks_, has_name) == nullptr)
      name = "further communicators";
    Track* const known = find_in(tracks_, has_name);
    return known != nullptr ? *known : tracks_.emplace_back(Track{std::move(name)});
  }

  /// Returns the row to pass to `end`. `args` are from `json_field`.
  [[gnu::cold]] int begin(Track& track, std::string_view name, const std::string& args) {
    const std::lock_guard lock{mutex_};
    std::string events;
    const int row = take_row(track, name, args, events);
    if (open_rows_.size() < max_open_in_file) open_rows_.push_back(row);
    append(events);
    return row;
  }

  [[gnu::cold]] void end(int row, const std::string& more_args = {}) {
    const std::lock_guard lock{mutex_};
    Row& slice = item(rows_, row);
    slice.args += more_args;
    slice.track->free_rows.push_back(row);
    if (const int at = index_of(open_rows_, row); at >= 0)
      open_rows_.erase(open_rows_.begin() + at);
    append(event_of(row, "X", ",\"dur\":" + microseconds(stamp() - slice.start)));
  }

  /// Adds a slice that ends now, or an instant if `length` is zero.
  [[gnu::cold]] void add(Track& track, std::string_view name, const std::string& args,
                         std::chrono::nanoseconds length = {}) {
    const std::lock_guard lock{mutex_};
    std::string events;
    const int row = take_row(track, name, args, events);
    track.free_rows.push_back(row);
    Row& slice = item(rows_, row);
    const std::int64_t end = slice.start;
    slice.start = std::clamp(std::exchange(slice.added_until, end), end - length.count(), end);
    append(events + (length.count() == 0
                         ? event_of(row, "i", json_field("s", "t"))
                         : event_of(row, "X", ",\"dur\":" + microseconds(end - slice.start))));
  }

  /// Returns the nanoseconds by which the file's clock is ahead of `Clock`.
  [[nodiscard]] std::int64_t clock_offset() {
    const std::lock_guard lock{mutex_};
    return offset_;
  }

  /// A small step back only holds the file's clock until it has caught up, so slices stay in order.
  void set_clock_offset(std::int64_t offset) {
    constexpr std::int64_t max_held_ns = 10'000'000;
    const std::lock_guard lock{mutex_};
    if (std::exchange(offset_, offset) - offset > max_held_ns) latest_ = 0;
  }

 private:
  struct Row {
    Track* track;
    std::string name{};
    std::string args{};
    std::int64_t start = 0;
    std::int64_t added_until = 0;
  };

  static constexpr std::size_t max_tracks = 1024;
  /// Each write repeats the open slices, so any further ones appear only when they end.
  static constexpr std::size_t max_open_in_file = 8;
  /// Perfetto takes a few times a file's size in memory.
  static constexpr std::size_t max_file_bytes = std::size_t{256} << 20;

  static std::string microseconds(std::int64_t nanoseconds) {
    const std::int64_t positive = std::max<std::int64_t>(nanoseconds, 0);
    return text("{}.{}", positive / 1000, text("{}", 1000 + positive % 1000).substr(1));
  }

  std::int64_t stamp() {
    const std::chrono::nanoseconds now = Clock::now().time_since_epoch();
    return latest_ = std::max(latest_ + 1, now.count() + offset_);
  }

  static struct stat status(const Descriptor& file) {
    struct stat found{};
    (void)::fstat(file.get(), &found);
    return found;
  }

  /// A link or a device is refused, since the file may be renamed.
  int lock(const std::string& path) {
    Descriptor file = ForkWatch::close_on_fork([&] {
      return ::open(path.c_str(), O_WRONLY | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0666);
    });
    if (!file) return errno;
    if (!S_ISREG(status(file).st_mode)) return ESPIPE;
    // Some network file systems have no locks.
    if (::flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return EWOULDBLOCK;
    file_ = std::move(file);
    return 0;
  }

  int rotate() {
    return ::rename(path_.c_str(), (path_ + ".old").c_str()) != 0 ? errno : lock(path_);
  }

  /// `args` starts with a comma, like all fields.
  [[nodiscard]] std::string event(const char* phase, std::string_view name, int row,
                                  const std::string& fields, const std::string& args) const {
    return text(",\n{}\"ph\":\"{}\",\"name\":{},\"pid\":{},\"tid\":{}{},\"args\":{}{}{}{}", '{',
                phase, escaped(name, true), process_, first_thread_ + row, fields, '{',
                args.substr(args.empty() ? 0 : 1), '}', '}');
  }

  [[nodiscard]] std::string event_of(int row, const char* phase, const std::string& fields) const {
    const Row& slice = item(rows_, row);
    return event(phase, slice.name, row, ",\"ts\":" + microseconds(slice.start) + fields,
                 slice.args);
  }

  [[nodiscard]] std::string name_of_row(int row) const {
    return event("M", "thread_name", row, {}, json_field("name", item(rows_, row).track->name));
  }

  int take_row(Track& track, std::string_view name, const std::string& args, std::string& events) {
    if (track.free_rows.empty()) {
      track.free_rows.push_back(count_of(rows_));
      rows_.push_back({&track});
      events += name_of_row(track.free_rows.back());
    }
    const int row = track.free_rows.back();
    track.free_rows.pop_back();
    Row& slice = item(rows_, row);
    slice.name = name;
    slice.args = args;
    slice.start = stamp();
    return row;
  }

  /// Fills a new file with the names of the process and of its rows.
  int start() {
    const std::string process =
        text("rank {} (process {} on {})", rank_, ::getpid(), own_host_name());
    std::string head = text("{}\"traceEvents\":[", '{');
    head += event("M", "process_name", 0, {}, json_field("name", process)).substr(1);
    head += event("M", "process_sort_index", 0, {}, json_field("sort_index", rank_));
    for (int row = 0; row < count_of(rows_); ++row) head += name_of_row(row);
    kept_bytes_ = file_bytes_ = 0;
    return write(head);
  }

  int write(const std::string& events) {
    std::string out = events;
    for (const int row : open_rows_) out += event_of(row, "B", {});
    out += end_of_file();
    if (kept_bytes_ + out.size() < file_bytes_) out.resize(file_bytes_ - kept_bytes_, ' ');
    if (kept_bytes_ + out.size() > limit_) return EFBIG;
    const ssize_t count = write_at_end(out);
    if (count != static_cast<ssize_t>(out.size())) return count < 0 ? errno : ENOSPC;
    file_bytes_ = kept_bytes_ + out.size();
    kept_bytes_ += events.size();
    return 0;
  }

  static std::string end_of_file() { return text("\n]{}\n", '}'); }

  [[nodiscard]] ssize_t write_at_end(const std::string& out) const {
    ssize_t count = 0;
    do {
      count = ::pwrite(file_.get(), out.data(), out.size(), static_cast<off_t>(kept_bytes_));
    } while (count < 0 && errno == EINTR);
    return count;
  }

  void append(const std::string& events) {
    if (!file_) return;
    int failure = write(events);
    if (failure == EFBIG) {
      failure = rotate();
      if (failure == 0) failure = start();
      if (failure == 0) failure = write(events);
    }
    end_on(failure);
  }

  /// A trace must never fail a running job, so an error only ends it.
  void end_on(int failure) {
    if (failure == 0) return;
    // This needs no new space, since the file has ended here before.
    if (kept_bytes_ != 0 && write_at_end(end_of_file()) > 0) {
      [[maybe_unused]] const int ignored =
          ::ftruncate(file_.get(), static_cast<off_t>(kept_bytes_ + end_of_file().size()));
    }
    file_ = {};
    log_.warn("{}", system_error(failure, "the trace in {} ends here", escaped(path_)).what());
  }

  int rank_;
  Log log_;
  /// Viewers merge processes and rows of the same number, and two files may be of the same rank,
  /// as after a grow. The rank stays readable in the last digits.
  int process_ = static_cast<int>(process_hash(rank_) % 20'000) * 100'000 + rank_;
  int first_thread_ = static_cast<int>(process_hash(rank_) % 1'000'000 + 1) * 1000;
  /// A write beyond `ulimit -f` would raise a signal.
  std::size_t limit_ = std::min<std::size_t>(max_file_bytes, resource_limit(RLIMIT_FSIZE));

  std::mutex mutex_;  ///< Guards what follows.
  std::string path_;
  Descriptor file_;
  std::size_t kept_bytes_ = 0;  ///< The next write starts here.
  std::size_t file_bytes_ = 0;
  std::list<Track> tracks_;
  std::vector<Row> rows_;
  std::vector<int> open_rows_;
  std::int64_t offset_ = 0;
  std::int64_t latest_ = 0;
};

}  // namespace ccl::inline v1::detail
