#include <gloo/allreduce.h>
#include <gloo/config.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <system_error>

#include "host_peers.hpp"
#include "rounds.hpp"

namespace bench {
namespace {

/// A temporary folder that rank 0 owns and every rank knows.
class RendezvousFolder {
 public:
  explicit RendezvousFolder(World& world) : owns_{world.place().rank == 0} {
    if (owns_) {
      const std::string pattern = std::filesystem::temp_directory_path() / "ccl-compare-XXXXXX";
      pattern.copy(path_.data(), path_.size() - 1);
      if (::mkdtemp(path_.data()) == nullptr) {
        throw std::system_error{errno, std::generic_category(), "mkdtemp"};
      }
    }
    world.share(std::as_writable_bytes(std::span{path_}));
  }
  RendezvousFolder(const RendezvousFolder&) = delete;
  RendezvousFolder& operator=(const RendezvousFolder&) = delete;
  ~RendezvousFolder() {
    std::error_code ignored;
    if (owns_) std::filesystem::remove_all(path(), ignored);
  }

  [[nodiscard]] std::string path() const { return path_.data(); }

 private:
  bool owns_;
  std::array<char, PATH_MAX> path_{};
};

}  // namespace

HostLibrary join_gloo(World& world) {
  const Position place = world.place();
  if (place.rank == 0) {
    print_fact("gloo", std::to_string(GLOO_VERSION_MAJOR) + "." +
                           std::to_string(GLOO_VERSION_MINOR) + "." +
                           std::to_string(GLOO_VERSION_PATCH));
  }
  gloo::transport::tcp::attr loopback;
  loopback.iface = "lo";
  loopback.ai_family = AF_INET;
  auto device = gloo::transport::tcp::CreateDevice(loopback);
  const auto context = std::make_shared<gloo::rendezvous::Context>(place.rank, place.ranks);
  const RendezvousFolder folder{world};
  gloo::rendezvous::FileStore store{folder.path()};
  context->connectFullMesh(store, device);
  world.barrier();

  return [context](const Task<float>& task, int calls) {
    if (task.kind != Kind::all_reduce) throw std::logic_error{"Gloo is timed only at all_reduce"};
    gloo::AllreduceOptions options{context};
    options.setInput(task.in.data(), task.in.size());
    options.setOutput(task.out.data(), task.out.size());
    options.setReduceFunction([](void* out, const void* a, const void* b, std::size_t count) {
      gloo::sum<float>(out, a, b, count);
    });
    for (int call = 0; call < calls; ++call) gloo::allreduce(options);
  };
}

}  // namespace bench
