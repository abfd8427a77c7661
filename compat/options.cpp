#include "options.hpp"

namespace compat {

Options options_of(const ncclConfig_t* given) {
  Options options{.config = default_config()};
  if (given == nullptr) return options;
  constexpr int unset = NCCL_CONFIG_UNDEF_INT;
  const ncclConfig_t config =
      read_sized(*given, NCCL_CONFIG_INITIALIZER, "NCCL_CONFIG_INITIALIZER");
  require(config.blocking == unset || config.blocking == 0 || config.blocking == 1,
          "blocking is {}, not 0 or 1", config.blocking);
  options.blocking = config.blocking != 0;
  if (config.maxCTAs != unset) {
    require(config.maxCTAs > 0, "maxCTAs is {}, not positive", config.maxCTAs);
    options.config.max_ctas = config.maxCTAs;
  }
  choose_network(config, options.config);
  return options;
}

}  // namespace compat

void ncclResetDebugInit() {}

void ncclResetDebugInitInternal() {}

ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t* config) {
  return compat::guarded(__func__, [&] {
    const ncclEncryptionConfig_t asked =
        compat::read_sized(compat::required(config, "config"), NCCL_ENCRYPTION_CONFIG_INITIALIZER,
                           "NCCL_ENCRYPTION_CONFIG_INITIALIZER");
    if (asked.mode != NCCL_ENCRYPTION_MODE_NONE)
      throw compat::Failure{ncclInvalidUsage, "ccl does not encrypt its traffic"};
  });
}
