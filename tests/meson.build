# One line a file. tests/structure fails if a *_test file is missing here.
host_tests = files(
  'address_test.cpp',
  'arguments_test.cpp',
  'bootstrap_test.cpp',
  'calls_test.cpp',
  'connection_test.cpp',
  'element_types_test.cpp',
  'ending_test.cpp',
  'event_loop_test.cpp',
  'failure_test.cpp',
  'from_environment_test.cpp',
  'group_test.cpp',
  'interfaces_test.cpp',
  'joining_test.cpp',
  'launcher_test.cpp',
  'log_test.cpp',
  'overlap_test.cpp',
  'plan_test.cpp',
  'property_test.cpp',
  'rendezvous_test.cpp',
  'request_test.cpp',
  'settings_test.cpp',
  'transfers_test.cpp',
  'transport_test.cpp',
  'unique_id_test.cpp',
)
# These check arithmetic and pure functions, in which ThreadSanitizer has nothing to find.
pure_tests = files(
  'copying_test.cpp',
  'device_queues_test.cpp',
  'discovery_test.cpp',
  'gpu_direct_test.cpp',
  'numerics_test.cpp',
  'reductions_test.cpp',
  'reproducible_test.cpp',
  'routing_test.cpp',
  'schedule_test.cpp',
  'short_floats_test.cpp',
  'siphash_test.cpp',
  'topology_file_test.cpp',
  'vocabulary_test.cpp',
)
gpu_tests = files(
  'gpu/calls_test.cu',
  'gpu/failed_output_test.cu',
  'gpu/failure_test.cu',
  'gpu/numerics_test.cu',
  'gpu/program_test.cu',
  'gpu/property_test.cu',
  'gpu/proxy_test.cu',
)

compat_tests = files(
  'compat/lifecycle_test.cpp',
  'compat/operations_test.cpp',
  'compat/regrouping_test.cpp',
  'compat/teardown_test.cpp',
)

catch_dep = dependency('catch2', required: get_option('tests'), include_type: 'system')
if not catch_dep.found()
  subdir_done()
endif

test_level = get_option('test_optimization')
test_defaults = {
  'build_by_default': false,
  'include_directories': include_directories('.'),
  'override_options': ['optimization=' + test_level],
}
host_defaults = test_defaults + {'dependencies': [whole_ccl_dep, catch_dep]}
sanitizers = '@0@'.format(get_option('b_sanitize'))
if sanitizers.contains('address') or sanitizers.contains('thread')
  host_defaults += {'cpp_args': '-DCCL_TEST_SANITIZED'}
endif
test_main = static_library('test_main', 'support/main.cpp', kwargs: host_defaults)

# Nearly all of a compiler's time goes into the library, so many files share one compilation.
merge = find_program('../scripts/merge_tests.py')
merging = {'command': [merge, '@OUTPUT@', '@INPUT@']}
host_sources = [custom_target(input: host_tests, output: 'host_tests.cpp', kwargs: merging)]
if not sanitizers.contains('thread')
  host_sources += custom_target(input: pure_tests, output: 'pure_tests.cpp', kwargs: merging)
endif

# The tests find their workers beside their own executable.
host_programs = [executable('ccl-tests', host_sources, link_with: test_main, kwargs: host_defaults)]
worker_deps = [whole_ccl_dep]
if verbs_dep.found()
  # As libnccl.so.2 does, so that the RDMA tests cover its loader.
  worker_deps += declare_dependency(dependencies: loaded_verbs_dep, compile_args: '-DCCL_TEST_VERBS')
endif
if have_cuda
  nvtx_dep = declare_dependency(compile_args: ['-idirafter', toolkit / 'include'])
  worker_deps += nvtx_dep
  host_programs += shared_module(
    'range-printer',
    'plugins/range_printer.cpp',
    kwargs: test_defaults + {'dependencies': nvtx_dep},
  )
endif
host_programs += executable(
  'rank_worker',
  'workers/rank_worker.cpp',
  kwargs: host_defaults + {'dependencies': worker_deps},
)
# A plugin declares the interface's structures for itself, which clang would take for other types.
foreign_types = cpp.get_supported_arguments('-fno-sanitize=function')
foreach version : ['6', '7', '8', '9', '10', '11', '12']
  host_programs += shared_module(
    'nccl-net-v' + version,
    'plugins/loopback_net.cpp',
    cpp_args: foreign_types + ['-DCCL_TEST_PLUGIN_VERSION=' + version],
    kwargs: test_defaults,
  )
endforeach
if mpi_dep.found()
  host_programs += executable(
    'mpi_latecomers',
    'workers/mpi_latecomers.cpp',
    kwargs: test_defaults + {'dependencies': [ccl_dep, mpi_dep]},
  )
endif
alias_target('host-tests', host_programs)

gpu_programs = []
if have_cuda
  gpu_defaults = test_defaults + {'dependencies': [ccl_dep, catch_dep, cudart_dep]}
  gpu_args = ['-O' + test_level, '--extended-lambda', '-I' + meson.current_source_dir()]
  catch_includedir = catch_dep.get_variable(pkgconfig: 'includedir', default_value: '/usr/include')
  if catch_includedir != '/usr/include'
    gpu_args += ['-isystem', catch_includedir]
  endif
  merged_gpu_tests = custom_target(input: gpu_tests, output: 'gpu_tests.cu', kwargs: merging)
  # Apart they take nearly twice the work, but finish sooner where there are cores for it.
  few_cores = run_command('nproc', check: true).stdout().strip().to_int() < 6
  gpu_sources = few_cores ? merged_gpu_tests : gpu_tests
  gpu_programs += executable(
    'ccl-gpu-tests',
    cuda_objects.process(gpu_sources, extra_args: gpu_args),
    link_with: test_main,
    kwargs: gpu_defaults,
  )
  alias_target('gpu-tests', gpu_programs)
  # The other programs' device code comes along, which spares nvcc more passes over the library.
  gpu_code = gpu_tests + gpu_benchmarks + files('../examples/cuda_all_reduce.cu')
  checked_gpu_tests = custom_target(
    input: custom_target(input: gpu_code, output: 'gpu_code.cu', kwargs: merging),
    output: 'gpu_code.ptx',
    depfile: 'gpu_code.d',
    command: nvcc_check + gpu_args,
  )
  alias_target('checked-gpu-tests', checked_gpu_tests)
endif
if have_cuda and get_option('compat')
  gpu_programs += executable(
    'ccl-compat-tests',
    custom_target(input: compat_tests, output: 'compat_tests.cpp', kwargs: merging),
    cpp_args: ['-isystem', toolkit / 'include', '-I' + meson.project_source_root() / 'compat'],
    link_with: [test_main, compat_library],
    kwargs: test_defaults + {'dependencies': [ccl_dep, catch_dep, cudart_dep]},
  )
  alias_target('compat-tests', gpu_programs[-1])
endif
alias_target('all-tests', host_programs + gpu_programs)
