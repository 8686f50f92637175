project(
  'libparcel',
  'c',
  version: '0.2.0',
  license: 'BSD-3-Clause',
  meson_version: '>=1.0.0',
  default_options: ['c_std=c11', 'optimization=3', 'debug=true', 'warning_level=3'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE',
  cc.get_supported_arguments(
    '-Wcast-qual',
    '-Wconversion',
    '-Wformat=2',
    '-Wmissing-prototypes',
    '-Wshadow',
    '-Wstrict-prototypes',
    '-Wundef',
    '-Wvla',
    '-Wwrite-strings',
  ),
  language: 'c',
)

libfabric = dependency('libfabric', version: '>=1.17', include_type: 'system')
hwloc = dependency('hwloc', version: '>=2.1', include_type: 'system')
pmix = dependency('pmix', required: get_option('pmix'), include_type: 'system')
openssl = dependency('libssl', version: '>=1.1.1', required: get_option('openssl'), include_type: 'system')
# The MPIs are only for an example and the comparison.
mpis = {}
foreach name, module : {'openmpi': 'ompi-c', 'mpich': 'mpich'}
  mpi = dependency(module, method: 'pkg-config', required: get_option('mpi'), include_type: 'system')
  if mpi.found()
    mpis += {name: mpi}
  endif
endforeach
foreach name, found : {'LIBFABRIC': libfabric, 'OPENSSL': openssl, 'PMIX': pmix}
  directory = found.found() ? found.get_variable(pkgconfig: 'libdir', default_value: '') : ''
  add_project_arguments('-D@0@_DIRECTORY="@1@"'.format(name, directory), language: 'c')
endforeach
threads = dependency('threads')
dl = dependency('dl')

public_includes = include_directories('include')
private_includes = include_directories('include', 'lib', 'providers')
install_subdir('include/parcel', install_dir: get_option('includedir'))

subdir('providers')
subdir('lib')
subdir('tools')
subdir('man')
subdir('bench')
subdir('examples')
subdir('test')
