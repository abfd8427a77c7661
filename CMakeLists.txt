# For projects that use ccl. Its own programs and tests are built by Meson.

cmake_minimum_required(VERSION 3.20...3.25)

set(ccl_version_header "${CMAKE_CURRENT_LIST_DIR}/include/ccl/version.hpp")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${ccl_version_header}")
file(STRINGS "${ccl_version_header}" ccl_version_line REGEX " version = \"")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" ccl_version "${ccl_version_line}")
# The languages are the parent's: enabling C++ here would break one that has only CUDA.
project(ccl VERSION ${ccl_version} LANGUAGES NONE)
string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}" ccl_is_top_level)
if(ccl_is_top_level)
  enable_language(CXX)
endif()

# What an embedded build leaves out. meson.build has the same table.
set(ccl_flags "")
macro(ccl_switch name flag description)
  option(${name} "${description}" ON)
  if(NOT ${name})
    string(APPEND ccl_flags " ${flag}")
    string(STRIP "${ccl_flags}" ccl_flags)
  endif()
endmacro()
ccl_switch(CCL_ENVIRONMENT -DCCL_NO_ENV "Read variables and settings files")
ccl_switch(CCL_LOGGING -DCCL_NO_LOG "Log, which needs fmt")
ccl_switch(CCL_EXCEPTIONS -fno-exceptions "If off, add -fno-exceptions")
ccl_switch(CCL_RTTI -fno-rtti "If off, add -fno-rtti")

if(CCL_LOGGING AND NOT TARGET fmt::fmt)
  find_package(fmt 9 REQUIRED)
endif()

include(cmake/ccl-targets.cmake)
_ccl_add_targets("${PROJECT_SOURCE_DIR}/include" "${ccl_flags}" GLOBAL)

if(ccl_is_top_level)
  include(cmake/install.cmake)
endif()
