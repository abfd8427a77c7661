#pragma once

namespace ccl::inline v1::detail {

/// Whether ranks answer `ccl-status` and can write a trace. Embedded builds leave both out.
#if defined(CCL_NO_STATUS) || defined(CCL_NO_ENV) || defined(CCL_NO_LOG)
inline constexpr bool has_status = false;
#else
inline constexpr bool has_status = true;
#endif

}  // namespace ccl::inline v1::detail
