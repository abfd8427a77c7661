#include <ccl/detail/settings/settings.hpp>

#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "support/catch.hpp"
#include "support/environment.hpp"

namespace {

using namespace ccl;
using namespace ccl::detail;
using namespace std::literals;
using testing::ScopedVariable;
using testing::TemporaryDirectory;

/// The files are named file1, file2 and so on.
Result<Settings> merge(const Config& given, std::vector<Variable> environment,
                       const std::vector<std::string>& contents = {}) {
  SettingsFiles files;
  for (const std::string& one : contents) {
    Result<Variables> file = parse_settings_file(one, text("file{}", files.files.size() + 1));
    if (!file) return file.error();
    files.files.push_back(*file);
  }
  return merge_settings(given, {std::move(environment)}, files);
}

template <class T>
T accepted(const Result<T>& result) {
  if (!result) FAIL(result.error().what());
  return *result;
}

template <class T>
std::string refusal(const Result<T>& result) {
  REQUIRE_FALSE(static_cast<bool>(result));
  CHECK(result.error().code() == Errc::invalid_argument);
  return result.error().what();
}

Result<SettingsFiles> read_one(const std::string& path, bool requested = false) {
  return read_settings_files(std::vector<SettingsPath>{{.path = path, .requested = requested}});
}

Settings with(const std::string& name, const std::string& value) {
  return accepted(merge({}, {{name, value}}));
}

std::string listing(const Settings& settings) {
  std::string out;
  for (const SettingOrigin& origin : settings.origins)
    out += text("{}={};", origin.name, origin.value);
  return out;
}

std::string utf16(std::u16string_view units, bool little_endian) {
  std::string bytes;
  for (const char16_t unit : units) {
    bytes += static_cast<char>(little_endian ? unit : unit >> 8U);
    bytes += static_cast<char>(little_endian ? unit >> 8U : unit);
  }
  return bytes;
}

TEST_CASE("settings found nowhere stay unset", "[settings]") {
  const Settings settings = accepted(merge({}, {{"PATH", "/bin"}, {"CCL_TIMEOUT", " "}}, {""}));
  for (const Setting& row : settings_table) CHECK_FALSE(row.show(settings.config).has_value());
  CHECK(settings.warnings.empty());
}

TEST_CASE("each variable fills its own field, and resolving again changes nothing", "[settings]") {
  const Settings first = accepted(merge({.name = "left"}, {{"CCL_COMM_ID", "[::1]:1"},
                                                           {"CCL_SECRET", "key"},
                                                           {"CCL_RANK", "08"},
                                                           {"CCL_SIZE", "0x10"},
                                                           {"CCL_LOCAL_RANK", "2"},
                                                           {"CCL_TIMEOUT", "4"},
                                                           {"CCL_SOCKET_IFNAME", "=eth0\r"},
                                                           {"CCL_MAX_CTAS", "5"},
                                                           {"CCL_DEBUG", "info"},
                                                           {"CCL_DEBUG_FILE", "log"},
                                                           {"CCL_P2P_DISABLE", "Yes"},
                                                           {"CCL_SHM_DISABLE", "0"},
                                                           {"CCL_HOSTID", "host"},
                                                           {"CCL_ALGO", "Tree"},
                                                           {"CCL_ZERO_COPY", "off"}}));
  for (const Config& config : {first.config, accepted(merge(first.config, {})).config}) {
    CHECK(config.comm_id == "[::1]:1");
    CHECK(config.secret == "key");
    CHECK(config.rank == 8);
    CHECK(config.size == 16);
    CHECK(config.local_rank == 2);
    CHECK(config.timeout == 4s);
    CHECK(config.socket_ifname == "=eth0");
    CHECK(config.max_ctas == 5);
    CHECK(config.debug == LogLevel::info);
    CHECK(config.debug_file == "log");
    CHECK(config.p2p_disable == true);
    CHECK(config.shm_disable == false);
    CHECK(config.hostid == "host");
    CHECK(config.algo == Algorithm::tree);
    CHECK(config.zero_copy == false);
    CHECK(config.name == "left");
  }
}

TEST_CASE("Config wins, then CCL_, then NCCL_, then each file in turn", "[settings]") {
  const auto winner = [](const Result<Settings>& settings) {
    const SettingOrigin origin = accepted(settings).origins.at(0);
    return origin.value + " from " + origin.source;
  };
  const Variable ours{"CCL_MAX_CTAS", "2"};
  const Variable theirs{"NCCL_MAX_CTAS", "3"};
  const std::vector<std::string> files{"NCCL_MAX_CTAS=5\nCCL_MAX_CTAS=4", "CCL_MAX_CTAS=6"};
  CHECK(winner(merge({.max_ctas = 1}, {theirs, ours}, files)) == "1 from Config::max_ctas");
  CHECK(winner(merge({}, {theirs, ours}, files)) == "2 from CCL_MAX_CTAS in the environment");
  CHECK(winner(merge({}, {theirs}, files)) == "3 from NCCL_MAX_CTAS in the environment");
  CHECK(winner(merge({}, {}, files)) == "4 from CCL_MAX_CTAS at file1:2");
  CHECK(winner(merge({}, {}, {"NCCL_MAX_CTAS=5", files[1]})) == "5 from NCCL_MAX_CTAS at file1:1");
  CHECK(winner(merge({}, {}, {"", files[1]})) == "6 from CCL_MAX_CTAS at file2:1");
  CHECK(with("NCCL_TIMEOUT", "5").origins.empty());
}

TEST_CASE("a timeout is seconds, or a number with a unit", "[settings]") {
  const auto timeout = [](const char* words) {
    return with("CCL_TIMEOUT", words).config.timeout.value().count();
  };
  CHECK(timeout("0") == 0);
  CHECK(timeout("90") == 90'000);
  CHECK(timeout("250ms") == 250);
  CHECK(timeout("2 S") == 2000);
  CHECK(timeout("1.5m") == 90'000);
  CHECK(timeout(".25") == 250);
  CHECK(timeout("0.00001") == 1);
  CHECK(accepted(merge({.timeout = std::chrono::milliseconds::max()}, {})).config.timeout ==
        std::chrono::milliseconds::max());
  for (const char* words : {"soon", "-1", "5h", "ms", ".", "1.2.3", "1,5", "1e3", "inf",
                            "9223372036854775807", "99999999999999999999ms"}) {
    CAPTURE(words);
    CHECK(refusal(merge({}, {{"CCL_TIMEOUT", words}})).starts_with("CCL_TIMEOUT in the env"));
  }
}

TEST_CASE("a bad value names the setting, its source and what is accepted", "[settings]") {
  CHECK(refusal(merge({}, {{"CCL_ALGO", "NVLS"}})) ==
        "CCL_ALGO in the environment is \"NVLS\"; expected " +
            std::string{AlgorithmValue::accepted});
  CHECK(AlgorithmValue::accepted.starts_with("auto, ring, tree, direct, "));
  CHECK(refusal(merge({}, {}, {"\r\n\r\nCCL_MAX_CTAS=0"})) ==
        "CCL_MAX_CTAS at file1:3 is \"0\"; expected a whole number, 1 or more");
  for (const Variable& bad : std::vector<Variable>{{"CCL_RANK", "-1"},
                                                   {"CCL_RANK", "2147483648"},
                                                   {"CCL_SIZE", "4x"},
                                                   {"CCL_SIZE", "0x"},
                                                   {"CCL_ZERO_COPY", "2"},
                                                   {"CCL_DEBUG", "loud"}}) {
    CHECK(refusal(merge({}, {bad})).starts_with(bad.name));
  }
  const std::string message = refusal(merge({}, {{"CCL_ALGO", "a\nb" + std::string(5000, 'c')}}));
  CHECK(message.size() < 120 + AlgorithmValue::accepted.size());
  CHECK(message.find('\n') == std::string::npos);
}

TEST_CASE("fields given in Config are checked too", "[settings]") {
  CHECK(refusal(merge({.timeout = -5ms}, {})).starts_with("Config::timeout is -5ms; expected"));
  CHECK(refusal(merge({.max_ctas = 0}, {})).starts_with("Config::max_ctas is 0; expected"));
  CHECK(refusal(merge({.rank = -1}, {})).starts_with("Config::rank is -1; expected"));
  CHECK(refusal(merge({.algo = Algorithm{9}}, {})).starts_with("Config::algo is 9; expected"));
}

TEST_CASE("a value that only NCCL knows is passed over with a warning", "[settings]") {
  const Settings settings = accepted(merge({}, {{"NCCL_ALGO", "NVLS"}}, {"CCL_ALGO=ring"}));
  CHECK(settings.config.algo == Algorithm::ring);
  REQUIRE(settings.warnings.size() == 1);
  CHECK(settings.warnings[0].starts_with("NCCL_ALGO in the environment is \"NVLS\""));
  CHECK_FALSE(with("NCCL_MAX_CTAS", "-1").config.max_ctas.has_value());
  CHECK(with("NCCL_DEBUG", "ABORT").config.debug == LogLevel::info);
}

TEST_CASE("a range of ports reads alike however it is typed", "[settings]") {
  for (const char* words : {"30001-30020", " 30001 - 30020 ", "30001:30020", "30001\t30020",
                            "30001..30020", "30001\u201330020"}) {
    CHECK(listing(with("CCL_PORT_RANGE", words)) == "CCL_PORT_RANGE=30001-30020;");
  }
  CHECK(with("CCL_PORT_RANGE", "80").config.port_range.value().last == 80);
  for (const char* words : {"0", "5-", "-5", "9-8", "1-65536", "1,5", "1-2-3", "1--2", "http"}) {
    CHECK(refusal(merge({}, {{"CCL_PORT_RANGE", words}})).ends_with("such as 30001-30020"));
  }
  CHECK(refusal(merge({.port_range = PortRange{9, 8}}, {})).starts_with("Config::port_range"));
}

TEST_CASE("the settings of a fabric take NCCL's values", "[settings]") {
  CHECK(with("NCCL_SOCKET_FAMILY", "AF_INET6").config.socket_family == SocketFamily::ipv6);
  CHECK(with("CCL_SOCKET_FAMILY", "ipv4").config.socket_family == SocketFamily::ipv4);
  CHECK(with("NCCL_P2P_LEVEL", "NVL").config.p2p_level == PathLevel::nvl);
  CHECK(with("NCCL_NET_GDR_LEVEL", "2").config.net_gdr_level == PathLevel::pxb);
  CHECK(with("NCCL_NET_GDR_LEVEL", "5").config.net_gdr_level == PathLevel::sys);
  CHECK(with("NCCL_CROSS_NIC", "0").config.cross_nic == 0);
  CHECK(with("NCCL_IB_TC", "0x6a").config.ib_tc == 106);
  for (const char* name : {"CCL_CROSS_NIC", "CCL_IB_TC", "CCL_IB_SL", "CCL_IB_RETRY_CNT"})
    CHECK(refusal(merge({}, {{name, "256"}})).starts_with(name));
  CHECK(refusal(merge({.p2p_level = PathLevel{12}}, {})).starts_with("Config::p2p_level"));
}

TEST_CASE("a list of algorithms has NCCL's syntax", "[settings]") {
  const auto allowed = [](const char* words) {
    const AlgorithmRules rules{with("CCL_ALGO", words).config};
    std::string out;
    for (const Collective collective : {Collective::barrier, Collective::broadcast}) {
      for (const char* name : {"ring", "tree", "direct"})
        out += rules.of(collective).allows(name) ? name[0] : '-';
    }
    return out;
  };
  CHECK(allowed("auto") == "rtdrtd");
  CHECK(allowed("Tree") == "-t--t-");
  CHECK(allowed("Ring, Tree,") == "rt-rt-");
  CHECK(allowed("^Tree") == "r-dr-d");
  CHECK(allowed("^NVLS,NVLSTree") == "rtdrtd");
  CHECK(allowed("NVLS,Ring") == "r--r--");
  CHECK(allowed("allreduce:tree;broadcast:ring") == "-t-r--");
  CHECK(allowed("ring; all_reduce : ^ring ;") == "-tdr--");
  CHECK(allowed("tree;AllReduce:NVLS") == "rtd-t-");
  CHECK(with("NCCL_ALGO", "tree;AllReduce:NVLS").warnings.size() == 1);
  for (const char* words : {"ring,tre", "^", ";", "allreduce:", "sum:ring", "reduce:ring;tree",
                            "ring,^tree", "auto,ring", "NVLS,PAT"}) {
    CHECK(refusal(merge({}, {{"CCL_ALGO", words}})).starts_with("CCL_ALGO"));
  }
  CHECK(refusal(merge({.algo_list = "rng"}, {})).starts_with("Config::algo_list is rng"));
  CHECK_FALSE(accepted(merge({.algo_list = "^ring"}, {{"CCL_ALGO", "ring"}})).config.algo);
}

TEST_CASE("ranks agree on a setting whatever its spelling, and on its default", "[settings]") {
  const auto lines = [](const char* name, const char* words) {
    return settings_that_must_agree(with(name, words).config);
  };
  CHECK(lines("NCCL_ALGO", "Ring, Tree") == lines("CCL_ALGO", "ring,tree"));
  CHECK(lines("NCCL_CROSS_NIC", "2") == settings_that_must_agree({}));
  CHECK(lines("NCCL_CROSS_NIC", "1") != settings_that_must_agree({}));
  CHECK(lines("NCCL_ALGO", "^Tree") != settings_that_must_agree({}));
  CHECK(lines("NCCL_P2P_LEVEL", "1") == lines("NCCL_P2P_LEVEL", "PIX"));
}

TEST_CASE("NCCL's own networks have one spelling, in a Config too", "[settings]") {
  CHECK(with("NCCL_NET", "ib").config.net == "IB");
  CHECK(with("NCCL_NET", "AWS Libfabric").config.net == "AWS Libfabric");
  CHECK(accepted(merge({.net = " tcp"}, {})).config.net == "Socket");
}

TEST_CASE("NCCL's settings that ccl does not read are listed, each once", "[settings]") {
  Variables environment;
  for (const char* pair : {"NCCL_PROTO=LL", "NCCL_IB_TC=106", "NCCL_VERSION=2.27", "NCCL_HOME=/opt",
                           "NCCL_DEBUG_SUBSYS=NET", "NCCL_BUFFSIZE=", "TORCH_NCCL_HIGH_PRIORITY=1"})
    environment.add(pair);
  const Variables file = accepted(parse_settings_file("NCCL_PROTO=LL\nNCCL_TIMEOUT=5", "file"));
  CHECK(unread_nccl_settings(environment, {{file}}) ==
        "ccl does not read these settings of NCCL: NCCL_PROTO, NCCL_TIMEOUT");
  CHECK(unread_nccl_settings({{{"NCCL_NET", "IB"}}}, {}).empty());
}

TEST_CASE("a near miss gets one warning with the likely name", "[settings]") {
  for (const auto& [typed, meant] : {std::pair{"CCL_SOCKET_IFNAM", "CCL_SOCKET_IFNAME"},
                                     {"CCL_SOCKET_IF_NAMES", "CCL_SOCKET_IFNAME"},
                                     {"CCL_DEBGU", "CCL_DEBUG"},
                                     {"ccl_algo", "CCL_ALGO"},
                                     {"CCL_CONFFILE", "CCL_CONF_FILE"}}) {
    CHECK(with(typed, "1").warnings ==
          std::vector{
              text("{} in the environment is not a setting; did you mean {}?", typed, meant)});
  }
  CHECK(accepted(merge({}, {}, {"timeout=5"})).warnings ==
        std::vector{"TIMEOUT at file1:1 is not a setting; did you mean CCL_TIMEOUT?"s});
}

TEST_CASE("names that are right, or another library's, are left alone", "[settings]") {
  for (const char* name :
       {"CCL_IB_HCA", "CCL_IB_GID_INDEX", "CCL_IB_DISABLE", "CCL_TOPO_FILE", "CCL_TOPO_DUMP_FILE",
        "CCL_NET_PLUGIN", "CCL_REPRODUCIBLE", "CCL_CONF_FILE", "CCL_SHM_DISABLE", "CCL_ROOT",
        "CCL_LOG_LEVEL", "CCL_LOCAL_SIZE", "CCL_WORKER_COUNT", "NCCL_PROTO", "TIMEOUT", "CCL_"}) {
    CAPTURE(name);
    CHECK(with(name, "1").warnings.empty());
  }
}

TEST_CASE("the secret is never shown", "[settings]") {
  CHECK(listing(with("CCL_SECRET", "hunter2")) == "CCL_SECRET=(hidden);");
  CHECK(listing(accepted(merge({.secret = "hunter2"}, {}))) == "CCL_SECRET=(hidden);");
  CHECK(with("CCL_SECERT", "hunter2").warnings.at(0).find("hunter2") == std::string::npos);
  for (const char* line : {"CCL_SECRET hunter2", "CCL_SECRET='hunter2", "CCL_SECRET='a'hunter2"}) {
    CHECK(refusal(merge({}, {}, {line})).find("hunter2") == std::string::npos);
  }
}

TEST_CASE("a file reads alike however it was saved", "[settings]") {
  for (const std::string& contents : {
           "CCL_TIMEOUT=5\nCCL_HOSTID=a b#c\n"s,
           "CCL_TIMEOUT=5\nCCL_HOSTID=a b#c"s,
           "CCL_TIMEOUT=5\r\nCCL_HOSTID=a b#c\r\n"s,
           "CCL_TIMEOUT=5\rCCL_HOSTID=a b#c\r"s,
           "\xEF\xBB\xBF"s + "CCL_TIMEOUT=5\nCCL_HOSTID=a b#c\n",
           "export CCL_TIMEOUT=5\nexport\tCCL_HOSTID=a b#c\n"s,
           "CCL_TIMEOUT=\"5\"\nCCL_HOSTID='a b#c'\n"s,
           "\n  CCL_TIMEOUT = 5 \n\n\tCCL_HOSTID\t=\ta b#c\t\n"s,
           "# it's\nCCL_TIMEOUT=5 # x=1\n ; y\nCCL_HOSTID=\"a b#c\" # z\nCCL_ALGO= # none\n"s,
           "ccl_timeout=5\nCcl_HostId=a b#c\n"s,
           utf16(u"\uFEFFCCL_TIMEOUT=5\r\nCCL_HOSTID=a b#c\r\n", true),
           utf16(u"\uFEFFCCL_TIMEOUT=5\nCCL_HOSTID=a b#c\n", false),
       }) {
    CAPTURE(contents);
    const Settings settings = accepted(merge({}, {}, {contents}));
    CHECK(listing(settings) == "CCL_TIMEOUT=5s;CCL_HOSTID=a b#c;");
    CHECK(settings.warnings.empty());
  }
  CHECK(accepted(to_utf8(utf16(u"\uFEFFa\u00E9\u20AC\U0001F600", true), "file")) ==
        "a\u00E9\u20AC\U0001F600");
  CHECK(accepted(merge({}, {}, {"NCCL_SOCKET_IFNAME==eth0"})).config.socket_ifname == "=eth0");
}

TEST_CASE("the first of two lines wins, with a warning", "[settings]") {
  const Settings settings = accepted(merge({}, {}, {"CCL_ALGO=ring\nCCL_ALGO=tree"}));
  CHECK(settings.config.algo == Algorithm::ring);
  CHECK(settings.warnings == std::vector{"CCL_ALGO at file1:2 is ignored; line 1 sets it"s});
}

TEST_CASE("a broken line is refused with file and line, except in NCCL's files", "[settings]") {
  for (const std::string& line :
       {"CCL_TIME"s, "=1"s, "CCL_HOSTID=\"a"s, "CCL_HOSTID=a\0b"s, "CCL_SOCKET_IFNAME: =eth0"s}) {
    const std::string contents = "NCCL_ALGO=ring\n" + line;
    CHECK(refusal(parse_settings_file(contents, "a.conf")).starts_with("a.conf:2: "));
    CHECK(accepted(parse_settings_file(contents, "a.conf", FileOwner::nccl)).entries.size() == 1);
  }
  const std::string cut = utf16(u"\uFEFFCCL_TIMEOUT=50", true);
  CHECK(refusal(merge({}, {}, {cut.substr(0, cut.size() - 1)})).starts_with("file1:1: "));
}

TEST_CASE("an unpaired surrogate does not keep a UTF-16 file from being read", "[settings]") {
  std::u16string units = u"\uFEFFCCL_ALGO=ring\n# ?\nCCL_HOSTID=a?b\n";
  units[units.find(u'?')] = units[units.rfind(u'?')] = GENERATE(char16_t{0xD800}, char16_t{0xDC00});
  const std::string contents = utf16(units, GENERATE(true, false));
  CHECK(listing(accepted(merge({}, {}, {contents}))) == "CCL_HOSTID=a\uFFFDb;CCL_ALGO=ring;");
}

TEST_CASE("a file may have 16 MiB and no more", "[settings]") {
  const TemporaryDirectory directory;
  std::string contents = "CCL_ALGO=ring\n#";
  contents.resize(max_settings_file_bytes, 'x');
  const SettingsFiles full = accepted(read_one(directory.write("full", contents)));
  CHECK(full.files.at(0).value_of("CCL_ALGO") == "ring");
  CHECK(refusal(read_one(directory.write("over", contents + "x"))) ==
        directory.path("over") + ":2: a settings file may have at most 16 MiB");
  CHECK(refusal(read_one("/dev/zero")).ends_with("at most 16 MiB"));
}

TEST_CASE("the files are ccl's and then NCCL's, the user's before the system's", "[settings]") {
  const auto paths = [](std::vector<Variable> environment) {
    std::string out;
    for (const SettingsPath& place : settings_paths({std::move(environment)}))
      out += place.path.empty() ? "" : place.path + " ";
    return out;
  };
  CHECK(paths({}) == "/etc/ccl.conf /etc/nccl.conf ");
  CHECK(paths({{"HOME", "/h"}}) == "/h/.ccl.conf /etc/ccl.conf /h/.nccl.conf /etc/nccl.conf ");
  CHECK(paths({{"HOME", "/h"}, {"CCL_CONF_FILE", "a"}, {"NCCL_CONF_FILE", "b"}}) ==
        "a /etc/ccl.conf b /etc/nccl.conf ");
}

TEST_CASE("a file that cannot be read matters more if it was asked for", "[settings]") {
  const TemporaryDirectory directory;
  CHECK(accepted(read_one(directory.path("absent"), false)).warnings.empty());
  CHECK(accepted(read_one(directory.path("absent"), true)).warnings.size() == 1);
  CHECK(accepted(read_one(directory.path(), false)).warnings.size() == 1);
  CHECK(refusal(read_one(directory.path(), true)).find(directory.path()) != std::string::npos);
}

TEST_CASE("the environment is read at each call, the files only once", "[settings]") {
  for (const int count : {3, 4}) {
    const ScopedVariable variable{"CCL_MAX_CTAS", text("{}", count)};
    CHECK(accepted(resolve_settings({})).max_ctas == count);
  }
  const TemporaryDirectory directory;
  const ScopedVariable file{"CCL_CONF_FILE", directory.write("late", "CCL_HOSTID=late")};
  CHECK(accepted(resolve_settings({})).hostid != "late");
}

TEST_CASE("a warning is logged once, however often settings are resolved", "[settings]") {
  const TemporaryDirectory directory;
  const ScopedVariable typo{"CCL_SOCKET_IFNAM", "lo"};
  accepted(resolve_settings({.debug = LogLevel::none}));
  const Config config{.debug = LogLevel::warn, .debug_file = directory.path("log")};
  accepted(resolve_settings(accepted(resolve_settings(config))));
  const std::string log = directory.read("log");
  const std::string_view hint = "did you mean CCL_SOCKET_IFNAME?";
  CHECK(log.find(hint) != std::string::npos);
  CHECK(log.find(hint) == log.rfind(hint));
}

}  // namespace

TEST_CASE("a chunk size is a power of two within its range, in bytes or with a unit") {
  for (const char* words : {"65536", "0x10000", "64K", "64 k", "64KiB"}) {
    CHECK(accepted(merge({}, {{"CCL_HOST_CHUNK_SIZE", words}})).config.host_chunk_size == 65536);
  }
  CHECK(accepted(merge({}, {{"CCL_DEVICE_CHUNK_SIZE", "4M"}})).config.device_chunk_size == 4 << 20);
  for (const char* words : {"0", "2K", "512K", "5000", "64KK", "K", "-4096", "2147483647M"}) {
    CAPTURE(words);
    CHECK(refusal(merge({}, {{"CCL_HOST_CHUNK_SIZE", words}})).find("from 4K to 256K") !=
          std::string::npos);
  }
  CHECK(refusal(merge({.device_chunk_size = 4096}, {})).find("from 8K to 4M") != std::string::npos);
}

TEST_CASE("blank text in a Config counts as unset") {
  const Config config =
      accepted(merge({.comm_id = "", .secret = "", .topo_file = " "}, {{"CCL_SECRET", "x"}}))
          .config;
  CHECK_FALSE(config.comm_id.has_value());
  CHECK_FALSE(config.topo_file.has_value());
  CHECK(config.secret == "x");
}
