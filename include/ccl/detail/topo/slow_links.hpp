#pragma once

#include <string>
#include <vector>

#include "paths.hpp"

namespace ccl::inline v1::detail {

/// Says which of the links that some sites and ports would use are slower than they should be.
class SlowLinks {
 public:
  [[gnu::cold]] static std::vector<std::string> find(const Machine& machine, const PathTable& paths,
                                                     const std::vector<int>& sites,
                                                     const std::vector<int>& ports) {
    SlowLinks finder{machine};
    for (const std::vector<int>* ends : {&sites, &ports}) {
      for (const int end : *ends) finder.check_way_up(end);
    }
    finder.check_gpus(sites);
    finder.check_distance_to_ports(paths, sites);
    return std::move(finder.warnings_);
  }

 private:
  explicit SlowLinks(const Machine& machine) : machine_{machine}, warnings_{machine.remarks} {}

  void check_way_up(int end) {
    if (machine_[end].assumed) {
      warn(
          machine_[end].kind == DeviceKind::gpu
              ? "only the place of some GPUs is known, so any NVLinks of theirs are not planned "
                "with"
              : "only the place of some NICs is known, so they are taken to fill their PCIe links");
    }
    Bandwidth below = 0;
    for (int index = end; machine_[index].parent >= 0; index = machine_[index].parent) {
      const Device& device = machine_[index];
      if (device.kind == DeviceKind::port) below = device.speed;
      if (device.kind == DeviceKind::port || device.name.empty()) continue;
      check_link(index, below);
      below = device.link.rate == 0 ? 0 : device.link.bandwidth();
    }
  }

  /// `below` is what the device beneath could send through it.
  void check_link(int index, Bandwidth below) {
    const Device& device = machine_[index];
    const PciLink& link = device.link;
    const int full_width =
        link.full_width == 0 && device.kind == DeviceKind::gpu ? 16 : link.full_width;
    const std::string speed = bandwidth_text(link.bandwidth());
    if (link.width != 0 && link.width < full_width) {
      warn(text("the PCIe link of {} is narrowed to x{} of x{} ({})", machine_.label(index),
                link.width, full_width, speed));
    } else if (link.rate != 0 && link.bandwidth() <= below * 3 / 4) {
      warn(text("the PCIe link of {} carries {}, but what is behind it could use {}",
                machine_.label(index), speed, bandwidth_text(below)));
    }
  }

  void check_gpus(const std::vector<int>& sites) {
    Bandwidth most = 0;
    for (const int site : sites)
      most = max(most, machine_.bandwidth_of(machine_[site], WireKind::nvlink));
    for (const int site : sites) {
      if (machine_.bandwidth_of(machine_[site], WireKind::nvlink) < most) {
        warn(text("{} has {} of NVLink, where another has {}", machine_.label(site),
                  bandwidth_text(machine_.bandwidth_of(machine_[site], WireKind::nvlink)),
                  bandwidth_text(most)));
      }
      for (const int other : machine_[site].barred) {
        if (index_of(sites, other) < 0) continue;
        warn(
            "some GPUs have no peer access to each other, so data between them passes through host "
            "memory");
      }
    }
  }

  void check_distance_to_ports(const PathTable& paths, const std::vector<int>& sites) {
    std::string far;
    for (int site = 0; site < paths.sites() && paths.ports() > 0; ++site) {
      PathType best = PathType::sys;
      for (int port = 0; port < paths.ports(); ++port) {
        best = min(best, paths(site, paths.sites() + port).type);
      }
      if (best == PathType::sys)
        far += text("{}{}", far.empty() ? "" : ", ", machine_.label(item(sites, site)));
    }
    if (!far.empty()) warn(text("every NIC is across sockets (NUMA nodes) from {}", far));
  }

  void warn(std::string warning) {
    if (index_of(warnings_, warning) < 0) warnings_.push_back(std::move(warning));
  }

  const Machine& machine_;
  std::vector<std::string> warnings_;
};

}  // namespace ccl::inline v1::detail
