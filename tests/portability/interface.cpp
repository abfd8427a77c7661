// Instantiates the whole host interface, and runs what needs no other process. EVERY_PAIR adds
// each op on each type, which clang-tidy is spared.

#include <array>
#include <atomic>
#include <bit>
#include <ccl/ccl.hpp>
#include <ccl/transport/net_plugin.hpp>
#include <complex>
#include <cstdio>
#include <source_location>
#include <vector>

#if defined(WITH_MPI)
#include <ccl/bootstrap/mpi.hpp>
#endif
#if defined(WITH_VERBS)
#include <ccl/transport/verbs.hpp>
#endif

namespace {

using Comm = ccl::Communicator<>;
using Ints = std::vector<int>;

std::atomic<bool> correct{true};

void expect(bool holds, std::source_location where = std::source_location::current()) {
  if (holds) return;
  std::printf("wrong at line %u\n", where.line());
  correct = false;
}

/// Zero is its own result under every op.
template <class T, class... Ops>
void reduce_zeros(Comm& comm, Ops... ops) {
  const auto reduce = [&]<class Op>(Op op) {
    if constexpr (ccl::reducible<T, Op>) {
      using Bits = std::array<char, sizeof(T)>;
      expect(std::bit_cast<Bits>(comm.all_reduce(T{}, op)) == Bits{});
    }
  };
  (reduce(ops), ...);
}

template <class T>
void reduce_with_each_op(Comm& comm) {
  reduce_zeros<T>(comm, ccl::sum, ccl::prod, ccl::min, ccl::max, ccl::avg, ccl::bit_and,
                  ccl::bit_or, ccl::bit_xor, ccl::logical_and, ccl::logical_or, ccl::scaled_sum(2),
                  ccl::scaled_sum(0.5), [](const T& a, const T&) { return a; });
}

void use_types(Comm& comm) {
#if defined(EVERY_PAIR)
  for (int type = 0; type <= static_cast<int>(ccl::DataType::boolean); ++type) {
    ccl::visit(static_cast<ccl::DataType>(type),
               [&]<class T>(std::type_identity<T>) { reduce_with_each_op<T>(comm); });
  }
  reduce_with_each_op<std::complex<float>>(comm);
  reduce_with_each_op<std::complex<double>>(comm);
#else
  reduce_with_each_op<int>(comm);
#endif
}

/// On two ranks. Each call is made blocking, and then with `ccl::async`.
template <class... How>
void use_operations(Comm& comm, How... how) {
  const int rank = comm.rank();
  const Ints one{rank + 1};
  const Ints two{1, 2};
  const std::array counts{1U, 1U};
  Ints small(1);
  Ints large(2);
  const auto complete = [&](const auto& call) { (void)call(); };

  complete([&] { return comm.all_reduce(one, small, ccl::sum, how...); });
  complete([&] { return comm.all_reduce(small, ccl::sum, how...); });
  expect(small[0] == 6);
  complete([&] { return comm.reduce(one, small, ccl::sum, 0, how...); });
  complete([&] { return comm.broadcast(small, 0, how...); });
  expect(small[0] == 3);
  complete([&] { return comm.broadcast(one, small, 1, how...); });
  complete([&] { return comm.all_gather(small, large, how...); });
  expect(large == Ints{2, 2});
  complete([&] { return comm.gather(one, large, 0, how...); });
  complete([&] { return comm.scatter(large, small, 0, how...); });
  expect(small == one);
  complete([&] { return comm.reduce_scatter(two, small, ccl::sum, how...); });
  complete([&] { return comm.all_gather_v(small, large, counts, how...); });
  expect(large == Ints{2, 4});
  complete([&] { return comm.all_to_all(two, large, how...); });
  complete([&] { return comm.reduce_scatter_v(large, small, counts, ccl::sum, how...); });
  expect(small[0] == 3);
  complete([&] { return comm.all_to_all_v(two, counts, large, counts, how...); });
  expect(large == Ints{rank + 1, rank + 1});
  complete([&] { return rank == 0 ? comm.send(one, 1, how...) : comm.recv(small, 0, how...); });
  expect(rank == 0 || small[0] == 1);
  complete([&] { return comm.barrier(how...); });
}

void use_communicator(Comm& comm) {
  use_types(comm);
  use_operations(comm);
  use_operations(comm, ccl::async);

  Ints values{1};
  const ccl::Registration registration = comm.register_buffer(values);
  ccl::group([&] { comm.all_reduce(values, ccl::sum); });
  ccl::Request request = ccl::group([&] { comm.all_reduce(values, ccl::sum); }, ccl::async);
  request.wait();
  expect(request.test() && values[0] == 4);
  comm.synchronize();
  expect(comm && !comm.describe().empty() && !comm.status());

  Comm alone = comm.split(comm.rank(), 0);
  alone.abort();
  try {
    alone.check();
    expect(false);
  } catch (const ccl::Error& error) {
    expect(error.code() == ccl::Errc::aborted && error.culprit() == 0);
  }
}

template <class Transport>
void use_transport(const ccl::Config& config) {
  ccl::run_local<Transport>(
      2, [](auto& comm) { expect(comm.all_reduce(1, ccl::sum) == 2); }, config);
}

}  // namespace

// These need a launcher or a failure, so they are only compiled.
Comm survivors_of(Comm& comm) { return comm.shrink(); }
#if defined(WITH_MPI)
Comm join_through(MPI_Comm world) { return Comm{ccl::MpiBootstrap{world}}; }
#endif

int main() {
  const ccl::Config config{.timeout = std::chrono::seconds{60}, .socket_ifname = "lo"};
  ccl::run_local(2, use_communicator, config);
  use_transport<ccl::Stack<ccl::Shm, ccl::NetPlugin, ccl::Tcp>>(config);
#if defined(WITH_VERBS)
  use_transport<ccl::RdmaStack>(config);
#endif

  const ccl::UniqueId id = ccl::UniqueId::generate(config);
  expect(Comm{ccl::UniqueId::parse(id.to_string()), 0, 1, config}.size() == 1);
  expect(Comm{ccl::InProcessBootstrap::create(1)[0], config}.size() == 1);
  expect(Comm::from_environment(config).rank() == ccl::local_rank());
  expect(Comm::create_all(std::array{0, 0}, config).size() == 2);
  if (correct) std::puts("correct");
}
