#pragma once

#include <cerrno>
#include <cstdio>
#include <string>

#include "../../result.hpp"
#include "../base/stream.hpp"
#include "machine_builder.hpp"
#include "xml_reader.hpp"

namespace ccl::inline v1::detail {

/// Reads a file, and checks that it describes a machine.
[[gnu::cold]] inline Result<XmlElement> read_topology_file(const std::string& path) {
  std::string contents;
  if (const int cause = read_file_start(path, XmlReader::largest_file + 1, contents)) {
    return invalid_argument(system_error(cause, "cannot read the topology file ", path).what());
  }
  Result<XmlElement> system = XmlReader::read(contents, path);
  if (!system) return system;
  if (const Result<Machine> machine = MachineBuilder::build(*system, path); !machine)
    return machine.error();
  return system;
}

[[gnu::cold]] inline MaybeError write_file(const std::string& path, const std::string& contents) {
  const OwnedFile file{std::fopen(path.c_str(), "we")};
  if (file && std::fwrite(contents.data(), 1, contents.size(), file.get()) == contents.size() &&
      std::fflush(file.get()) == 0) {
    return {};
  }
  return invalid_argument(system_error(errno, "cannot write ", path).what());
}

}  // namespace ccl::inline v1::detail
