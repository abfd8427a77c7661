#pragma once

#include <string>

#include "../../result.hpp"
#include "../os/file.hpp"
#include "machine_builder.hpp"
#include "xml_reader.hpp"

namespace ccl::inline v1::detail {

/// Reads a file, and checks that it describes a machine.
[[gnu::cold]] inline Result<XmlElement> read_topology_file(
    const std::string& path, std::chrono::milliseconds timeout = default_timeout) {
  std::string contents;
  if (const int cause =
          read_file(path, XmlReader::max_file_bytes + 1, contents, deadline_after(timeout))) {
    const Error error = file_error(cause, text("cannot read the topology file {}", path));
    return invalid_argument("{}", error.what());
  }
  Result<XmlElement> system = XmlReader::read(contents, path);
  if (!system) return system;
  if (const Result<Machine> machine = MachineBuilder::build(*system, path); !machine)
    return machine.error();
  return system;
}

}  // namespace ccl::inline v1::detail
