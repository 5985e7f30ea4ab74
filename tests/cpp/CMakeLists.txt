find_package(GTest REQUIRED)
include(GoogleTest)

function(moiety_tests name folder library)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(${name} ${sources})
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE ${library} GTest::gtest_main)
  target_compile_options(${name} PRIVATE $<$<CONFIG:Release>:-O1>)  # Builds in half the time.
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES LABELS ${name}
                       ENVIRONMENT MOIETY_CUDA_DRIVER=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/libcuda-emulator.so)
endfunction()

moiety_tests(moiety-tests ${CMAKE_CURRENT_SOURCE_DIR} moiety_engine)
add_dependencies(moiety-tests moiety-worker)
# Apart, which shows that the library needs nothing above it.
moiety_tests(moiety-ep-tests ep moiety_ep)

# Never built here: it puts the fuzzer's source before clang-tidy.
add_library(fuzzer-source OBJECT EXCLUDE_FROM_ALL ../fuzz/readers_fuzzer.cpp)
target_link_libraries(fuzzer-source PRIVATE moiety_model)
