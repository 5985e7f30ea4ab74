# The conformance suite alone, cross-compiled, and run under qemu-user. It needs no library built for Arm: the
# headers of Highway and fmt are enough, and GoogleTest is built from Debian's source.
set(src ${PROJECT_SOURCE_DIR}/src)
set(gtest /usr/src/googletest/googletest)
file(GLOB_RECURSE ops CONFIGURE_DEPENDS ${src}/ops/*.cpp)
file(GLOB kernels CONFIGURE_DEPENDS ${src}/ops/cpu/*_kernels.cpp)
file(GLOB tests CONFIGURE_DEPENDS ../cpp/device_test.cpp ../cpp/*_ops_test.cpp)
add_executable(conformance ${src}/base/dtype.cpp ${src}/base/error.cpp ${src}/base/mapping.cpp
               ${src}/base/thread_pool.cpp ${ops} ${tests} ${gtest}/src/gtest-all.cc ${gtest}/src/gtest_main.cc)
set_source_files_properties(${kernels} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O2)
target_include_directories(conformance PRIVATE ${PROJECT_SOURCE_DIR}/include ${src})
target_include_directories(conformance SYSTEM PRIVATE ${gtest} ${gtest}/include)
target_compile_options(conformance PRIVATE -idirafter /usr/include)
target_compile_definitions(conformance PRIVATE FMT_HEADER_ONLY ${MOIETY_HIGHWAY_DEFINITIONS})
target_link_options(conformance PRIVATE -static)

foreach(backend neon_auto neon_float32)
  add_test(NAME ${backend} COMMAND qemu-aarch64 -cpu neoverse-n1 $<TARGET_FILE:conformance> --gtest_filter=*/${backend})
  set_tests_properties(${backend} PROPERTIES FAIL_REGULAR_EXPRESSION "SKIPPED|Running 0 tests")
endforeach()
