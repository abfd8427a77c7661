#pragma once

#include <ccl/ccl.hpp>
#include <cstddef>
#include <span>
#include <stdexcept>

#include "layout.hpp"

// The collective is chosen at run time, so that a type or an op compiles one function, not one for
// each collective. `how` is nothing or a stream.
namespace bench {

using RawSpan = std::span<std::byte>;

template <class T>
std::span<T> view_as(RawSpan bytes) {
  return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
}

struct Call {
  Kind kind;
  RawSpan in;
  RawSpan out;
  std::span<const std::size_t> counts;
  Position place;
};

template <class T, class Comm, class Op, class... How>
void reduce_data(Comm& comm, const Call& call, Op op, How... how) {
  const std::span<T> in = view_as<T>(call.in);
  const std::span<T> out = view_as<T>(call.out);
  switch (call.kind) {
    case Kind::all_reduce:
      return comm.all_reduce(in, out, op, how...);
    case Kind::reduce:
      return comm.reduce(in, out, op, call.place.root, how...);
    case Kind::reduce_scatter:
      return comm.reduce_scatter(in, out, op, how...);
    case Kind::reduce_scatter_v:
      return comm.reduce_scatter_v(in, out, call.counts, op, how...);
    default:
      throw std::logic_error{"this collective takes no op"};
  }
}

template <class T, class Comm, class... How>
void move_data(Comm& comm, const Call& call, How... how) {
  const std::span<T> in = view_as<T>(call.in);
  const std::span<T> out = view_as<T>(call.out);
  switch (call.kind) {
    case Kind::broadcast:
      return comm.broadcast(in, out, call.place.root, how...);
    case Kind::all_gather:
      return comm.all_gather(in, out, how...);
    case Kind::all_to_all:
      return comm.all_to_all(in, out, how...);
    case Kind::gather:
      return comm.gather(in, out, call.place.root, how...);
    case Kind::scatter:
      return comm.scatter(in, out, call.place.root, how...);
    case Kind::all_gather_v:
      return comm.all_gather_v(in, out, call.counts, how...);
    case Kind::all_to_all_v:
      return comm.all_to_all_v(in, call.counts, out, call.counts, how...);
    case Kind::barrier:
      return comm.barrier(how...);
    case Kind::sendrecv:
      return ccl::group([&] {
        comm.send(in, call.place.next(), how...);
        comm.recv(out, call.place.previous(), how...);
      });
    default:
      throw std::logic_error{"this collective needs an op"};
  }
}

}  // namespace bench
