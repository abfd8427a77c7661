project(
  'ccl',
  'cpp',
  version: run_command(
    'sed', '-n', 's/.* version = "\\(.*\\)";/\\1/p', files('include/ccl/version.hpp'),
    check: true,
  ).stdout().strip(),
  meson_version: '>=1.0',
  default_options: [
    'cpp_std=c++20',
    'buildtype=release',
    'warning_level=2',
    'werror=true',
    'libdir=lib',
  ],
)

cpp = meson.get_compiler('cpp')

# What an embedded build leaves out. CMakeLists.txt has the same table.
switches = {
  'environment': '-DCCL_NO_ENV',
  'logging': '-DCCL_NO_LOG',
  'exceptions': '-fno-exceptions',
  'rtti': '-fno-rtti',
}
ccl_flags = []
foreach option, flag : switches
  ccl_flags += get_option(option) ? [] : [flag]
endforeach

threads_dep = dependency('threads')
ccl_include = include_directories('include')
warnings = ['-Wpedantic', '-Wshadow', '-Wconversion']

if get_option('torch')
  subdir('bindings/torch')
  subdir_done()
endif

fmt_dep = get_option('logging') ? dependency('fmt', version: '>=9', include_type: 'system') : []
ccl_dep = declare_dependency(
  include_directories: ccl_include,
  compile_args: ccl_flags,
  dependencies: [fmt_dep, threads_dep],
)
meson.override_dependency('ccl', ccl_dep)

# A parent project pays only for the parts that it asks for.
cuda_option = get_option('cuda').disable_auto_if(meson.is_subproject())
verbs_option = get_option('verbs').disable_auto_if(meson.is_subproject())

nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: cuda_option)
have_cuda = nvcc.found()
toolkit = '/usr/local/cuda'
if have_cuda
  toolkit = run_command('realpath', '-m', nvcc.full_path() / '../..', check: true).stdout().strip()
  # The static runtime, so that a program runs on any machine that has a driver.
  cudart_dep = [
    cpp.find_library('cudart_static', dirs: [toolkit / 'lib64', toolkit / 'lib']),
    cpp.find_library('dl', required: false),
    cpp.find_library('rt', required: false),
  ]
  ccl_cuda_dep = declare_dependency(
    compile_args: toolkit == '/usr' ? [] : ['-isystem' + toolkit / 'include'],
    dependencies: [ccl_dep, cudart_dep],
  )
  meson.override_dependency('ccl-cuda', ccl_cuda_dep)
endif

verbs_dep = dependency('libibverbs', version: '>=1.12', required: verbs_option)
if verbs_dep.found()
  ccl_verbs_dep = declare_dependency(dependencies: [ccl_dep, verbs_dep])
  meson.override_dependency('ccl-verbs', ccl_verbs_dep)
endif

# A warning of a newer compiler must not stop someone who only installs.
werror = get_option('werror') and get_option('programs')
installed_options = ['werror=' + werror.to_string()]

add_project_arguments(warnings, language: 'cpp')

# An unoptimised build is only for testing. Without a sanitizer, nothing else checks its indices.
if get_option('programs') and get_option('optimization') == '0' and '@0@'.format(get_option('b_sanitize')) in ['none', '[]']
  add_project_arguments('-D_GLIBCXX_ASSERTIONS', language: 'cpp')
endif

# At -O3 GCC sees an overflow inside fmt 9's own headers that is not there.
fmt_workaround = []
if cpp.get_id() == 'gcc' and get_option('logging') and fmt_dep.version().version_compare('<10')
  fmt_workaround = ['-Wno-stringop-overflow', '-Wno-array-bounds']
endif
add_project_arguments(fmt_workaround, language: 'cpp')

# The runtime, compiled once. The kernels stay in the user's files, so this needs no nvcc.
separate = '-DCCL_SEPARATE_COMPILATION'
# At the top level, each switch of an embedded build implies headers_only.
has_runtime = not get_option('headers_only') and (meson.is_subproject() or ccl_flags == [])
installs_runtime = has_runtime and not meson.is_subproject()
if has_runtime
  ccl_library = static_library(
    'ccl',
    'include/ccl/impl/src.cpp',
    have_cuda ? 'include/ccl/impl/src_cuda.cpp' : [],
    cpp_args: [separate, '-ffunction-sections'],
    dependencies: have_cuda ? ccl_cuda_dep.partial_dependency(compile_args: true, includes: true) : ccl_dep,
    override_options: ['cpp_std=c++20'] + installed_options,
    pic: true,
    build_by_default: installs_runtime,
    install: installs_runtime,
  )
  ccl_compiled_dep = declare_dependency(compile_args: separate, link_with: ccl_library, dependencies: ccl_dep)
  meson.override_dependency('ccl-compiled', ccl_compiled_dep)
endif

if meson.is_subproject()
  subdir_done()
endif

install_subdir('include/ccl', install_dir: get_option('includedir'))
install_subdir('kernels', install_dir: get_option('includedir') / 'ccl')
subdir('cmake')

if get_option('programs')
  assert(ccl_flags == [], 'the programs need environment, logging, exceptions and rtti')
  assert(not get_option('headers_only'), 'programs and headers_only exclude each other')
elif get_option('headers_only') or ccl_flags != []
  subdir_done()
endif

nvidia_smi = find_program('nvidia-smi', required: false)
have_gpu = nvidia_smi.found() and run_command(nvidia_smi, '-L', check: false).returncode() == 0

# nvcc runs as a generator of objects. Meson 1.0's own CUDA support would not rebuild them when a
# header changes, and would pass -G in a debug build, which makes kernels too slow to wait for.
if have_cuda
  gpu_arch = get_option('gpu_arch')
  if gpu_arch == 'auto'
    gpu_arch = have_gpu ? 'native' : 'sm_90'
  endif

  # -Wpedantic would reject the line markers that nvcc emits.
  nvcc_args = ['-std=c++20', '-arch=' + gpu_arch, '-Xcompiler=-Wall,-Wextra,-Wshadow,-Wconversion']
  foreach flag : fmt_workaround
    nvcc_args += '-Xcompiler=' + flag
  endforeach
  if werror
    nvcc_args += ['-Werror=all-warnings', '-Xcompiler=-Werror']
  endif
  nvcc_args += '-I' + meson.current_source_dir() / 'include'
  fmt_includedir = fmt_dep.get_variable(pkgconfig: 'includedir', default_value: '/usr/include')
  if fmt_includedir != '/usr/include'
    nvcc_args += ['-isystem', fmt_includedir]
  endif
  cuda_objects = generator(
    nvcc,
    output: '@PLAINNAME@.o',
    depfile: '@PLAINNAME@.d',
    arguments: nvcc_args + ['@EXTRA_ARGS@', '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
  )
  # nvcc takes only numbered levels. They apply to host code; device code is always optimised.
  level = get_option('optimization')
  cuda_level = '-O' + {'plain': '0', 'g': '0', 's': '2'}.get(level, level)
endif

# Like verbs_dep, but libibverbs is loaded when it is first needed.
if verbs_dep.found()
  loaded_verbs_dep = declare_dependency(
    sources: files('compat/verbs.cpp'),
    dependencies: [
      verbs_dep.partial_dependency(compile_args: true),
      cpp.find_library('dl', required: false),
    ],
  )
endif

# Only the tools and the benchmarks need these two, so the rest installs without them.
cli11_dep = dependency('CLI11', version: '>=2.1', required: false, include_type: 'system')
json_dep = dependency('nlohmann_json', version: '>=3.9', required: false, include_type: 'system')
have_program_libraries = cli11_dep.found() and json_dep.found()
if not have_program_libraries
  warning(
    'ccl-info, ccl-status and the benchmarks are left out, since they need CLI11 and nlohmann-json',
    '(Debian and Ubuntu: libcli11-dev nlohmann-json3-dev).',
  )
endif

installed_programs = [ccl_library]
if have_program_libraries
  subdir('tools')
endif
if have_cuda and get_option('compat')
  subdir('compat')
  installed_programs += compat_library
endif
summary('libnccl.so.2', have_cuda and get_option('compat') ? 'for ' + gpu_arch : 'no')

if not get_option('programs')
  subdir_done()
endif

# Asked for by name: the benchmark's launch flags are Open MPI's, whatever `mpicc` points to.
mpi_dep = dependency('ompi-c', required: get_option('mpi'), include_type: 'system')
if mpi_dep.found()
  mpi_dep = declare_dependency(dependencies: mpi_dep, compile_args: '-DOMPI_SKIP_MPICXX')
endif

# The `programs` suite runs these. It builds the second list only where there is a GPU.
host_programs = []
gpu_programs = []
# Without a GPU, nvcc only checks these files.
gpu_program_sources = []
if have_program_libraries
  host_programs += [ccl_info, ccl_status]
  subdir('bench')
endif
subdir('examples')
subdir('tests')

summary({'CUDA': have_cuda ? gpu_arch : 'no', 'Open MPI': mpi_dep.found() ? 'yes' : 'no'})
