# Sets MOIETY_HAS_CUDA if there is an nvcc that can build the kernels, and then MOIETY_NVCC_FLAGS and
# MOIETY_CUDA_HEADERS too. An nvcc that cannot must not stop a user who has only CPUs in mind.
set(MOIETY_HAS_CUDA OFF)
# pip hides a build's output, so the Makefile shows this file.
set(nvcc_warning_file ${PROJECT_BINARY_DIR}/nvcc-warning.txt)
file(REMOVE ${nvcc_warning_file})

if(MOIETY_CUDA)
  find_program(MOIETY_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
endif()
if(NOT MOIETY_CUDA OR NOT MOIETY_NVCC)
  message(STATUS "Building without the CUDA back end")
  return()
endif()

# An older nvcc lacks the later targets. PTX does not stand in for them everywhere: a driver cannot compile that
# of a newer nvcc than its own.
if(NOT MOIETY_CUDA_ARCHITECTURES)
  execute_process(COMMAND ${MOIETY_NVCC} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
  set(MOIETY_CUDA_ARCHITECTURES 80 90)
  foreach(architecture 100 120)
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND MOIETY_CUDA_ARCHITECTURES ${architecture})
    endif()
  endforeach()
endif()

# No multiply and add are fused, as on the CPU. The driver compiles the newest target's PTX for later GPUs.
set(MOIETY_NVCC_FLAGS -std=c++20 --expt-relaxed-constexpr --fmad=false)
foreach(architecture ${MOIETY_CUDA_ARCHITECTURES})
  list(APPEND MOIETY_NVCC_FLAGS -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
# The oldest target's PTX serves every later GPU that has no code of its own, such as sm_110.
list(GET MOIETY_CUDA_ARCHITECTURES 0 oldest)
list(APPEND MOIETY_NVCC_FLAGS -gencode=arch=compute_${oldest},code=compute_${oldest})

# The trial includes the standard headers that the kernels do, since nvcc may fail on a newer libstdc++.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/nvcc-trial.cu CONTENT [=[
#include <algorithm>
#include <bit>
#include <iterator>
#include <string_view>
__global__ void Trial(float* x) { *x = std::max(*x, std::bit_cast<float>(1)); }
]=])
execute_process(COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${MOIETY_NVCC} ${MOIETY_NVCC_FLAGS} -c nvcc-trial.cu -o nvcc-trial.o
                WORKING_DIRECTORY ${PROJECT_BINARY_DIR}
                RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)

file(REAL_PATH ${MOIETY_NVCC} nvcc)
cmake_path(GET nvcc PARENT_PATH tools)
find_path(MOIETY_CUDA_HEADERS cuda.h HINTS ${tools}/../include ${tools}/../targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include
          NO_CACHE)

if(NOT status EQUAL 0)
  string(REGEX MATCH "[^\n]*(error|fatal)[^\n]*" first_error "${output}")
  set(problem "cannot compile the kernels (${status}). ${first_error}")
elseif(NOT MOIETY_CUDA_HEADERS)
  set(problem "has no cuda.h beside it.")
else()
  set(MOIETY_HAS_CUDA ON)
  return()
endif()
set(warning "Building without the CUDA back end: ${MOIETY_NVCC} ${problem}")
if(MOIETY_WERROR)
  # The checks must not lose the CUDA tests unnoticed.
  message(FATAL_ERROR "${MOIETY_NVCC} ${problem} To go on without CUDA, pass -DMOIETY_CUDA=OFF.")
endif()
file(WRITE ${nvcc_warning_file} "${warning}\n")
message(WARNING "${warning}")
