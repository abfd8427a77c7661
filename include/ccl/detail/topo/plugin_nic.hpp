#pragma once

#include <string>

namespace ccl::inline v1::detail {

/// A device as a network plugin describes it. Its name need not be one that sysfs knows, and it may
/// stand for several NICs.
struct PluginNic {
  std::string name;
  /// The device's folder in sysfs, or empty if it is virtual.
  std::string pci_path;
  int megabits = 0;
  int port = 0;
};

}  // namespace ccl::inline v1::detail
