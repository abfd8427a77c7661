# The Python package ccl_torch. `pip install .` at the root builds this and nothing else.
python = import('python').find_installation(pure: false)

found = run_command(python, files('find_torch.py'), check: false)
if found.returncode() != 0
  error(found.stderr())
endif
lines = found.stdout().strip().split('\n')
torch_version = lines[0]
torch_libraries = lines[1]
torch_headers = ['-isystem' + lines[2], '-isystem' + lines[3]]

# PyTorch comes with fmt's headers, so the user needs no fmt.
arguments = ['-DCCL_SEPARATE_COMPILATION', '-DFMT_HEADER_ONLY', '-DCCL_NO_NVTX', torch_headers]
# backend.hpp overrides one function that only some versions of PyTorch have.
arguments += cpp.get_supported_arguments('-Wno-inconsistent-missing-override')

python.extension_module(
  '_native',
  'module.cpp',
  'calls.cpp',
  'scheduler.cpp',
  'steps.cpp',
  'view.cpp',
  '../../include/ccl/impl/src.cpp',
  cpp_args: [arguments, warnings],
  include_directories: ccl_include,
  dependencies: threads_dep,
  # The module is loaded after PyTorch, so it needs no search path for these.
  link_args: ['-L' + torch_libraries, '-lc10', '-ltorch_cpu', '-ltorch_python'],
  subdir: 'ccl_torch',
  install: true,
)

python.install_sources(
  'ccl_torch/__init__.py',
  'ccl_torch/backend.py',
  'ccl_torch/rendezvous.py',
  subdir: 'ccl_torch',
)
configure_file(
  output: 'torch_version.txt',
  command: ['echo', torch_version],
  capture: true,
  install_dir: python.get_install_dir(subdir: 'ccl_torch'),
  install_tag: 'python-runtime',
)
