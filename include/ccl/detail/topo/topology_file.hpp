#pragma once

#include <cerrno>
#include <cstdio>
#include <string>

#include "../../result.hpp"
#include "../util/stream.hpp"
#include "machine_builder.hpp"
#include "xml_reader.hpp"

namespace ccl::inline v1::detail {

/// Reads a file, and checks that it describes a machine.
[[gnu::cold]] inline Result<XmlElement> read_topology_file(
    const std::string& path, std::chrono::milliseconds timeout = default_timeout) {
  std::string contents;
  if (const int cause =
          read_file_start(path, XmlReader::largest_file + 1, contents, deadline_after(timeout))) {
    return invalid_argument("{}",
                            file_error(cause, "cannot read the topology file {}", path).what());
  }
  Result<XmlElement> system = XmlReader::read(contents, path);
  if (!system) return system;
  if (const Result<Machine> machine = MachineBuilder::build(*system, path); !machine)
    return machine.error();
  return system;
}

[[gnu::cold]] inline MaybeError write_file(const std::string& path, const std::string& contents,
                                           std::chrono::milliseconds timeout = default_timeout) {
  const Clock::time_point deadline = deadline_after(timeout);
  const OwnedFile file = open_for_writing(path, O_TRUNC, deadline);
  const int cause = file ? write_all(::fileno(file.get()), contents, deadline) : errno;
  if (cause == 0) return {};
  return invalid_argument("{}", file_error(cause, "cannot write {}", path).what());
}

}  // namespace ccl::inline v1::detail
