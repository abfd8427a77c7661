#include <array>
#include <numeric>
#include <thread>

#include "../support/catch.hpp"
#include "../support/environment.hpp"
#include "../support/skip.hpp"
#include "floats.cuh"

using namespace ccl::testing;
using namespace std::chrono_literals;
using ccl::Errc;

namespace {

std::vector<cudaGraphNode_t> nodes_of(const Graph& graph) {
  std::size_t count = 0;
  must(cudaGraphGetNodes(graph.get(), nullptr, &count));
  std::vector<cudaGraphNode_t> nodes(count);
  must(cudaGraphGetNodes(graph.get(), nodes.data(), &count));
  return nodes;
}

std::ptrdiff_t count_kernels(const Graph& graph) {
  return std::ranges::count_if(nodes_of(graph), [](cudaGraphNode_t node) {
    cudaGraphNodeType type{};
    must(cudaGraphNodeGetType(node, &type));
    return type == cudaGraphNodeTypeKernel;
  });
}

TEST_CASE("a graph has two event nodes for all its collectives, or none without graph mixing") {
  CCL_NEEDS_GPU();
  const Workbench bench{1024};
  const bool mixing = GENERATE(true, false);
  auto comm = GpuCommunicator::from_environment({.graph_mixing_support = mixing});
  const Graph graph = bench.capture([&] {
    for (int call = 0; call < 3; ++call) comm.barrier(bench.stream());
  });
  CHECK(nodes_of(graph).size() == (mixing ? 5 : 3));
}

TEST_CASE("a literal 0 and nullptr are the default stream") {
  CCL_NEEDS_GPU();
  const Workbench bench{1024};
  auto comm = GpuCommunicator::from_environment();
  const std::span<float> in = filled(bench, small, 3);
  const std::span<float> out = filled(bench, small, 0, small);
  // NOLINTBEGIN(modernize-use-nullptr)
  comm.all_reduce(in, ccl::sum, 0);
  comm.all_gather_v(in, out, std::array{small}, 0);
  comm.broadcast(out, 0, 0);
  comm.barrier(nullptr);
  comm.barrier(0);
  // NOLINTEND(modernize-use-nullptr)
  comm.synchronize();
  CHECK_NOTHROW(expect_all(bench, out, 3));
}

TEST_CASE("a call with a stream takes pinned host memory") {
  CCL_NEEDS_GPU();
  void* memory = nullptr;
  must(cudaMallocHost(&memory, 2 * large * sizeof(float)));
  const Owned<void, &cudaFreeHost> pinned{memory};
  REQUIRE_NOTHROW(run_on_gpus(2, 16, [&](GpuCommunicator& comm, const Workbench& bench) {
    for (const std::size_t count : {+small, +large}) {
      const std::span data{static_cast<float*>(memory) + (comm.rank() == 0 ? 0 : large), count};
      std::ranges::fill(data, 1.0F);
      comm.all_reduce(data, ccl::sum, bench.stream());
      comm.synchronize();
      expect(std::ranges::count(data, 2.0F) == std::ssize(data), "the sum");
    }
  }));
}

}  // namespace

TEST_CASE("a graph captured as the very first call replays, mixed with plain calls") {
  CCL_NEEDS_GPU();
  const std::size_t count = GENERATE(+small, +medium, +large);
  REQUIRE_NOTHROW(run_on_gpus(4, room, [&](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> data = filled(bench, count, 1);
    const Graph graph = bench.capture([&] { comm.all_reduce(data, ccl::sum, bench.stream()); });
    expect(count_kernels(graph) == 1, "one kernel for one call");
    const Replay replay = bench.instantiate(graph);
    comm.barrier();
    for (int turn = 0; turn < 3; ++turn) {
      bench.launch(replay);
      bench.launch(replay);
      comm.all_reduce(data, ccl::sum, bench.stream());
    }
    expect_all(bench, data, 1 << 18);
    comm.check();
    comm.barrier();
  }));
}

TEST_CASE("a graph may outlive its communicator") {
  CCL_NEEDS_GPU();
  const Workbench bench{1024};
  auto comm = GpuCommunicator::from_environment();
  const std::span<float> data = filled(bench, small, 3);
  const Replay replay =
      bench.instantiate(bench.capture([&] { comm.all_reduce(data, ccl::sum, bench.stream()); }));
  comm = {};
  bench.launch(replay);
  REQUIRE_NOTHROW(expect_all(bench, data, 3));
}

TEST_CASE("calls on different streams run in the order in which they were made") {
  CCL_NEEDS_GPU();
  const std::vector<Workbench> others = make_benches(3, 16);
  REQUIRE_NOTHROW(run_on_gpus(3, room, [&](GpuCommunicator& comm, const Workbench& bench) {
    const Workbench& other = others[static_cast<std::size_t>(comm.rank())];
    const std::span<float> data = filled(bench, large, 1);
    for (int turn = 0; turn < 4; ++turn) {
      comm.all_reduce(data, ccl::sum, other.stream());
      comm.all_reduce(data, ccl::sum, bench.stream());
    }
    expect_all(bench, data, 6561);
    comm.check();
  }));
}

TEST_CASE("a group of many small device calls is one launch") {
  CCL_NEEDS_GPU();
  REQUIRE_NOTHROW(run_on_gpus(4, room, [&](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> data = filled(bench, 200 * 199 / 2 * 3, comm.rank());
    const Graph graph = bench.capture([&] {
      ccl::group([&] {
        for (std::size_t i = 0; i < 200; ++i) {
          comm.all_reduce(data.subspan(i * (i - 1) / 2 * 3, i * 3), ccl::sum, bench.stream());
        }
      });
    });
    expect(count_kernels(graph) == 1, "one kernel for the group");
    const Replay replay = bench.instantiate(graph);
    comm.barrier();
    bench.launch(replay);
    expect_all(bench, data, 6);
    comm.check();
    comm.barrier();
  }));
}

TEST_CASE("a group may hold more transfers than one launch") {
  CCL_NEEDS_GPU();
  REQUIRE_NOTHROW(run_on_gpus(2, room, [&](GpuCommunicator& comm, const Workbench& bench) {
    constexpr std::size_t messages = 400;
    const std::span<float> out = filled(bench, messages * 10, -1);
    const std::span<float> in = filled(bench, messages * 10, comm.rank(), out.size());
    const int peer = 1 - comm.rank();
    ccl::group([&] {
      for (std::size_t i = 0; i < messages; ++i)
        comm.send(in.subspan(i * 10, 10), peer, bench.stream());
      for (std::size_t i = 0; i < messages; ++i)
        comm.recv(out.subspan(i * 10, 10), peer, bench.stream());
    });
    expect_all(bench, out, peer);
    comm.check();
  }));
}

TEST_CASE("an all-to-all in place overwrites nothing that it has yet to send") {
  CCL_NEEDS_GPU();
  // The parts take one round, and then several.
  const std::size_t count = GENERATE(as<std::size_t>{}, 40'000, 150'000);
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    for (int call = 0; call < 16; ++call) {
      const std::span<float> both = filled(bench, 2 * count, 2 * call + comm.rank());
      comm.all_to_all(std::span<const float>{both}, both, bench.stream());
      expect_all(bench, both.first(count), 2 * call);
      expect_all(bench, both.last(count), 2 * call + 1);
    }
  };
  const ccl::Config config{.max_ctas = 1, .device_chunk_size = 256 << 10};
  REQUIRE_NOTHROW(run_on_gpus(2, room, body, config));
}

TEST_CASE("a group sends to and receives from every rank at once") {
  CCL_NEEDS_GPU();
  const int ranks = GENERATE(3, 8);
  const std::size_t count = GENERATE(+small, 3 * medium);
  REQUIRE_NOTHROW(run_on_gpus(ranks, room, [&](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> out = filled(bench, count * static_cast<std::size_t>(ranks), -1);
    const std::span<float> in = filled(bench, count, comm.rank(), out.size());
    const auto part = [&](int peer) {
      return out.subspan(count * static_cast<std::size_t>(peer), count);
    };
    ccl::group([&] {
      for (int peer = 0; peer < ranks; ++peer) {
        comm.send(in, peer, bench.stream());
        comm.recv(part(peer), peer, bench.stream());
      }
    });
    for (int peer = 0; peer < ranks; ++peer) expect_all(bench, part(peer), peer);
    comm.check();
  }));
}

TEST_CASE("a rank with many long transfers has fewer blocks for each than its peers have") {
  CCL_NEEDS_GPU();
  const int ranks = GENERATE(4, 8);
  constexpr std::size_t count = is_emulated ? 40'001 : 700'001;
  const std::size_t bytes = 9 * count * sizeof(int);
  REQUIRE_NOTHROW(run_on_gpus(ranks, bytes, [&](GpuCommunicator& comm, const Workbench& bench) {
    const auto message_of = [](int rank) {
      std::vector<int> message(count);
      std::iota(message.begin(), message.end(), rank << 24);
      return message;
    };
    const auto inbox = [&](int peer) {
      return bench.span<int>(count, count * static_cast<std::size_t>(peer + 1));
    };
    const std::span<int> in = bench.upload(message_of(comm.rank()));
    const int first = comm.rank() == 0 ? 1 : 0;
    const int end = comm.rank() == 0 ? ranks : 1;
    comm.barrier();
    ccl::group([&] {
      for (int peer = first; peer < end; ++peer) {
        comm.send(in, peer, bench.stream());
        comm.recv(inbox(peer), peer, bench.stream());
      }
    });
    for (int peer = first; peer < end; ++peer)
      expect(bench.download(inbox(peer)) == message_of(peer), "the peer's message");
    comm.check();
  }));
}

TEST_CASE("a pending device transfer does not hold up collectives") {
  CCL_NEEDS_GPU();
  const std::vector<Workbench> others = make_benches(2, room);
  REQUIRE_NOTHROW(run_on_gpus(2, room, [&](GpuCommunicator& comm, const Workbench& bench) {
    const Workbench& other = others[static_cast<std::size_t>(comm.rank())];
    const std::span<float> message = filled(other, large, 7 - comm.rank());
    const std::span<float> data = filled(bench, small, 1);
    if (comm.rank() == 0) comm.send(message, 1, other.stream());
    comm.all_reduce(data, ccl::sum, bench.stream());
    bench.wait();
    if (comm.rank() == 1) comm.recv(message, 0, other.stream());
    expect_all(other, message, 7);
    expect_all(bench, data, 2);
    comm.check();
  }));
}

TEST_CASE("long transfers that wait leave room on a shared GPU for a large collective") {
  CCL_NEEDS_GPU();
  const std::vector<Workbench> others = make_benches(4, room);
  REQUIRE_NOTHROW(run_on_gpus(4, room, [&](GpuCommunicator& comm, const Workbench& bench) {
    const Workbench& other = others[static_cast<std::size_t>(comm.rank())];
    const std::span<float> heard = filled(other, large, -1);
    const std::span<float> data = filled(bench, large, 1);
    comm.recv(heard, (comm.rank() + 3) % 4, other.stream());
    comm.barrier();
    // The others' blocks are then in place before the last rank's.
    if (comm.rank() == 3) std::this_thread::sleep_for(20ms);
    comm.all_reduce(data, ccl::sum, bench.stream());
    comm.send(data, (comm.rank() + 1) % 4, bench.stream());
    expect_all(other, heard, 4);
    comm.check();
  }));
}

TEST_CASE("one thread creates, splits and drives all ranks") {
  CCL_NEEDS_GPU();
  const std::array benches{Workbench{room}, Workbench{room}, Workbench{room}, Workbench{room}};
  auto comms = GpuCommunicator::create_all({0, 0, 0, 0}, patient());
  std::vector<GpuCommunicator> halves(4);
  std::vector<ccl::Registration> registrations(4);
  std::vector<std::span<float>> data;
  ccl::group([&] {
    for (std::size_t r = 0; r < 4; ++r) {
      data.push_back(filled(benches[r], large, comms[r].rank()));
      halves[r] = comms[r].split(comms[r].rank() % 2, 0);
      registrations[r] = comms[r].register_buffer(data[r]);
    }
  });
  const bool one_stream = GENERATE(false, true);
  for (auto* ranks : {&halves, &comms}) {
    ccl::group([&] {
      for (std::size_t r = 0; r < 4; ++r) {
        (*ranks)[r].all_reduce(data[r], ccl::sum, benches[one_stream ? 0 : r].stream());
      }
    });
  }
  for (std::size_t r = 0; r < 4; ++r) {
    CHECK_NOTHROW(expect_all(benches[r], data[r], 12));
    CHECK_NOTHROW(comms[r].check());
  }
}

TEST_CASE("a CUDA stack takes host buffers too, but no buffer in the wrong memory") {
  CCL_NEEDS_GPU();
  REQUIRE_NOTHROW(run_on_gpus(2, room, [&](GpuCommunicator& comm, const Workbench& bench) {
    std::vector<float> host(small, 1);
    const std::span<float> device = filled(bench, small, 1);
    const auto refuses = [&](std::string_view words, const auto& call) {
      expect_error(error_of(comm, bench, call), Errc::invalid_argument, words);
    };
    refuses("on the host", [&] { comm.all_reduce(host, ccl::sum, bench.stream()); });
    refuses("needs a stream", [&] { comm.all_reduce(device, ccl::sum); });
    refuses("overlap",
            [&] { comm.all_reduce(device.first(3), device.last(3), ccl::sum, bench.stream()); });
    comm.all_reduce(host, ccl::sum);
    comm.all_reduce(device, ccl::sum, bench.stream());
    expect(host == std::vector<float>(small, 2), "the host's sum");
    expect_all(bench, device, 2);
  }));
}

TEST_CASE("a buffer on another device is refused") {
  CCL_NEEDS_GPU();
  const std::vector<Workbench> benches = make_benches(2, 1024);
  int devices = 0;
  must(cudaGetDeviceCount(&devices));
  if (devices < 2) CCL_SKIP("there is only one GPU");
  auto comm = GpuCommunicator::from_environment();
  const auto call = [&] {
    comm.all_reduce(benches[1].span<float>(small), ccl::sum, benches[0].stream());
  };
  CHECK_NOTHROW(
      expect_error(error_of(comm, benches[0], call), Errc::invalid_argument, "is on device 1"));
}

TEST_CASE("a split whose ranks share a GPU is not told that the job leaves another idle") {
  CCL_NEEDS_GPU();
  int devices = 0;
  must(cudaGetDeviceCount(&devices));
  if (devices < 2) CCL_SKIP("there is only one GPU");
  const TemporaryDirectory folder;
  const auto body = [&](GpuCommunicator& comm, const Workbench& /*bench*/) {
    expect(comm.split(comm.rank() % devices, 0).size() == 2, "two ranks on each GPU");
  };
  const ccl::Config config{.debug = ccl::LogLevel::warn, .debug_file = folder.path("log")};
  REQUIRE_NOTHROW(run_on_gpus(2 * devices, 1024, body, config));
  CHECK(folder.read("log").find("none uses device") == std::string::npos);
}

TEST_CASE("two communicators on two streams may be called and destroyed in any order") {
  CCL_NEEDS_GPU();
  const std::size_t count = GENERATE(+small, +large);
  const std::vector<Workbench> others = make_benches(3, room);
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    const auto own = static_cast<std::size_t>(comm.rank());
    const std::array benches{&bench, &others[own]};
    std::array comms{comm.split(0, 0), comm.split(0, 0)};
    const std::array data{filled(bench, count, 1), filled(others[own], count, 2)};
    comm.barrier();
    for (const std::size_t i : {own % 2, 1 - own % 2})
      comms[i].all_reduce(data[i], ccl::sum, benches[i]->stream());
    for (const std::size_t i : {own % 2, 1 - own % 2}) {
      expect_all(*benches[i], data[i], 3 + 3 * static_cast<int>(i));
      comms[i].check();
      comms[i] = {};
    }
  };
  REQUIRE_NOTHROW(run_on_gpus(3, room, body, {.max_ctas = 8}));
}

TEST_CASE("CudaP2p alone is a transport, and says why when it cannot join two ranks") {
  CCL_NEEDS_GPU();
  const auto sum = [](auto& comm) { expect(comm.all_reduce(1, ccl::sum) == 2, "the sum"); };
  CHECK_NOTHROW(ccl::run_local<ccl::CudaP2p>(2, sum));
  CHECK_THROWS_AS(ccl::run_local<ccl::CudaP2p>(2, sum, {.p2p_disable = true}), ccl::Error);
}

TEST_CASE("a rank may leave while its last kernel still runs") {
  CCL_NEEDS_GPU();
  REQUIRE_NOTHROW(run_on_gpus(
      3, room,
      [&](GpuCommunicator& comm, const Workbench& bench) {
        const std::span<float> data = filled(bench, large, 1);
        if (comm.rank() == 2) std::this_thread::sleep_for(50ms);
        comm.all_reduce(data, ccl::sum, bench.stream());
        if (comm.rank() == 0) return;
        expect_all(bench, data, 3);
        comm.check();
      },
      {}, GENERATE(1, 2)));
}

TEST_CASE("making and destroying a communicator does not wait for another's kernels") {
  CCL_NEEDS_GPU();
  REQUIRE_NOTHROW(run_on_gpus(2, room, [&](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> data = filled(bench, small, 1);
    if (comm.rank() == 0) comm.all_reduce(data, ccl::sum, bench.stream());
    comm.barrier();
    expect(comm.split(0, 0).size() == 2, "a child of both ranks");
    comm.barrier();
    if (comm.rank() == 1) comm.all_reduce(data, ccl::sum, bench.stream());
    bench.wait();
    comm.check();
    expect_all(bench, data, 2);
  }));
}

TEST_CASE("communicators leave no device memory behind") {
  CCL_NEEDS_GPU();
  const auto free_memory_after = [](int turns) {
    for (int turn = 0; turn < turns; ++turn) ccl::run_local<ccl::CudaStack>(2, [](auto&) {});
    std::size_t free = 0;
    std::size_t total = 0;
    must(cudaMemGetInfo(&free, &total));
    return free;
  };
  const std::size_t before = free_memory_after(1);
  CHECK(free_memory_after(10) >= before);
}
