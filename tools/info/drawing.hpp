#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "job_plan.hpp"

namespace info {

/// An SVG picture of one node: its PCIe trees above a row of GPUs and NICs, and below that row the
/// NVLinks and the first ring. It uses no graph library, so that --svg works on a bare cluster
/// node.
class Drawing {
 public:
  static std::string of(const JobPlan& job) {
    Drawing drawing{job};
    drawing.draw_wires();
    drawing.draw_ring();
    drawing.draw_devices();
    return drawing.finish();
  }

 private:
  static constexpr double column = 104;
  static constexpr double row = 76;
  static constexpr double box_width = 92;
  static constexpr double box_height = 36;
  static constexpr double margin = 16;
  static constexpr const char* ring_colour = "#d9480f";
  static constexpr const char* nvlink_colour = "#74b816";
  static constexpr const char* pci_colour = "#868e96";

  struct Point {
    double x = 0;
    double y = 0;
  };

  explicit Drawing(const JobPlan& job)
      : job_{job}, machine_{job.machine}, centres_(machine_.devices.size()) {
    for (const int cpu : machine_.cpus) lay_out(cpu, 0);
    for (int device = 0; device < count_of(machine_.devices); ++device) {
      if (is_in_last_row(device)) item(centres_, device).y = last_row_;
    }
    bottom_ = last_row_ + box_height / 2;
  }

  [[nodiscard]] bool is_in_last_row(int device) const {
    return machine_[device].kind == DeviceKind::gpu || machine_[device].kind == DeviceKind::nic;
  }

  void lay_out(int device, int depth) {
    const int first = columns_;
    for (int child = 0; child < count_of(machine_.devices) && !is_in_last_row(device); ++child) {
      if (machine_[child].parent == device) lay_out(child, depth + 1);
    }
    if (columns_ == first) ++columns_;
    item(centres_, device) = {margin + column * (first + columns_) / 2, 72 + row * depth};
    last_row_ = std::max(last_row_, item(centres_, device).y);
  }

  [[nodiscard]] Point centre(int device) const {
    return item(centres_,
                machine_[device].kind == DeviceKind::port ? machine_[device].parent : device);
  }

  void draw_wires() {
    std::vector<int> switched;
    for (std::size_t index = 0; index < machine_.links.size(); index += 2) {
      const TopoLink& wire = machine_.links[index];
      if (machine_[wire.from].kind == DeviceKind::port) continue;
      if (machine_[wire.to].kind == DeviceKind::nvswitch) {
        switched.push_back(wire.from);
      } else if (wire.kind == TopoLinkKind::nvlink) {
        arc(wire.from, wire.to,
            stroke(nvlink_colour, std::min(static_cast<double>(wire.bandwidth) / 8000, 9.0)) +
                R"( opacity="0.55")",
            0);
      } else {
        line(centre(wire.from), centre(wire.to),
             stroke(wire.kind == TopoLinkKind::chip_to_chip ? nvlink_colour : pci_colour, 1.5));
      }
    }
    if (switched.empty()) return;
    const double y = bottom_ = last_row_ + box_height / 2 + sag(column * columns_) + 30;
    for (const int gpu : switched)
      line(centre(gpu), {centre(gpu).x, y}, stroke(nvlink_colour, 5) + R"( opacity="0.55")");
    box({margin + column * columns_ / 2, y}, column * columns_ - 12, "#e9fac8", "NVSwitch", "");
    bottom_ += box_height / 2;
  }

  void draw_ring() {
    if (!job_.on_gpus()) return;
    const NodeRing& ring = job_.routing->own_node().rings.rings.front();
    std::vector<int> stops;
    if (ring.entry >= 0) stops.push_back(item(job_.ports, ring.entry));
    for (const int site : ring.sites) stops.push_back(item(machine_.gpus, site));
    stops.push_back(ring.exit >= 0 ? item(job_.ports, ring.exit) : stops.front());
    for (std::size_t hop = 1; hop < stops.size(); ++hop) {
      if (stops[hop - 1] == stops[hop]) continue;
      arc(stops[hop - 1], stops[hop], stroke(ring_colour, 2) + R"svg( marker-end="url(#arrow)")svg",
          14);
    }
  }

  void draw_devices() {
    for (int index = 0; index < count_of(machine_.devices); ++index) {
      const Device& device = machine_[index];
      const Point at = centre(index);
      if (device.kind == DeviceKind::cpu)
        box(at, box_width, "#d0ebff", "NUMA " + device.name, device.model);
      if (device.kind == DeviceKind::pci_switch)
        box(at, box_width, "#f1f3f5", "PCIe switch", device.name);
      if (device.kind == DeviceKind::gpu)
        box(at, box_width, "#d8f5a2", text("GPU {}", index_of(machine_.gpus, index)), device.name);
      if (device.kind != DeviceKind::nic) continue;
      std::string ports;
      for (const int port : machine_.ports) {
        if (machine_[port].parent == index)
          ports += (ports.empty() ? "" : " ") + machine_[port].name;
      }
      box(at, box_width, "#ffec99", "NIC", ports);
    }
  }

  static std::string stroke(const char* colour, double width) {
    return fmt::format(R"(stroke="{}" stroke-width="{:.1f}")", colour, std::max(width, 1.0));
  }

  static double sag(double span) { return 5 * std::sqrt(span) - 16; }

  void line(Point from, Point to, const std::string& style) {
    body_ += fmt::format(R"(<line x1="{}" y1="{}" x2="{}" y2="{}" {}/>)"
                         "\n",
                         from.x, from.y, to.x, to.y, style);
  }

  /// The arc starts `offset` to the right of one box's middle and ends as far to the left of the
  /// other's.
  void arc(int from, int to, const std::string& style, double offset) {
    const double y = last_row_ + box_height / 2;
    const double start = centre(from).x + offset;
    const double end = centre(to).x - offset;
    const double depth = sag(std::abs(end - start));
    bottom_ = std::max(bottom_, y + depth);
    body_ += fmt::format(R"(<path d="M{0} {2} C{0} {3:.0f} {1} {3:.0f} {1} {2}" fill="none" {4}/>)"
                         "\n",
                         start, end, y, y + depth * 4 / 3, style);
  }

  void box(Point at, double width, const char* colour, const std::string& title,
           const std::string& detail) {
    body_ += fmt::format(
        R"(<rect x="{}" y="{}" width="{}" height="{}" rx="5" fill="{}" stroke="#495057"/>)"
        "\n",
        at.x - width / 2, at.y - box_height / 2, width, box_height, colour);
    label({at.x, at.y + (detail.empty() ? 4 : -3)}, 12, title);
    const double fitting = 1.6 * width / static_cast<double>(detail.size() + 1);
    if (!detail.empty()) label({at.x, at.y + 12}, std::clamp(fitting, 5.0, 10.0), detail);
  }

  void label(Point at, double size, const std::string& words, const char* anchor = "middle") {
    body_ += fmt::format(R"(<text x="{}" y="{}" font-size="{:.0f}" text-anchor="{}">{}</text>)"
                         "\n",
                         at.x, at.y, size, anchor, escape_xml(words));
  }

  std::string finish() {
    const double y = bottom_ + 28;
    double x = margin + 6;
    const auto explain = [&](const char* colour, const std::string& words) {
      line({x, y - 4}, {x + 24, y - 4}, stroke(colour, 3));
      label({x + 30, y}, 12, words, "start");
      x += 104;
    };
    explain(pci_colour, "PCIe, CPU");
    explain(nvlink_colour, "NVLink");
    if (job_.on_gpus()) explain(ring_colour, text("ring 0 of {}", job_.routing->plan.rings()));
    const std::string name = job_.source.substr(job_.source.rfind('/') + 1);
    label({margin + 6, 30}, 15,
          job_.nodes > 1 ? text("{}, one of {} nodes", name, job_.nodes) : name, "start");
    return fmt::format(
        R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1:.0f}" viewBox="0 0 {0} {1:.0f}" font-family="sans-serif">
<defs><marker id="arrow" viewBox="0 0 10 10" refX="9" refY="5" markerWidth="6" markerHeight="6" orient="auto"><path d="M0 0L10 5L0 10z" fill="{2}"/></marker></defs>
<rect width="100%" height="100%" fill="white"/>
{3}</svg>
)",
        std::max(2 * margin + column * columns_, 380.0), y + margin, ring_colour, body_);
  }

  const JobPlan& job_;
  const Machine& machine_;
  std::vector<Point> centres_;
  int columns_ = 0;
  double last_row_ = 0;
  double bottom_ = 0;
  std::string body_;
};

}  // namespace info
