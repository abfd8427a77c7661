#pragma once

#include <ccl/detail/util/text.hpp>
#include <filesystem>
#include <map>
#include <string>

#include "environment.hpp"

namespace ccl::testing {

/// A machine as a folder, laid out as the kernel does.
class FakeSysfs {
 public:
  using Files = std::map<std::string, std::string>;

  [[nodiscard]] const std::string& root() const { return folder_.path(); }

  void put(const std::string& directory, const Files& files) const {
    std::filesystem::create_directories(folder_.path(directory));
    for (const auto& [name, line] : files)
      folder_.write(detail::text("{}/{}", directory, name), line + "\n");
  }

  void add_node(int number, const std::string& cpus) const {
    put("devices/system/node/node" + std::to_string(number), {{"cpumap", cpus}});
  }

  /// `path` has the bus IDs from the root port down.
  void add_pci(const std::string& path, Files files) const {
    files.insert({{"class", "0x060400"},
                  {"numa_node", "0"},
                  {"max_link_speed", "16.0 GT/s PCIe"},
                  {"current_link_speed", "2.5 GT/s PCIe"},
                  {"max_link_width", "16"},
                  {"current_link_width", "16"}});
    put("devices/pci0000:00/" + path, files);
    link("bus/pci/devices", path.substr(path.rfind('/') + 1), path);
  }

  /// `device` is empty for a virtual one.
  void add_interface(const std::string& name, const std::string& device, const Files& files) const {
    put("class/net/" + name, files);
    if (!device.empty()) link("class/net/" + name, "device", device);
  }

  void add_rdma(const std::string& name, const std::string& device,
                const std::string& state) const {
    put("class/infiniband/" + name, {{"node_guid", "0002:c903:0001:00a0"}});
    put("class/infiniband/" + name + "/ports/1",
        {{"state", state}, {"rate", "200 Gb/sec (4X HDR)"}});
    if (!device.empty()) link("class/infiniband/" + name, "device", device);
  }

 private:
  void link(const std::string& directory, const std::string& name,
            const std::string& device) const {
    put(directory, {});
    std::filesystem::create_symlink(folder_.path("devices/pci0000:00/" + device),
                                    folder_.path(directory + "/" + name));
  }

  TemporaryDirectory folder_;
};

}  // namespace ccl::testing
