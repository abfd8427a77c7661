#include "steps.hpp"

#include <algorithm>
#include <functional>
#include <memory>

#include "size_check.hpp"

namespace ccl_torch {
namespace {

using Parts = std::span<const View>;

/// The most that is staged at a time, for the input and for the output.
constexpr std::size_t chunk_bytes = std::size_t{4} << 20;

bool overlap(std::span<std::byte> a, std::span<std::byte> b) {
  return !a.empty() && !b.empty() && std::less{}(a.data(), b.data() + b.size()) &&
         std::less{}(b.data(), a.data() + a.size());
}

/// Returns the parts' memory, if they follow each other without gaps.
std::optional<std::span<std::byte>> joined(Parts parts) {
  std::span<std::byte> whole;
  for (const View& part : parts) {
    if (part.count() == 0) continue;
    const std::span<std::byte> next = part.memory();
    if (!part.is_contiguous() || (!whole.empty() && whole.data() + whole.size() != next.data()))
      return {};
    whole = {whole.empty() ? next.data() : whole.data(), whole.size() + next.size()};
  }
  return whole;
}

std::vector<std::size_t> counts_of(Parts parts) {
  std::vector<std::size_t> counts(parts.size());
  std::ranges::transform(parts, counts.begin(), &View::count);
  return counts;
}

/// One chunk of each part, side by side.
class Staging {
 public:
  Staging(Parts parts, std::size_t chunk) : parts_{parts}, chunk_{chunk}, counts_(parts.size()) {
    std::size_t bytes = 0;
    for (const View& part : parts) bytes += std::min(chunk, part.count()) * part.element_size();
    memory_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
  }

  /// Returns room for the chunks that begin at `offset`.
  Buffer reserve(std::size_t offset) {
    return {for_each_chunk(offset, [](const View&, std::byte*) {}), counts_};
  }
  Buffer pack(std::size_t offset) { return {for_each_chunk(offset, &View::pack), counts_}; }
  void unpack(std::size_t offset) { for_each_chunk(offset, &View::unpack); }

 private:
  template <class Visit>
  std::span<std::byte> for_each_chunk(std::size_t offset, Visit visit) {
    std::byte* next = memory_.get();
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      const View chunk = parts_[i].slice(offset, chunk_);
      std::invoke(visit, chunk, next);
      counts_[i] = chunk.count();
      next += chunk.bytes();
    }
    return {memory_.get(), next};
  }

  Parts parts_;
  std::size_t chunk_;
  std::vector<std::size_t> counts_;
  std::unique_ptr<std::byte[]> memory_;
};

/// How this rank would run a collective.
struct Plan {
  /// In elements.
  std::size_t chunk = 1;
  std::size_t longest = 0;
  bool staged = false;
  bool needs_size_check = false;
};

/// Returns whether ccl can work on the tensors' own memory.
bool needs_no_staging(const Collective& call, int rank) {
  const auto in = joined(call.in);
  const auto out = joined(call.out);
  if (!in || !out) return false;
  if (!overlap(*in, *out)) return true;
  const auto own = [rank](Parts parts) -> const View& {
    return parts[parts.size() == 1 ? 0 : static_cast<std::size_t>(rank)];
  };
  return call.signature.kind != Kind::all_to_all && own(call.in).is_same_as(own(call.out));
}

Plan plan_of(const Collective& call, const ccl::Communicator<>& comm) {
  const Kind kind = call.signature.kind;
  // In these, a rank does not know the size of every part.
  const bool is_uneven = kind == Kind::gather || kind == Kind::scatter || kind == Kind::all_to_all;
  const bool has_parts = is_uneven || kind == Kind::all_gather || kind == Kind::reduce_scatter;
  const std::size_t parts = has_parts ? static_cast<std::size_t>(comm.size()) : 1;
  Plan plan{.staged = !needs_no_staging(call, comm.rank())};
  std::size_t element_size = 1;
  for (const Parts side : {Parts{call.in}, Parts{call.out}}) {
    for (const View& part : side) {
      plan.longest = std::max(plan.longest, part.count());
      element_size = part.element_size();
    }
  }
  plan.chunk = std::max<std::size_t>(chunk_bytes / (parts * element_size), 1);
  plan.needs_size_check = is_uneven || plan.longest > plan.chunk;
  return plan;
}

/// Replaces with a copy each input that an earlier chunk of the output could overwrite. An output
/// that is exactly an input does no harm, since each chunk is read before it is written.
std::vector<std::unique_ptr<std::byte[]>> copy_overwritten_inputs(Collective& call) {
  std::vector<std::unique_ptr<std::byte[]>> copies;
  for (View& in : call.in) {
    const auto overwrites = [&in](const View& out) {
      return overlap(in.memory(), out.memory()) && !in.is_same_as(out);
    };
    if (std::ranges::none_of(call.out, overwrites)) continue;
    in.pack(copies.emplace_back(std::make_unique_for_overwrite<std::byte[]>(in.bytes())).get());
    in = {copies.back().get(), in.element_size(), in.count()};
  }
  return copies;
}

ccl::Request start_unstaged(SharedCommunicator& shared, const Collective& call) {
  return start(shared, call.signature, {*joined(call.in), counts_of(call.in)},
               {*joined(call.out), counts_of(call.out)});
}

/// A collective of one chunk is the same call whether or not it is staged. For a longer one, either
/// all ranks stage it or none does.
Generator<ccl::Request> run(SharedCommunicator& shared, Collective call, Plan plan) {
  if (plan.needs_size_check) {
    SizeCheck check{plan.longest, plan.staged};
    co_yield check.start(shared);
    plan.longest = check.longest();
    if (plan.longest > plan.chunk) plan.staged = check.staged();
  }
  if (!plan.staged) {
    co_yield start_unstaged(shared, call);
    co_return;
  }
  std::vector<std::unique_ptr<std::byte[]>> copies;
  if (plan.longest > plan.chunk) copies = copy_overwritten_inputs(call);
  Staging in{call.in, plan.chunk};
  Staging out{call.out, plan.chunk};
  for (std::size_t offset = 0; offset == 0 || offset < plan.longest; offset += plan.chunk) {
    co_yield start(shared, call.signature, in.pack(offset), out.reserve(offset));
    out.unpack(offset);
  }
}

Generator<ccl::Request> run(SharedCommunicator& shared, Generator<Collective> collectives) {
  while (Collective* const call = collectives.next()) {
    const Plan plan = plan_of(*call, shared.comm);
    Generator<ccl::Request> requests = run(shared, std::move(*call), plan);
    while (ccl::Request* const request = requests.next()) co_yield std::move(*request);
  }
}

// A message travels as whole chunks and then a shorter one, which may be empty. If the sender's and
// the receiver's tensors differ in size, then so does some chunk, and ccl reports that.

Generator<ccl::Request> run_staged(SharedCommunicator& shared, Endpoint endpoint,
                                   ccl::DataType type, View message, std::size_t chunk) {
  Staging staging{{&message, 1}, chunk};
  for (std::size_t offset = 0; offset <= message.count(); offset += chunk) {
    const Buffer buffer = endpoint.sends ? staging.pack(offset) : staging.reserve(offset);
    const ccl::Request& done = co_yield start(shared, endpoint, type, {&buffer.memory, 1});
    if (endpoint.sends) continue;
    endpoint.peer = done.source();
    staging.unpack(offset);
  }
}

Generator<ccl::Request> run_unstaged(SharedCommunicator& shared, Endpoint endpoint,
                                     ccl::DataType type, View message, std::size_t chunk) {
  std::vector<std::span<std::byte>> chunks;
  for (std::size_t offset = 0; offset <= message.count(); offset += chunk)
    chunks.push_back(message.slice(offset, chunk).memory());
  std::span<const std::span<std::byte>> rest = chunks;
  if (endpoint.peer == ccl::any_source && rest.size() > 1) {
    const ccl::Request& done = co_yield start(shared, endpoint, type, rest.first(1));
    endpoint.peer = done.source();
    rest = rest.subspan(1);
  }
  co_yield start(shared, endpoint, type, rest);
}

}  // namespace

Steps steps_of(SharedCommunicator& shared, Collective collective) {
  const Plan plan = plan_of(collective, shared.comm);
  return {run(shared, std::move(collective), plan), {}, plan.staged || plan.needs_size_check};
}

Steps steps_of(SharedCommunicator& shared, Generator<Collective> collectives) {
  return {run(shared, std::move(collectives)), {}, true};
}

Steps steps_of(SharedCommunicator& shared, Endpoint endpoint, ccl::DataType type, View message) {
  const std::size_t chunk = chunk_bytes / message.element_size();
  const bool staged = !message.is_contiguous();
  const bool exclusive = message.count() >= chunk && (staged || endpoint.peer == ccl::any_source);
  return {(staged ? run_staged : run_unstaged)(shared, endpoint, type, std::move(message), chunk),
          endpoint, exclusive};
}

}  // namespace ccl_torch
