# fastrl._cuda: the GPU kernels and their emulation on the host. Optional, and free of libtorch.

set(FASTRL_CUDA AUTO CACHE STRING "Build fastrl._cuda: AUTO (if nvcc works), ON or OFF")
set(cuda_wanted "${FASTRL_CUDA}")
if(cuda_wanted STREQUAL "AUTO" AND NOT "$ENV{FASTRL_CUDA}" STREQUAL "")
  set(cuda_wanted "$ENV{FASTRL_CUDA}")
endif()
string(TOUPPER "${cuda_wanted}" cuda_wanted)
if(NOT cuda_wanted MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "FASTRL_CUDA is '${cuda_wanted}'; expected AUTO, ON or OFF")
endif()

macro(do_without_cuda reason)
  if(cuda_wanted STREQUAL "ON")
    message(FATAL_ERROR "FASTRL_CUDA is ON, but ${reason}")
  endif()
  message(STATUS "Building without fastrl._cuda: ${reason}")
  return()
endmacro()

if(cuda_wanted STREQUAL "OFF")
  do_without_cuda("FASTRL_CUDA is OFF")
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE) # So that the next configure looks again.
  do_without_cuda("no working nvcc was found; put it on PATH, or name it in CUDACXX")
endif()

# enable_language fills in a default, after which the user's own choice cannot be told from it.
if(NOT DEFINED FASTRL_CUDA_ARCHITECTURES)
  set(FASTRL_CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CACHE INTERNAL "")
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0)
  do_without_cuda("nvcc is ${CMAKE_CUDA_COMPILER_VERSION}, and 12.0 or later is needed")
endif()

# A binary also serves the later minor versions of its generation. The driver compiles the PTX of
# 90 for any other newer GPU.
set(architectures 75-real 80-real 90)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND architectures 100-real 120-real)
endif()
if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(architectures "$ENV{CUDAARCHS}")
elseif(FASTRL_CUDA_ARCHITECTURES)
  set(architectures "${FASTRL_CUDA_ARCHITECTURES}")
endif()

# The options replace the directory's, which are for the C++ compiler. The kernels keep to C++17,
# because CMake cannot ask nvcc for 20 before 3.25.2.
add_library(cuda_stream STATIC csrc/cuda/stream.cu)
set_target_properties(cuda_stream PROPERTIES
  COMPILE_OPTIONS "--expt-relaxed-constexpr;--threads=0"
  CUDA_ARCHITECTURES "${architectures}"
  CUDA_RUNTIME_LIBRARY Static
  CUDA_STANDARD 17
  CUDA_VISIBILITY_PRESET hidden
)

pybind11_add_module(_cuda NO_EXTRAS
  csrc/bindings/cuda/module.cpp
  csrc/cuda/emulator.cpp
  csrc/cuda/replay.cpp
)
set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static UNITY_BUILD ON)
target_compile_definitions(_cuda PRIVATE FASTRL_CUDA_TOOLKIT="${CMAKE_CUDA_COMPILER_VERSION}")
target_link_libraries(_cuda PRIVATE cuda_stream)
# Torch brings a CUDA runtime of its own, and neither may see the other's symbols.
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _cuda DESTINATION fastrl)
