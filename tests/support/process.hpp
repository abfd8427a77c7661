#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>
#include <vector>

namespace ccl::testing {

using Environment = std::map<std::string, std::string>;

/// The path of a program that is built beside the running one.
inline std::string sibling_program(const std::string& name) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / name;
}

/// The path of qemu-user if the tests run under it, or else null.
inline const char* emulator() { return std::getenv("TEST_EMULATOR"); }

/// The words that start a `sibling_program`.
inline std::vector<std::string> sibling_command(const std::string& name) {
  if (emulator() != nullptr) return {emulator(), sibling_program(name)};
  return {sibling_program(name)};
}

/// A child process, killed at the end of the scope or when the thread that started it ends.
class Process {
 public:
  static constexpr std::chrono::seconds default_patience{120};

  /// A `program` without a slash is a `sibling_program`. It inherits no setting of ccl's and no
  /// launcher's variable, and listens on loopback only.
  Process(const std::string& program, std::vector<std::string> arguments,
          const Environment& extra = {}) {
    const bool bare = program.find('/') == std::string::npos;
    const std::vector<std::string> command = bare ? sibling_command(program) : std::vector{program};
    arguments.insert(arguments.begin(), command.begin(), command.end());
    std::vector<std::string> variables = environment_with(extra);
    const std::vector<char*> argv = pointers_to(arguments);
    const std::vector<char*> envp = pointers_to(variables);

    // A file rather than a pipe, so that the child never waits for a reader.
    output_.number = checked(::memfd_create("output", MFD_CLOEXEC));
    checked(::fcntl(output_.number, F_SETFL, O_APPEND));
    std::array<int, 2> ends{};
    checked(::pipe2(ends.data(), O_CLOEXEC));
    const File reading_end{ends[0]};
    input_.number = ends[1];

    pid_ = checked(::fork());
    if (pid_ != 0) return;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::dup2(reading_end.number, STDIN_FILENO);
    ::dup2(output_.number, STDOUT_FILENO);
    ::dup2(output_.number, STDERR_FILENO);
    ::execve(argv[0], argv.data(), envp.data());
    ::_exit(127);
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() { kill(); }

  [[nodiscard]] pid_t pid() const { return pid_; }

  /// Its standard output and error so far.
  [[nodiscard]] std::string output() const {
    std::string all;
    std::array<char, 4096> chunk{};
    while (true) {
      const ssize_t count =
          ::pread(output_.number, chunk.data(), chunk.size(), static_cast<off_t>(all.size()));
      if (count <= 0) return all;
      all.append(chunk.data(), static_cast<std::size_t>(count));
    }
  }

  [[nodiscard]] bool printed(std::string_view words) const {
    return output().find(words) != std::string::npos;
  }

  /// The exit status, or 128 plus the signal that ended it. Empty if it is still running.
  std::optional<int> wait(std::chrono::milliseconds patience = default_patience) {
    poll_until(patience, [this] { return ended(); });
    return status_;
  }

  /// False if it ends, or the time does, before it prints `words`.
  bool wait_for(std::string_view words, std::chrono::milliseconds patience = default_patience) {
    poll_until(patience, [&] { return ended() || printed(words); });
    return printed(words);
  }

  /// Lets a child that is reading its standard input go on.
  void close_input() { input_.close(); }

  void signal(int number) const {
    if (!status_) ::kill(pid_, number);
  }

  /// Returns when it is dead.
  void kill() {
    signal(SIGKILL);
    while (!ended()) std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }

 private:
  struct File {
    explicit File(int descriptor = -1) : number{descriptor} {}
    File(const File&) = delete;
    File& operator=(const File&) = delete;
    ~File() { close(); }

    void close() {
      if (number >= 0) ::close(number);
      number = -1;
    }

    int number;
  };

  static int checked(int result) {
    if (result < 0) throw std::system_error{errno, std::generic_category(), "starting a process"};
    return result;
  }

  static bool steers_ccl(std::string_view entry) {
    for (const char* prefix : {"CCL_", "NCCL_", "RANK=", "WORLD_SIZE=", "LOCAL_", "MASTER_",
                               "TORCHELASTIC_", "OMPI_COMM_", "PMI", "MPI_LOCAL", "SLURM_"}) {
      if (entry.starts_with(prefix)) return true;
    }
    return false;
  }

  static std::vector<std::string> environment_with(Environment values) {
    values.emplace("CCL_SOCKET_IFNAME", "lo");
    std::vector<std::string> entries;
    for (char** inherited = environ; *inherited != nullptr; ++inherited) {
      const std::string entry = *inherited;
      if (steers_ccl(entry) || values.contains(entry.substr(0, entry.find('=')))) continue;
      entries.push_back(entry);
    }
    for (const auto& [name, value] : values) entries.emplace_back(name).append("=").append(value);
    return entries;
  }

  static std::vector<char*> pointers_to(std::vector<std::string>& words) {
    std::vector<char*> pointers(words.size() + 1);
    for (std::size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
    return pointers;
  }

  template <class Condition>
  static void poll_until(std::chrono::milliseconds patience, const Condition& condition) {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (!condition() && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds{2});
    }
  }

  bool ended() {
    int raw = 0;
    if (!status_ && ::waitpid(pid_, &raw, WNOHANG) == pid_) {
      status_ = WIFEXITED(raw) ? WEXITSTATUS(raw) : 128 + WTERMSIG(raw);
    }
    return status_.has_value();
  }

  File output_;
  File input_;
  pid_t pid_ = -1;
  std::optional<int> status_;
};

}  // namespace ccl::testing
