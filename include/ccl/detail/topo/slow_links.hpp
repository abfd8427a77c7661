#pragma once

#include <string>
#include <vector>

#include "../util/words.hpp"
#include "paths.hpp"

namespace ccl::inline v1::detail {

/// Finds the links of the given sites and ports that are slower than they should be, and returns a
/// warning for each.
class SlowLinks {
 public:
  [[gnu::cold]] static std::vector<std::string> find(const Machine& machine, const PathTable& paths,
                                                     const std::vector<int>& sites,
                                                     const std::vector<int>& ports) {
    SlowLinks finder{machine};
    for (const int site : sites) finder.check_path_to_cpu(site);
    for (const int port : ports) finder.check_path_to_cpu(port);
    finder.check_gpus(sites);
    finder.check_distance_to_ports(paths, sites);
    return std::move(finder.warnings_);
  }

 private:
  explicit SlowLinks(const Machine& machine) : machine_{machine}, warnings_{machine.remarks} {}

  void check_path_to_cpu(int endpoint) {
    if (machine_[endpoint].assumed) {
      warn(
          machine_[endpoint].kind == DeviceKind::gpu
              ? "only the place of some GPUs is known, so any NVLinks of theirs are not planned "
                "with"
              : "only the place of some NICs is known, so they are taken to fill their PCIe links");
    }
    Bandwidth below = 0;
    for (int index = endpoint; machine_[index].parent >= 0; index = machine_[index].parent) {
      const Device& device = machine_[index];
      if (device.kind == DeviceKind::port) below = device.speed;
      if (device.kind == DeviceKind::port || device.name.empty()) continue;
      check_link(index, below);
      below = device.link.rate == 0 ? 0 : device.link.bandwidth();
    }
  }

  /// `below` is the bandwidth that the device below this link could use.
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
    Bandwidth best = 0;
    for (const int site : sites)
      best = max(best, machine_.bandwidth_of(machine_[site], WireKind::nvlink));
    for (const int site : sites) {
      if (const Bandwidth own = machine_.bandwidth_of(machine_[site], WireKind::nvlink);
          own < best) {
        warn(text("{} has {} of NVLink, where another has {}", machine_.label(site),
                  bandwidth_text(own), bandwidth_text(best)));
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
      if (best == PathType::sys) append_listed(far, machine_.label(item(sites, site)));
    }
    if (!far.empty()) warn(text("every NIC is across sockets (NUMA nodes) from {}", far));
  }

  void warn(std::string_view warning) {
    if (index_of(warnings_, warning) < 0) warnings_.push_back(std::string{warning});
  }

  const Machine& machine_;
  std::vector<std::string> warnings_;
};

}  // namespace ccl::inline v1::detail
