# The benchmarks measure the default, header-only build. An unoptimised build is only for testing
# them, so it saves time with the compiled runtime.
unoptimised = get_option('optimization') == '0'
bench_dep = unoptimised ? ccl_compiled_dep : ccl_dep
bench_mode = unoptimised ? [separate] : []
# It also compiles each target's files together, so that their headers are read once.
merged = unoptimised ? ['unity=on', 'unity_size=100'] : []

bench_common = static_library(
  'bench_common',
  ['compare/plan.cpp', 'compare/rounds.cpp', 'perf/layout.cpp'],
  # They call none of the runtime, and so need not parse it.
  cpp_args: separate,
  dependencies: [ccl_dep, cli11_dep, json_dep],
  override_options: merged,
)

perf_common = static_library(
  'perf_common',
  ['perf/cpu.cpp', 'perf/main.cpp', 'perf/options.cpp', 'perf/report.cpp'],
  link_with: bench_common,
  dependencies: [bench_dep, cli11_dep, json_dep],
  override_options: merged,
)
gpu_programs += executable(
  'ccl-perf',
  have_cuda ? cuda_objects.process('perf/cuda.cu', extra_args: [cuda_level, bench_mode]) : 'perf/no_cuda.cpp',
  link_with: perf_common,
  dependencies: [bench_dep, have_cuda ? cudart_dep : []],
)
# Spares ./dev demo minutes of nvcc on a machine that has the toolkit but no GPU.
host_programs += executable(
  'ccl-perf-cpu',
  'perf/no_cuda.cpp',
  link_with: perf_common,
  dependencies: bench_dep,
  build_by_default: false,
)

host_programs += executable(
  'ccl-scale',
  'scale/main.cpp',
  'scale/startup.cpp',
  dependencies: [bench_dep, cli11_dep],
  override_options: merged,
)

host_programs += executable('ccl-links', 'links/main.cpp', dependencies: bench_dep)

# No test runs it, and unoptimised it shows nothing.
executable(
  'ccl-reduce',
  'reduce/main.cpp',
  dependencies: bench_dep,
  build_by_default: not unoptimised,
)

compare_modules = []
foreach module : [
  '__init__', 'cliffs', 'labels', 'launch', 'machine', 'main', 'mps',
  'options', 'plot', 'results', 'rows', 'schedule', 'tables', 'verdicts',
]
  compare_modules += 'compare/ccl_compare' / module + '.py'
endforeach
host_programs += custom_target(
  input: compare_modules,
  output: 'ccl-compare',
  command: [find_program('compare/pack.py'), '@OUTPUT@', '@INPUT@'],
  build_by_default: true,
)

# ccl is compiled once, and linked beside each peer.
compare_host = static_library(
  'compare_host',
  'compare/cpu.cpp',
  dependencies: bench_dep,
  build_by_default: false,
)
if mpi_dep.found()
  host_programs += executable(
    'ccl-compare-cpu',
    ['compare/mpi.cpp', 'compare/no_gloo.cpp'],
    link_with: [compare_host, bench_common],
    dependencies: [bench_dep, mpi_dep],
  )
  host_programs += executable(
    'ccl-solver',
    'solver/main.cpp',
    dependencies: [bench_dep, cli11_dep, mpi_dep],
  )
  host_programs += executable('ccl-split', 'split/main.cpp', dependencies: [bench_dep, mpi_dep])
endif

# Only ./dev bench builds the next programs. It installs two more MPIs into .cache.
foreach name : ['intel-mpi', 'open-mpi-5']
  prefix = meson.project_source_root() / '.cache' / name
  if import('fs').exists(prefix / 'include/mpi.h')
    executable(
      'ccl-compare-' + name,
      ['compare/mpi.cpp', 'compare/no_gloo.cpp'],
      cpp_args: ['-DMPICH_SKIP_MPICXX', '-isystem', prefix / 'include'],
      link_with: [compare_host, bench_common],
      dependencies: [bench_dep, cpp.find_library('mpi', dirs: prefix / 'lib')],
      build_by_default: false,
    )
  endif
endforeach
mpich_dep = dependency('mpich', required: false, include_type: 'system')
if mpich_dep.found()
  executable(
    'ccl-compare-mpich',
    ['compare/mpi.cpp', 'compare/no_gloo.cpp'],
    cpp_args: '-DMPICH_SKIP_MPICXX',
    link_with: [compare_host, bench_common],
    dependencies: [bench_dep, mpich_dep],
    build_by_default: false,
  )
endif
# Meson's own checks would remember a miss after Gloo has been installed.
find_gloo = ['-E', '-xc++', '-include', 'gloo/config.h', '/dev/null']
if run_command(cpp.cmd_array(), find_gloo, check: false).returncode() == 0 and mpi_dep.found()
  executable(
    'ccl-compare-gloo',
    ['compare/mpi.cpp', 'compare/gloo.cpp'],
    link_with: [compare_host, bench_common],
    dependencies: [bench_dep, mpi_dep, cpp.find_library('gloo')],
    build_by_default: false,
  )
endif

# These link the compiled runtime at every level, so that a change to a kernel rebuilds little.
if have_cuda
  compare_device = static_library(
    'compare_device',
    cuda_objects.process('compare/cuda.cu', extra_args: [cuda_level, separate]),
    build_by_default: false,
  )
  variants = {'': [], '-bf16': '-DBENCH_BFLOAT16', '-delayed': '-DCCL_FLAG_DELAY_NS=2500'}
  foreach suffix, flags : variants
    program = executable(
      'ccl-compare-cuda' + suffix,
      cuda_objects.process('compare/device_ccl.cu', extra_args: [cuda_level, separate, flags]),
      link_with: [compare_device, bench_common],
      dependencies: [ccl_compiled_dep, cudart_dep],
      # For cuBLAS.
      build_rpath: toolkit / 'lib64',
      build_by_default: suffix == '',
    )
    gpu_programs += suffix == '' ? program : []
  endforeach
  gpu_program_sources += files('compare/cuda.cu', 'compare/device_ccl.cu', 'perf/cuda.cu')
endif
