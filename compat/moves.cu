#include <tuple>

#include "operation.hpp"

// Data moves as bytes, so that ranks may give the same data different types.
void compat::issue_move(const Operation& operation) {
  Communicator& comm = *operation.comm;
  const auto& [in, out, root, stream] =
      std::tie(operation.in, operation.out, operation.root, operation.stream);
  switch (operation.kind) {
    case Kind::broadcast:
      return comm.broadcast(in, out, root, stream, no_location);
    case Kind::all_gather:
      return comm.all_gather(in, out, stream, no_location);
    case Kind::all_to_all:
      return comm.all_to_all(in, out, stream, no_location);
    case Kind::gather:
      return comm.gather(in, out, root, stream, no_location);
    case Kind::scatter:
      return comm.scatter(in, out, root, stream, no_location);
    case Kind::send:
      return comm.send(in, root, stream, no_location);
    default:
      return comm.recv(out, root, stream, no_location);
  }
}
