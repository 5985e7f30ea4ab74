cmake_minimum_required(VERSION 3.25)
project(moiety VERSION 0.1.0 LANGUAGES CXX)

option(MOIETY_TESTS "Build the tests, the examples and the benchmarks" OFF)
option(MOIETY_PYTHON "Build the Python extension" OFF)
option(MOIETY_WERROR "Treat warnings as errors" OFF)
option(MOIETY_CUDA "Build the CUDA back end, if there is an nvcc that works" ON)
set(MOIETY_CUDA_ARCHITECTURES "" CACHE STRING "The GPUs to compile for, oldest first. Empty: 80, 90, 100 and 120")

set(MOIETY_ONLY "" CACHE STRING "Build only this folder of tests, which has its own compiler: fuzz or emulated")
set(MOIETY_TARGETS "HWY_AVX3|HWY_AVX2|HWY_NEON" CACHE STRING "The kernels to build, besides the portable ones")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Unity builds, since most of the time would go on compiling the same headers again.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
if(NOT DEFINED CACHE{CMAKE_UNITY_BUILD_BATCH_SIZE})
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)
endif()
if(PROJECT_IS_TOP_LEVEL)
  # The engine looks for moiety-worker beside the running program.
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
  endif()
  find_program(CCACHE ccache)
  if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
    # With relative paths, a copy of the checkout gets what the checkout has compiled. pip builds in one.
    set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
  endif()
endif()

# "Same bits" needs every rounding to be the one that the source spells out, so the compiler must not fuse
# a multiply and an add in one copy of a loop and not in another.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wshadow -Wno-missing-field-initializers
                    $<$<BOOL:${MOIETY_WERROR}>:-Werror>)
if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  add_compile_options(-Wno-subobject-linkage)  # GCC takes a joined file for a header.
endif()

# The portable kernels are Highway's scalar ones on every compiler.
set(MOIETY_HIGHWAY_DEFINITIONS "HWY_DISABLED_TARGETS=(~(${MOIETY_TARGETS}|HWY_SCALAR))" HWY_BROKEN_EMU128=1
    HWY_COMPILE_ALL_ATTAINABLE)

if(MOIETY_ONLY)
  enable_testing()
  add_subdirectory(tests/${MOIETY_ONLY})
  return()
endif()

include(cmake/find-nvcc.cmake)
add_subdirectory(src)
if(MOIETY_PYTHON)
  add_subdirectory(python)
endif()
if(MOIETY_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(bench)
  add_subdirectory(tests/cpp)
  if(MOIETY_CUDA_REPORTS AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    add_subdirectory(tests/cuda)
  endif()
endif()
