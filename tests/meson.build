# Each test file is one test for Meson, and has one line here. structure/builds_test.py checks that.
host_tests = [
  'bootstrap_test.cpp',
  'connection_test.cpp',
  'ending_test.cpp',
  'event_loop_test.cpp',
  'failure_test.cpp',
  'from_environment_test.cpp',
  'group_test.cpp',
  'grow_test.cpp',
  'host_threads_test.cpp',
  'joining_test.cpp',
  'launcher_test.cpp',
  'log_test.cpp',
  'memory_links_test.cpp',
  'overlap_test.cpp',
  'property_test.cpp',
  'rendezvous_test.cpp',
  'request_test.cpp',
  'scan_test.cpp',
  'tags_test.cpp',
  'transfers_test.cpp',
  'subflow_test.cpp',
  'transport_test.cpp',
]
# These check arithmetic, arguments and pure functions. They would show ThreadSanitizer nothing new.
pure_tests = [
  'address_test.cpp',
  'arguments_test.cpp',
  'calls_test.cpp',
  'copying_test.cpp',
  'cost_model_test.cpp',
  'device_queues_test.cpp',
  'discovery_test.cpp',
  'element_types_test.cpp',
  'gpu_direct_test.cpp',
  'interfaces_test.cpp',
  'norm_lines_test.cpp',
  'numerics_test.cpp',
  'plan_test.cpp',
  'rails_test.cpp',
  'reductions_test.cpp',
  'reproducible_test.cpp',
  'routing_test.cpp',
  'schedule_test.cpp',
  'settings_test.cpp',
  'short_floats_test.cpp',
  'siphash_test.cpp',
  'topology_file_test.cpp',
  'unique_id_test.cpp',
  'values_test.cpp',
  'vocabulary_test.cpp',
]
gpu_tests = [
  'gpu/calls_test.cu',
  'gpu/device_counts_test.cu',
  'gpu/elastic_test.cu',
  'gpu/failed_output_test.cu',
  'gpu/failure_test.cu',
  'gpu/host_queues_test.cu',
  'gpu/many_ranks_test.cu',
  'gpu/norm_test.cu',
  'gpu/numerics_test.cu',
  'gpu/orders_test.cu',
  'gpu/program_test.cu',
  'gpu/property_test.cu',
  'gpu/proxy_test.cu',
  'gpu/status_test.cu',
  'gpu/window_test.cu',
]
emulator_tests = [
  'emulator/drivers_test.cu',
  'emulator/litmus_test.cu',
  'emulator/plugin_test.cu',
  'emulator/rails_test.cu',
]
compat_tests = [
  'compat/lifecycle_test.cpp',
  'compat/operations_test.cpp',
  'compat/regrouping_test.cpp',
  'compat/teardown_test.cpp',
]
# These have classes that set `under_sanitizers`.
sanitized_fault_tests = [
  'faults/chaos_test.py',
  'faults/diagnosis_test.py',
  'faults/joining_test.py',
  'faults/network_test.py',
  'faults/plugin_test.py',
  'faults/proxy_test.py',
  'faults/relatives_test.py',
  'faults/shrink_test.py',
  'faults/trace_test.py',
]
other_fault_tests = [
  'faults/check_test.py',
  'faults/firewall_test.py',
  'faults/grow_test.py',
  'faults/launch_test.py',
  'faults/limits_test.py',
  'faults/process_test.py',
  'faults/profiler_test.py',
  'faults/rails_test.py',
  'faults/status_test.py',
  'faults/striping_test.py',
  'faults/verbs_loader_test.py',
]
compat_python_tests = [
  'compat/clients_test.py',
  'compat/installed_test.py',
  'compat/library_test.py',
  'compat/torch_test.py',
]
structure_tests = [
  'structure/builds_test.py',
  'structure/embedded_test.py',
  'structure/headers_test.py',
  'structure/layers_test.py',
  'structure/misuse_test.py',
  'structure/snippets_test.py',
  'structure/tools_test.py',
]
packaging_tests = [
  'packaging/compiled_test.py',
  'packaging/dlopen_test.py',
  'packaging/install_test.py',
  'packaging/macros_test.py',
  'packaging/ways_test.py',
]
portability_tests = [
  'portability/architectures_test.py',
  'portability/compilers_test.py',
  'portability/reductions_test.py',
]
program_tests = [
  'programs/compare_test.py',
  'programs/info_test.py',
  'programs/programs_test.py',
]
torch_tests = [
  'torch/calls_test.py',
  'torch/faults_test.py',
  'torch/training_test.py',
]

catch_dep = dependency('catch2', required: get_option('tests'), include_type: 'system')
pytest = find_program('pytest', native: true, required: get_option('tests'))
if not catch_dep.found() or not pytest.found()
  warning('No tests are defined, since they need Catch2 and pytest.')
  subdir_done()
endif

test_level = get_option('test_optimization')
test_defaults = {
  'build_by_default': false,
  'include_directories': include_directories('.'),
  'override_options': ['optimization=' + test_level],
}
private_headers = meson.current_source_dir() / 'support/private_headers.hpp'
# NVTX comes with the CUDA toolkit. The tests must find it if the runtime does.
nvtx_dep = declare_dependency(compile_args: have_cuda ? ['-idirafter', toolkit / 'include'] : [])
runtime_dep = declare_dependency(
  compile_args: ['-include', private_headers],
  dependencies: [ccl_compiled_dep, nvtx_dep],
)
host_defaults = test_defaults + {'dependencies': [runtime_dep, catch_dep]}
sanitizers = '@0@'.format(get_option('b_sanitize'))
sanitized = sanitizers.contains('address') or sanitizers.contains('thread')
if sanitized
  thread = sanitizers.contains('thread') ? ['-DCCL_TEST_THREAD_SANITIZED'] : []
  host_defaults += {'cpp_args': ['-DCCL_TEST_SANITIZED', thread]}
endif
# Nearly all of it is Catch2's own code, which is slow to compile sanitized and is not under test.
test_main = static_library(
  'test_main',
  'support/main.cpp',
  cpp_args: '-fno-sanitize=all',
  kwargs: test_defaults + {'dependencies': catch_dep},
)

few_cores = run_command('nproc', check: true).stdout().strip().to_int() < 6
# Most of a file's compile time goes into Catch2 and the headers, so many files share a compilation.
merge = find_program('../scripts/merge_tests.py')
merging = {'command': [merge, '@OUTPUT@', '@INPUT@']}
host_files = host_tests + (sanitizers.contains('thread') ? [] : pure_tests)
if get_option('asan_follows')
  # Only these do more without a sanitizer.
  host_files = run_command('grep', '-l', 'CCL_TEST_SANITIZED', host_files, check: true).stdout().split()
endif
host_sources = []
host_units = {'host_tests.cpp': host_files}
if not few_cores and host_files == host_tests + pure_tests
  host_units = {'host_tests.cpp': host_tests, 'pure_tests.cpp': pure_tests}
endif
foreach unit, inputs : host_units
  host_sources += custom_target(input: inputs, output: unit, kwargs: merging)
endforeach

# The tests find their workers beside their own executable.
ccl_tests = executable(
  'ccl-tests',
  host_sources,
  # The runtime comes first, so that the linker takes its sanitized copy of an inline function.
  link_with: [ccl_library, test_main],
  kwargs: host_defaults,
)
test_programs = [ccl_tests]
worker_deps = [runtime_dep]
if verbs_dep.found()
  # As libnccl.so.2 does, so that the RDMA tests cover its loader.
  loader = static_library(
    'verbs_loader',
    kwargs: test_defaults + {'dependencies': [ccl_compiled_dep, loaded_verbs_dep]},
  )
  worker_deps += declare_dependency(
    link_with: loader,
    dependencies: verbs_dep.partial_dependency(compile_args: true),
    compile_args: '-DCCL_TEST_VERBS',
  )
  test_programs += shared_module(
    'verbs-spy',
    'plugins/verbs_spy.cpp',
    kwargs: test_defaults + {'dependencies': verbs_dep},
  )
endif
if have_cuda
  test_programs += shared_module(
    'range-printer',
    'plugins/range_printer.cpp',
    kwargs: test_defaults + {'dependencies': nvtx_dep},
  )
endif
test_programs += executable(
  'rank_worker',
  'workers/rank_worker.cpp',
  kwargs: host_defaults + {'dependencies': worker_deps},
)
# A plugin declares the interface's structures for itself, which clang would take for other types.
foreign_types = cpp.get_supported_arguments('-fno-sanitize=function')
net_plugins = []
foreach version : ['6', '7', '8', '9', '10', '11', '12']
  net_plugins += shared_module(
    'nccl-net-v' + version,
    'plugins/loopback_net.cpp',
    cpp_args: foreign_types + ['-DCCL_TEST_PLUGIN_VERSION=' + version],
    kwargs: test_defaults,
  )
endforeach
test_programs += net_plugins
if mpi_dep.found()
  test_programs += executable(
    'mpi_latecomers',
    'workers/mpi_latecomers.cpp',
    kwargs: test_defaults + {'dependencies': [ccl_compiled_dep, mpi_dep]},
  )
  test_programs += executable(
    'beside_mpi',
    'workers/beside_mpi.cpp',
    kwargs: test_defaults + {'dependencies': [ccl_compiled_dep]},
  )
endif

status_tool = have_program_libraries ? ccl_status : []
gpu_suite = {'skip': 'no CUDA toolkit'}
compat_suite = {'skip': 'no CUDA toolkit, or -Dcompat=false'}
if have_cuda
  gpu_defaults = test_defaults + {'dependencies': [ccl_compiled_dep, catch_dep, cudart_dep]}
  gpu_args = ['-O' + test_level, '--extended-lambda', separate, '-I' + meson.current_source_dir()]
  catch_includedir = catch_dep.get_variable(pkgconfig: 'includedir', default_value: '/usr/include')
  if catch_includedir != '/usr/include'
    gpu_args += ['-isystem', catch_includedir]
  endif
  merged_gpu_tests = custom_target(input: gpu_tests, output: 'gpu_tests.cu', kwargs: merging)
  # Apart they take nearly twice the work, but finish sooner where there are cores for it.
  gpu_sources = few_cores ? merged_gpu_tests : gpu_tests
  ccl_gpu_tests = executable(
    'ccl-gpu-tests',
    cuda_objects.process(gpu_sources, extra_args: gpu_args),
    link_with: test_main,
    kwargs: gpu_defaults,
  )
  # Without a GPU, nvcc's front end checks the host and device code in a fraction of the time of a
  # build. The other programs' code is included, so that nvcc reads the headers once.
  gpu_code = gpu_tests + gpu_program_sources
  checked_gpu_tests = custom_target(
    input: custom_target(input: gpu_code, output: 'gpu_code.cu', kwargs: merging),
    output: 'gpu_code.ptx',
    depfile: 'gpu_code.d',
    command: [
      [nvcc, nvcc_args, gpu_args, '-ptx', '-fdevice-syntax-only'],
      ['-MD', '-MF', '@DEPFILE@', '@INPUT@', '-o', '@OUTPUT@'],
    ],
  )
  gpu_suite = {'skip': 'no GPU', 'needs': checked_gpu_tests}
  if have_gpu
    gpu_suite = {'program': ccl_gpu_tests, 'needs': status_tool}
  endif
endif
if have_cuda and get_option('compat')
  ccl_compat_tests = executable(
    'ccl-compat-tests',
    custom_target(input: compat_tests, output: 'compat_tests.cpp', kwargs: merging),
    cpp_args: ['-isystem', toolkit / 'include', '-I' + meson.project_source_root() / 'compat'],
    link_with: [test_main, compat_library],
    kwargs: test_defaults + {'dependencies': [ccl_dep, catch_dep, cudart_dep]},
  )
  compat_suite = {'program': ccl_compat_tests, 'needs': status_tool}
endif

subdir('emulator')

test_env = {
  'DEV_BUILD': meson.project_build_root(),
  'CCL_SOCKET_IFNAME': 'lo',
  # Meson would have malloc fill every block, which touches the memory of the gigabyte cases.
  'MALLOC_PERTURB_': '0',
  'TSAN_OPTIONS': 'halt_on_error=1',
  'UBSAN_OPTIONS': 'halt_on_error=1:print_stacktrace=1',
}

# Each suite is a list of groups of files. A group's keys are:
#   files    its test files
#   program  the Catch2 program that holds the cases of its C++ files
#   needs    what else must be built first
#   skip     why this machine cannot run it
#   alone    whether nothing may run beside it, since it uses the GPU or its ranks spin
#   wrapper  a command that starts pytest
#   pytest   another pytest than the one in PATH
#   args     more options for pytest; conftest.py defines them
# Meson starts the tests in this order, so the long ones come first.
host_group = {'files': host_files, 'program': ccl_tests, 'needs': test_programs}
if meson.is_cross_build()
  test_env += {
    'TEST_EMULATOR': find_program('qemu-aarch64', native: true).full_path(),
    'QEMU_LD_PREFIX': '/usr/aarch64-linux-gnu',
  }
  suites = {'portability': [host_group]}
elif sanitized
  # The sanitizers of GCC 12 and 13 cannot start under the widest address randomisation.
  fixed_layout = ['setarch', '-R']
  if run_command(fixed_layout, 'true', check: false).returncode() != 0
    fixed_layout = []
  endif
  shared = {'needs': test_programs, 'wrapper': fixed_layout}
  suite = sanitizers.contains('thread') ? 'tsan' : 'asan'
  suites = {
    suite: [
      shared + {'files': sanitized_fault_tests, 'args': '--sanitized'},
      shared + {'files': host_files, 'program': ccl_tests},
    ],
  }
else
  rdma_group = {'needs': test_programs, 'alone': true, 'wrapper': files('faults/in_rdma_guest.sh')}
  if not verbs_dep.found()
    rdma_group = {'skip': 'no rdma-core'}
  endif
  programs = [test_programs, host_programs, have_gpu ? gpu_programs : []]
  subdir('torch')
  suites = {
    'rdma': [rdma_group + {'files': ['faults/rdma_test.py']}],
    'programs': [{'files': program_tests, 'needs': programs, 'alone': true}],
    'emulator': [emulator_suite],
    'gpu': [gpu_suite + {'files': gpu_tests + ['gpu/chaos_test.py'], 'alone': have_gpu}],
    'compat': [
      compat_suite + {'files': compat_tests, 'alone': have_gpu},
      {'files': compat_python_tests, 'needs': installed_programs, 'alone': have_gpu},
    ],
    'torch': [torch_suite],
    'packaging': [{'files': packaging_tests}],
    'structure': [{'files': structure_tests}],
    'faults': [
      {'files': other_fault_tests, 'needs': [test_programs, have_program_libraries ? [ccl_info, ccl_status] : []]},
      {
        'files': sanitized_fault_tests,
        'needs': test_programs,
        'args': get_option('asan_follows') ? '--asan-follows' : [],
      },
    ],
    'host': [host_group],
    'portability': [{'files': portability_tests, 'alone': true}],
  }
  # It is slow, so it runs only if it is named.
  add_test_setup('usual', exclude_suites: 'portability', is_default: true)
endif

env = find_program('env', native: true)
foreach suite, groups : suites
  # Meson has no empty alias, and Meson 1.0 builds everything for a test that needs nothing.
  needs = [test_main]
  foreach group : groups
    args = ['-p', 'no:terminal', '--tap', group.get('args', [])]
    if 'skip' in group
      args += '--skip=' + group['skip']
    elif 'program' in group
      args += ['--program=' + group['program'].full_path(), '--catch-version=' + catch_dep.version()]
    endif
    needs += [group.get('program', []), group.get('needs', [])]
    foreach file : group['files']
      test(
        file,
        env,
        args: [group.get('wrapper', []), group.get('pytest', pytest.full_path()), args, 'tests' / file],
        suite: suite,
        protocol: 'tap',
        depends: needs,
        env: test_env,
        workdir: meson.project_source_root(),
        is_parallel: not group.get('alone', false),
        # Each case has a shorter limit of its own.
        timeout: 3600,
      )
    endforeach
  endforeach
  alias_target(suite + '-tests', needs)
endforeach
