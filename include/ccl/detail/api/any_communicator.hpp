#pragma once

#include "../../registration.hpp"
#include "../../request.hpp"
#include "../../tag.hpp"
#include "../../window.hpp"
#include "any_bootstrap.hpp"
#include "any_transport.hpp"
#include "arguments.hpp"

namespace ccl::inline v1::detail {

struct Core;

struct CoreDeleter {
  void operator()(Core* core) const;
};

/// The state of a communicator. It is null until a `split` or `shrink` inside a group has run.
using CoreSlot = std::unique_ptr<Core, CoreDeleter>;
using CoreHandle = std::shared_ptr<CoreSlot>;

/// A communicator without a type: the whole interface between the templates that a user's file
/// instantiates and the runtime. impl/communicator.hpp defines it, and `Communicator` documents the
/// members. Errors reach the user from here, through `raise`.
struct AnyCommunicator {
  using Where = std::source_location;

  /// After an error that does not throw, these return an empty communicator, or none.
  static AnyCommunicator join(const AnyBootstrap& bootstrap, const Config& config,
                              TransportFactory transport, const Where& where);
  static AnyCommunicator from_environment(const Config& config, TransportFactory transport,
                                          const Where& where);
  /// `id` is null for the job at CCL_COMM_ID.
  static AnyCommunicator join_running(const UniqueId* id, const Config& config,
                                      TransportFactory transport, const Where& where);
  static std::vector<AnyCommunicator> create_all(const std::vector<int>& devices,
                                                 const Config& config, TransportFactory transport,
                                                 const Where& where);
  static void run_local(int size, const Config& config, TransportFactory transport,
                        const Function<void(AnyCommunicator&)>& body, const Where& where);

  [[nodiscard]] Core* core() const noexcept { return handle ? handle->get() : nullptr; }
  [[nodiscard]] int rank() const noexcept;
  [[nodiscard]] int size() const noexcept;
  [[nodiscard]] std::string describe() const;

  /// Each runs the call, or adds it to the group that is open on this thread.
  void run(Arguments& given, const AnyReduction& reduction, const Reducer& reducer) const;
  void run(Arguments& given, const AnyReduction& reduction, const DeviceArguments& device) const;
  [[nodiscard]] Request start(Arguments& given, const AnyReduction& reduction,
                              const Reducer& reducer) const;
  void run_norm(Arguments& given, Buffer residual, Buffer weight, float epsilon,
                const DeviceArguments& device) const;
  /// Sends and receives on host memory come here, so that other programs do not contain their code.
  void transfer(Arguments& given) const;
  [[nodiscard]] Request start_transfer(Arguments& given) const;
  [[nodiscard]] MessageInfo probe(int peer, Tag tag, const Where& where) const;
  /// Raises an error and returns false inside a group, where no call can return a value.
  [[nodiscard]] bool can_return_value(const Where& where) const;

  [[nodiscard]] AnyCommunicator split(int color, int key, const Where& where) const;
  [[nodiscard]] AnyCommunicator shrink(const std::vector<int>& excluded, const Where& where) const;
  [[nodiscard]] UniqueId invite(const Where& where) const;
  [[nodiscard]] int waiting(const Where& where) const;
  [[nodiscard]] AnyCommunicator grow(const Where& where) const;
  [[nodiscard]] Registration register_buffer(Buffer buffer, std::size_t element_size,
                                             const Where& where) const;
  /// The buffer is the input of `given`.
  [[nodiscard]] std::shared_ptr<const WindowHandle> register_window(const Arguments& given) const;

  void abort() const noexcept;
  void synchronize(const Where& where) const;
  void check(const Where& where) const;
  [[nodiscard]] std::optional<Errc> status() const noexcept;
  void set_timeout(std::chrono::milliseconds timeout, const Where& where) const;
  [[nodiscard]] std::optional<Error> diagnose() const;

  CoreHandle handle;
};

}  // namespace ccl::inline v1::detail
