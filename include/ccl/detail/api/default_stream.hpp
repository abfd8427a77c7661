#pragma once

#include <utility>

#include "typing.hpp"

namespace ccl::inline v1::detail {

/// What a literal 0 converts to, and no other integer. `{}` does not, since it means blocking.
struct DefaultStream {
  DefaultStream(std::nullptr_t /*zero*/) {}
};

/// The forms of a communicator's operations that take 0 for CUDA's default stream. A template would
/// deduce `int` from it, and so take a root or a peer in the wrong place for a stream.
template <class Communicator>
class DefaultStreamCalls {
  using Where = std::source_location;

 public:
  template <Range In, Range Out, class Op>
  void all_reduce(In&& in, Out&& out, Op op, DefaultStream /*zero*/,
                  Where where = Where::current()) {
    self().all_reduce(std::forward<In>(in), std::forward<Out>(out), op, Stream{}, where);
  }

  template <Range InOut, class Op>
    requires(!Range<Op>)
  void all_reduce(InOut&& inout, Op op, DefaultStream /*zero*/, Where where = Where::current()) {
    self().all_reduce(std::forward<InOut>(inout), op, Stream{}, where);
  }

  template <Range In, Range Out, class Op>
  void reduce(In&& in, Out&& out, Op op, int root, DefaultStream /*zero*/,
              Where where = Where::current()) {
    self().reduce(std::forward<In>(in), std::forward<Out>(out), op, root, Stream{}, where);
  }

  template <Range In, Range Out>
  void broadcast(In&& in, Out&& out, int root, DefaultStream /*zero*/,
                 Where where = Where::current()) {
    self().broadcast(std::forward<In>(in), std::forward<Out>(out), root, Stream{}, where);
  }

  template <Range InOut>
  void broadcast(InOut&& inout, int root, DefaultStream /*zero*/, Where where = Where::current()) {
    self().broadcast(std::forward<InOut>(inout), root, Stream{}, where);
  }

  template <Range In, Range Out>
  void all_gather(In&& in, Out&& out, DefaultStream /*zero*/, Where where = Where::current()) {
    self().all_gather(std::forward<In>(in), std::forward<Out>(out), Stream{}, where);
  }

  template <Range In, Range Out>
  void gather(In&& in, Out&& out, int root, DefaultStream /*zero*/,
              Where where = Where::current()) {
    self().gather(std::forward<In>(in), std::forward<Out>(out), root, Stream{}, where);
  }

  template <Range In, Range Out, class Op>
  void reduce_scatter(In&& in, Out&& out, Op op, DefaultStream /*zero*/,
                      Where where = Where::current()) {
    self().reduce_scatter(std::forward<In>(in), std::forward<Out>(out), op, Stream{}, where);
  }

  template <Range In, Range Out>
  void scatter(In&& in, Out&& out, int root, DefaultStream /*zero*/,
               Where where = Where::current()) {
    self().scatter(std::forward<In>(in), std::forward<Out>(out), root, Stream{}, where);
  }

  template <Range In, Range Out>
  void all_to_all(In&& in, Out&& out, DefaultStream /*zero*/, Where where = Where::current()) {
    self().all_to_all(std::forward<In>(in), std::forward<Out>(out), Stream{}, where);
  }

  template <Range In, Range Out, CountRange Counts>
  void all_gather_v(In&& in, Out&& out, Counts&& counts, DefaultStream /*zero*/,
                    Where where = Where::current()) {
    self().all_gather_v(std::forward<In>(in), std::forward<Out>(out), std::forward<Counts>(counts),
                        Stream{}, where);
  }

  template <Range In, Range Out, CountRange Counts, class Op>
  void reduce_scatter_v(In&& in, Out&& out, Counts&& counts, Op op, DefaultStream /*zero*/,
                        Where where = Where::current()) {
    self().reduce_scatter_v(std::forward<In>(in), std::forward<Out>(out),
                            std::forward<Counts>(counts), op, Stream{}, where);
  }

  template <Range In, Range Out, CountRange Counts = BracedCounts>
  void gather_v(In&& in, Out&& out, Counts&& counts, int root, DefaultStream /*zero*/,
                Where where = Where::current()) {
    self().gather_v(std::forward<In>(in), std::forward<Out>(out), std::forward<Counts>(counts),
                    root, Stream{}, where);
  }

  template <Range In, Range Out, CountRange Counts = BracedCounts>
  void scatter_v(In&& in, Out&& out, Counts&& counts, int root, DefaultStream /*zero*/,
                 Where where = Where::current()) {
    self().scatter_v(std::forward<In>(in), std::forward<Out>(out), std::forward<Counts>(counts),
                     root, Stream{}, where);
  }

  template <Range In, CountRange InCounts, Range Out, CountRange OutCounts>
  void all_to_all_v(In&& in, InCounts&& in_counts, Out&& out, OutCounts&& out_counts,
                    DefaultStream /*zero*/, Where where = Where::current()) {
    self().all_to_all_v(std::forward<In>(in), std::forward<InCounts>(in_counts),
                        std::forward<Out>(out), std::forward<OutCounts>(out_counts), Stream{},
                        where);
  }

  template <Range In>
  void send(In&& in, int peer, DefaultStream /*zero*/, Where where = Where::current()) {
    self().send(std::forward<In>(in), peer, Stream{}, where);
  }

  template <Range Out>
  void recv(Out&& out, int peer, DefaultStream /*zero*/, Where where = Where::current()) {
    self().recv(std::forward<Out>(out), peer, Stream{}, where);
  }

  template <class Self = Communicator>
  void barrier(DefaultStream /*zero*/, Where where = Where::current()) {
    static_cast<Self&>(*this).barrier(Stream{}, where);
  }

 private:
  friend Communicator;
  DefaultStreamCalls() = default;

  Communicator& self() { return static_cast<Communicator&>(*this); }
};

}  // namespace ccl::inline v1::detail
