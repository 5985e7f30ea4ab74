find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(moiety-tests ${sources})
target_link_libraries(moiety-tests PRIVATE moiety_engine GTest::gtest_main)
add_dependencies(moiety-tests moiety-worker)
gtest_discover_tests(moiety-tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
