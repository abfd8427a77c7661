// This file is compiled once for each MPI. MPI's default error handler ends the job, so no return
// code is checked.

#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "host_peers.hpp"

namespace bench {
namespace {

void exchange_async(const Task<float>& task) {
  std::array<MPI_Request, 2> requests{};
  MPI_Irecv(task.out.data(), static_cast<int>(task.out.size()), MPI_FLOAT, task.place.previous(), 0,
            MPI_COMM_WORLD, &requests[0]);
  MPI_Isend(task.in.data(), static_cast<int>(task.in.size()), MPI_FLOAT, task.place.next(), 0,
            MPI_COMM_WORLD, &requests[1]);
  MPI_Waitall(2, requests.data(), MPI_STATUSES_IGNORE);
}

/// `parts` has the size of `out` for each rank.
void call_mpi(const Task<float>& task, const std::vector<int>& parts) {
  const float* in = task.in.data();
  float* out = task.out.data();
  const auto in_count = static_cast<int>(task.in.size());
  const auto out_count = static_cast<int>(task.out.size());
  const Position& place = task.place;
  switch (task.kind) {
    case Kind::all_reduce:
      MPI_Allreduce(in, out, in_count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      return;
    case Kind::reduce:
      MPI_Reduce(in, out, in_count, MPI_FLOAT, MPI_SUM, place.root, MPI_COMM_WORLD);
      return;
    case Kind::broadcast:
      MPI_Bcast(out, out_count, MPI_FLOAT, place.root, MPI_COMM_WORLD);
      return;
    case Kind::all_gather:
      MPI_Allgather(in, in_count, MPI_FLOAT, out, in_count, MPI_FLOAT, MPI_COMM_WORLD);
      return;
    case Kind::reduce_scatter:
      // Open MPI is several times slower at MPI_Reduce_scatter_block.
      MPI_Reduce_scatter(in, out, parts.data(), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      return;
    case Kind::all_to_all:
      MPI_Alltoall(in, in_count / place.ranks, MPI_FLOAT, out, in_count / place.ranks, MPI_FLOAT,
                   MPI_COMM_WORLD);
      return;
    case Kind::gather:
      MPI_Gather(in, in_count, MPI_FLOAT, out, in_count, MPI_FLOAT, place.root, MPI_COMM_WORLD);
      return;
    case Kind::scatter:
      MPI_Scatter(in, out_count, MPI_FLOAT, out, out_count, MPI_FLOAT, place.root, MPI_COMM_WORLD);
      return;
    case Kind::sendrecv:
      MPI_Sendrecv(in, in_count, MPI_FLOAT, place.next(), 0, out, out_count, MPI_FLOAT,
                   place.previous(), 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      return;
    case Kind::barrier:
      MPI_Barrier(MPI_COMM_WORLD);
      return;
    default:
      throw std::logic_error{"this collective is not compared with MPI"};
  }
}

class MpiWorld final : public World {
 public:
  MpiWorld() {
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &place_.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &place_.ranks);
  }
  MpiWorld(const MpiWorld&) = delete;
  MpiWorld& operator=(const MpiWorld&) = delete;
  ~MpiWorld() override {
    if (window_ != MPI_WIN_NULL) MPI_Win_free(&window_);
    MPI_Finalize();
  }

  [[nodiscard]] Position place() const override { return place_; }

  [[nodiscard]] std::string version() const override {
    std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
    int length = 0;
    MPI_Get_library_version(text.data(), &length);
    const std::string whole = text.data();
    const std::size_t start = std::min(whole.find_first_of("0123456789"), whole.size());
    return whole.substr(start, whole.find_first_of(", \t\n", start) - start);
  }

  void barrier() override { MPI_Barrier(MPI_COMM_WORLD); }

  void share(std::span<std::byte> bytes) override {
    MPI_Bcast(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, 0, MPI_COMM_WORLD);
  }

  double largest(double own) override {
    MPI_Allreduce(MPI_IN_PLACE, &own, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return own;
  }

  void* shared_line() override {
    constexpr std::size_t line = 128;
    void* memory = nullptr;
    MPI_Aint bytes = place_.rank == 0 ? 2 * line : 0;
    int unit = 1;
    MPI_Win_allocate_shared(bytes, unit, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &window_);
    MPI_Win_shared_query(window_, 0, &bytes, &unit, &memory);
    auto room = static_cast<std::size_t>(bytes);
    std::align(line, line, memory, room);
    if (place_.rank == 0) std::memset(memory, 0, line);
    barrier();
    return memory;
  }

  void run(const Task<float>& task, int calls) override {
    const std::vector<int> parts(static_cast<std::size_t>(place_.ranks),
                                 static_cast<int>(task.out.size()));
    for (int call = 0; call < calls; ++call)
      task.async ? exchange_async(task) : call_mpi(task, parts);
  }

 private:
  Position place_{};
  MPI_Win window_ = MPI_WIN_NULL;
};

}  // namespace

std::unique_ptr<World> start_mpi() { return std::make_unique<MpiWorld>(); }

}  // namespace bench
