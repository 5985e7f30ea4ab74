# The conformance suite alone, for the instruction sets that a build machine may lack: NEON, cross-compiled and
# run under qemu-user, or AVX-512 through SIMDe. It needs no library built for the target: the headers of Highway
# and fmt are enough, and GoogleTest is built from Debian's source.
set(src ${PROJECT_SOURCE_DIR}/src)
set(gtest /usr/src/googletest/googletest)
file(GLOB ops CONFIGURE_DEPENDS ${src}/ops/*.cpp ${src}/ops/cpu/*.cpp)
file(GLOB kernels CONFIGURE_DEPENDS ${src}/ops/cpu/*_kernels.cpp)
file(GLOB tests CONFIGURE_DEPENDS ../cpp/device_test.cpp ../cpp/*_ops_test.cpp)

if(MOIETY_TARGETS STREQUAL HWY_NEON)
  set(backends neon_auto neon_float32)
  set(emulator qemu-aarch64 -cpu neoverse-n1)
  set(kernel_options -O2)
else()
  set(backends avx512_auto avx512_float32 avx512bf16_auto amx_auto)
  list(APPEND tests avx512/amx_test.cpp)
  set(kernel_options -O1 -march=haswell -Wno-psabi -include prelude.h)
  list(TRANSFORM ops REPLACE ".*/isa.cpp" avx512/isa.cpp)
  include_directories(BEFORE avx512)
endif()

add_executable(conformance ${src}/base/dtype.cpp ${src}/base/error.cpp ${src}/base/mapping.cpp
               ${src}/base/thread_pool.cpp ${src}/checkpoint/block_types.cpp ${ops} ${tests}
               ${gtest}/src/gtest-all.cc ${gtest}/src/gtest_main.cc)
set_source_files_properties(${kernels} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "${kernel_options}")
target_include_directories(conformance PRIVATE ${PROJECT_SOURCE_DIR}/include ${src})
target_include_directories(conformance SYSTEM PRIVATE ${gtest} ${gtest}/include)
target_compile_options(conformance PRIVATE -idirafter /usr/include)
target_compile_definitions(conformance PRIVATE FMT_HEADER_ONLY ${MOIETY_HIGHWAY_DEFINITIONS})
target_link_options(conformance PRIVATE -static)

foreach(backend ${backends})
  add_test(NAME ${backend} COMMAND ${emulator} $<TARGET_FILE:conformance> --gtest_filter=*/${backend}:Amx.*)
  set_tests_properties(${backend} PROPERTIES FAIL_REGULAR_EXPRESSION "SKIPPED|Running 0 tests")
endforeach()
