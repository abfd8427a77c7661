// The module ccl_torch._native. It is the only file that includes PyTorch's headers, which take
// long to compile.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <cstdlib>

#include "backend.hpp"
#include "interrupts.hpp"

namespace ccl_torch {
namespace {

/// Lets the ranks meet through an object of rendezvous.py. It is used without the GIL.
class PythonBootstrap {
 public:
  PythonBootstrap(py::handle rendezvous, int rank, int size)
      : rendezvous_{rendezvous}, rank_{rank}, size_{size} {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  ccl::Result<std::vector<ccl::Bytes>> exchange(ccl::ByteView offer, const ccl::Config&) {
    const py::gil_scoped_acquire gil;
    try {
      const py::bytes own{reinterpret_cast<const char*>(offer.data()), offer.size()};
      std::vector<ccl::Bytes> offers;
      for (const py::handle other : rendezvous_.attr("exchange")(own)) {
        const auto text = other.cast<std::string_view>();
        const ccl::ByteView bytes = std::as_bytes(std::span{text});
        offers.emplace_back(bytes.begin(), bytes.end());
      }
      return offers;
    } catch (const std::exception& error) {
      raised_ = std::current_exception();
      return ccl::Error{ccl::Errc::aborted, error.what()};
    }
  }

  /// Throws what `exchange` caught, if anything.
  void rethrow() const {
    if (raised_) std::rethrow_exception(raised_);
  }

 private:
  py::handle rendezvous_;
  int rank_;
  int size_;
  std::exception_ptr raised_;
};

/// The groups to drain at exit. The GIL guards the list, which is never destroyed.
std::vector<std::weak_ptr<Group>>& all_groups() {
  static auto& groups = *new std::vector<std::weak_ptr<Group>>;
  return groups;
}

c10::intrusive_ptr<Backend> create(py::handle rendezvous, int rank, int size,
                                   std::chrono::milliseconds timeout,
                                   const std::vector<std::uint64_t>& global_ranks) {
  PythonBootstrap bootstrap{rendezvous, rank, size};
  std::shared_ptr<Group> group;
  try {
    const py::gil_scoped_release released;
    group = std::make_shared<Group>(
        ccl::Communicator<>{bootstrap, {.timeout = timeout}, std::source_location{}}, timeout,
        global_ranks);
  } catch (const ccl::Error& error) {
    bootstrap.rethrow();
    py::set_error(py::module_::import("torch.distributed").attr("DistBackendError"),
                  c10::str("ccl: ", error.what()).c_str());
    throw py::error_already_set{};
  }
  std::erase_if(all_groups(), [](const auto& other) { return other.expired(); });
  all_groups().push_back(group);
  auto options = c10::make_intrusive<c10d::Backend::Options>("ccl", timeout);
  options->global_ranks_in_group = global_ranks;
  return c10::make_intrusive<Backend>(rank, size, std::move(group), std::move(options));
}

/// Runs after Python has gone. Only here can the status of a `sys.exit` be known.
void drain_at_exit(int status, void* owner) {
  const Group& group = **static_cast<std::shared_ptr<Group>*>(owner);
  if (status != 0 && !group.is_inherited()) group.scheduler().abort();
  group.drain();
}

/// No callback may run once the interpreter is shutting down. The groups stay usable, for the sake
/// of the program's own exit handlers. `exit_follows` says that the process will end by `exit`.
void drain_all(bool abandon_calls, bool exit_follows) {
  // Other threads may make groups while this one waits.
  for (const std::weak_ptr<Group>& entry : std::vector{all_groups()}) {
    const std::shared_ptr<Group> group = entry.lock();
    if (!group || group->is_inherited()) continue;
    if (abandon_calls && group->scheduler().oldest_due()) group->scheduler().abort();
    if (exit_follows && group->postpone_drain()) {
      ::on_exit(&drain_at_exit, new std::shared_ptr<Group>{group});
    } else {
      group->drain();
    }
  }
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> join(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                       int size, const c10d::Backend::Options& options) {
  const py::gil_scoped_acquire gil;
  return py::module_::import("ccl_torch.backend")
      .attr("join")(store, rank, size, options.timeout, options.global_ranks_in_group)
      .cast<c10::intrusive_ptr<Backend>>();
}

}  // namespace ccl_torch

PYBIND11_MODULE(_native, module) {
  using ccl_torch::Backend;
  // With a `device_id`, new_group() calls this on the ranks that stay out, which have nothing to
  // do.
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def("perform_nocolor_split", [](const Backend&, py::handle) {});
  module.def("create", &ccl_torch::create);
  module.def("drain_all", &ccl_torch::drain_all);
  module.def("watch_interrupts", &ccl_torch::Interrupts::watch);
}
