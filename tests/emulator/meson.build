# Builds the GPU tests for the CPU; see README.md. `emulator_suite` is what ../meson.build runs.
emulated_tests = [
  'gpu/program_test.cu',
  'gpu/property_test.cu',
  'gpu/failure_test.cu',
  'gpu/calls_test.cu',
  'gpu/failed_output_test.cu',
  'gpu/proxy_test.cu',
  'gpu/status_test.cu',
  'gpu/many_ranks_test.cu',
  'gpu/host_queues_test.cu',
  'gpu/norm_test.cu',
  'gpu/window_test.cu',
  'gpu/elastic_test.cu',
  'gpu/orders_test.cu',
  'gpu/device_counts_test.cu',
] + emulator_tests
emulator_suite = {'files': emulated_tests}

boost_dep = dependency(
  'boost',
  modules: ['context', 'stacktrace_backtrace'],
  required: false,
  include_type: 'system',
)
if not have_cuda or not boost_dep.found()
  emulator_suite += {'skip': 'no CUDA toolkit, or no Boost.Context and Boost.Stacktrace'}
  subdir_done()
endif
cuda_headers_dep = ccl_cuda_dep.partial_dependency(compile_args: true)
cuda_version = cpp.get_define(
  'CUDART_VERSION',
  prefix: '#include <cuda_runtime_api.h>',
  dependencies: cuda_headers_dep,
)
if cuda_version.to_int() < 13000
  emulator_suite += {'skip': 'the emulator needs the headers of CUDA 13'}
  subdir_done()
endif

emulator_defaults = {
  'build_by_default': false,
  'override_options': ['optimization=2', 'unity=on', 'unity_size=100'],
}

# It is a shared library that binds to its own functions. Otherwise the linker could give it the
# tests' instrumented copy of an inline function.
emulator_library = shared_library(
  'cuda_emulator',
  'api/device.cpp',
  'api/graph.cpp',
  'api/launch.cpp',
  'api/memory.cpp',
  'api/stream.cpp',
  'gpu/block.cpp',
  'gpu/scheduler.cpp',
  cpp_args: ['-DBOOST_STACKTRACE_LINK', '-ftls-model=initial-exec'],
  link_args: '-Wl,-Bsymbolic-functions',
  dependencies: [boost_dep, cuda_headers_dep, fmt_dep, threads_dep],
  kwargs: emulator_defaults,
)
nvml_library = shared_library(
  'nvidia-ml',
  'api/nvml.cpp',
  soversion: 1,
  dependencies: fmt_dep,
  kwargs: emulator_defaults,
)
access_hooks = static_library(
  'access_hooks',
  'access_hooks.cpp',
  dependencies: cuda_headers_dep,
  kwargs: emulator_defaults,
)

# The compiler calls access_hooks.cpp before every load and store, and changes nothing else.
emulated_args = ['-fsanitize=kernel-address', '-U_FORTIFY_SOURCE']
foreach option : ['asan-instrumentation-with-call-threshold=0', 'asan-stack=0', 'asan-globals=0']
  emulated_args += cpp.get_id() == 'gcc' ? '--param=' + option : '-mllvm=-' + option
endforeach
emulated_args += ['-include', meson.current_source_dir() / 'builtins.hpp', '-fno-strict-aliasing']
# Reports give the kernels' lines. nvcc does not apply these warnings to device code either.
emulated_args += ['-g1', '-Wno-conversion', '-Wno-sign-conversion', '-Wno-unknown-pragmas']
emulated_args += cpp.get_supported_arguments('-Wno-class-memaccess')

emulated_files = []
foreach file : emulated_tests
  emulated_files += files('..' / file)
endforeach
ccl_emulator_tests = executable(
  'ccl-emulator-tests',
  custom_target(input: emulated_files, output: 'emulated_tests.cpp', kwargs: merging),
  'small_queues.cpp',
  cpp_args: emulated_args,
  # The old kind of run path lets dlopen find our NVML before one in LD_LIBRARY_PATH.
  link_args: ['-Wl,--wrap=memcpy,--wrap=memmove,--wrap=memset', '-Wl,--disable-new-dtags'],
  link_whole: access_hooks,
  link_with: [test_main, emulator_library, nvml_library],
  kwargs: test_defaults + {'dependencies': [ccl_compiled_dep, catch_dep, cuda_headers_dep]},
)
emulator_suite += {'program': ccl_emulator_tests, 'needs': [net_plugins, status_tool]}
