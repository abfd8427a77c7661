#include <ccl/detail/os/log.hpp>

#include <fcntl.h>
#include <unistd.h>

#include <ccl/detail/os/descriptor.hpp>
#include <cerrno>
#include <cstdio>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "support/catch.hpp"
#include "support/environment.hpp"

namespace {

using namespace ccl;
using namespace ccl::detail;
using testing::TemporaryDirectory;

Log open_log(LogLevel level, const std::string& path, int rank = 0) {
  const Result<Log> log = Log::open({.debug = level, .debug_file = path}, rank);
  if (!log) FAIL(log.error().what());
  return *log;
}

std::string line(const std::string& rest, const char* rank = "0") {
  return text("{}:{} [{}] ccl {}\n", short_host_name(), ::getpid(), rank, rest);
}

/// Sends a standard stream to the end of a file until the end of the scope.
class Redirect {
 public:
  Redirect(int stream, const std::string& path) : stream_{stream}, saved_{::dup(stream)} {
    (void)std::fflush(nullptr);
    const Descriptor file{::open(path.c_str(), O_WRONLY | O_APPEND)};
    ::dup2(file.get(), stream_);
  }
  Redirect(const Redirect&) = delete;
  Redirect& operator=(const Redirect&) = delete;
  ~Redirect() { ::dup2(saved_.get(), stream_); }

 private:
  int stream_;
  Descriptor saved_;
};

TEST_CASE("by default a log has only warnings, on standard error, and makes no file", "[log]") {
  const TemporaryDirectory directory;
  for (const auto level : {std::optional<LogLevel>{}, std::optional{LogLevel::none}}) {
    const Result<Log> log = Log::open({.debug = level, .debug_file = directory.path("log")}, 0);
    REQUIRE(static_cast<bool>(log));
    {
      const Redirect out{STDOUT_FILENO, directory.write("out", "")};
      const Redirect errors{STDERR_FILENO, directory.write("errors", "")};
      log->version("v");
      log->warn("w");
      log->info("i");
    }
    CHECK(directory.read("out").empty());
    CHECK(directory.read("errors") == (level ? "" : line("WARN w")));
    CHECK(::access(directory.path("log").c_str(), F_OK) != 0);
  }
  CHECK_FALSE(Log{}.enabled(LogLevel::warn));
}

TEST_CASE("a warning never lands in a file that has taken a closed stream's number", "[log]") {
  const TemporaryDirectory directory;
  {
    const Redirect errors{STDERR_FILENO, directory.write("data", "")};
    ::fcntl(STDERR_FILENO, F_SETFD, FD_CLOEXEC);
    open_log(LogLevel::warn, "").warn("w");
  }
  CHECK(directory.read("data").empty());
}

TEST_CASE("each log level includes those before it", "[log]") {
  const TemporaryDirectory directory;
  const auto written = [&](LogLevel level) {
    const std::string name = text("{}", static_cast<int>(level));
    const Log log = open_log(level, directory.path(name));
    log.version("v");
    log.warn("{}", std::string{"{w}"});
    log.info("{} {:.1f}", 1, 2.0);
    log.trace("{:#x}", 255);
    return directory.read(name);
  };
  std::string expected = line("VERSION v") + line("WARN {w}");
  CHECK(written(LogLevel::version) == expected);
  CHECK(written(LogLevel::warn) == expected);
  expected += line("INFO 1 2.0");
  CHECK(written(LogLevel::info) == expected);
  expected += line("TRACE 0xff");
  CHECK(written(LogLevel::trace) == expected);
}

TEST_CASE("a log writes to a standard stream without emptying or closing it", "[log]") {
  const TemporaryDirectory directory;
  for (const auto& [path, stream] : {std::pair{"", STDERR_FILENO},
                                     {"/dev/stdout", STDOUT_FILENO},
                                     {"/dev/stderr", STDERR_FILENO}}) {
    {
      const Redirect redirect{stream, directory.write("stream", "before\n")};
      open_log(LogLevel::warn, path, -1).warn("a");
      open_log(LogLevel::warn, path, 12).warn("b");
    }
    CHECK(directory.read("stream") == "before\n" + line("WARN a", "-") + line("WARN b", "12"));
  }
}

TEST_CASE("a log file's name can hold the host and the process", "[log]") {
  CHECK(expand_log_path("%h.%p.%%p.%x.%", "node", 7) == "node.7.%p.%x.%");
  const TemporaryDirectory directory;
  open_log(LogLevel::warn, directory.path("%h.%p")).warn("here");
  CHECK(directory.read(text("{}.{}", short_host_name(), ::getpid())) == line("WARN here"));
}

TEST_CASE("a log file is emptied once per process", "[log]") {
  const TemporaryDirectory directory;
  const std::string path = directory.write("log", "an earlier run\n");
  open_log(LogLevel::warn, path).warn("first");
  open_log(LogLevel::warn, path).warn("second");
  CHECK(directory.read("log") == line("WARN first") + line("WARN second"));
}

TEST_CASE("a log file that another rank has open is not emptied", "[log]") {
  const TemporaryDirectory directory;
  const Log early = open_log(LogLevel::warn, directory.path("log"));
  early.warn("early");
  // Under another name it is opened as if for the first time, as another process would.
  open_log(LogLevel::warn, directory.path("./log")).warn("late");
  CHECK(directory.read("log") == line("WARN early") + line("WARN late"));
}

TEST_CASE("log lines of different threads stay whole", "[log]") {
  const TemporaryDirectory directory;
  const std::string padding(5000, 'x');
  const Log log = open_log(LogLevel::info, directory.path("log"));
  std::multiset<std::string> expected;
  {
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < 4; ++thread) {
      threads.emplace_back([log, thread, &padding] {
        for (int count = 0; count < 50; ++count) log.info("{} {} {}", thread, count, padding);
      });
      for (int count = 0; count < 50; ++count) {
        expected.insert(line(text("INFO {} {} {}", thread, count, padding)));
      }
    }
  }
  std::multiset<std::string> found;
  std::istringstream lines{directory.read("log")};
  for (std::string one; std::getline(lines, one);) found.insert(one + "\n");
  CHECK((found == expected));
}

TEST_CASE("a log file that cannot be opened is named", "[log]") {
  const TemporaryDirectory directory;
  const std::string path = directory.path("absent/log");
  const Result<Log> log = Log::open({.debug = LogLevel::warn, .debug_file = path}, 0);
  REQUIRE_FALSE(static_cast<bool>(log));
  CHECK(log.error().code() == Errc::system);
  CHECK(std::string{log.error().what()}.find(path) != std::string::npos);
}

TEST_CASE("a full disk loses the log line and leaves errno alone", "[log]") {
  const Log log = open_log(LogLevel::warn, "/dev/full");
  errno = EDOM;
  log.warn("lost");
  const int after = errno;
  CHECK(after == EDOM);
}

}  // namespace
