# find_package(moiety) gives moiety::engine, moiety::moe and moiety::ep, and the program moiety::worker.
if(TARGET moiety::engine)
  return()
endif()
include(${CMAKE_CURRENT_LIST_DIR}/dependencies.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/moiety-targets.cmake)

# So that a program finds the installed worker, whatever its PATH.
set(moiety_worker_source ${CMAKE_CURRENT_BINARY_DIR}/moiety_installed_worker.cpp)
file(GENERATE OUTPUT ${moiety_worker_source} CONTENT [=[
extern "C" [[gnu::weak]] const char* MoietyInstalledWorker() { return R"($<TARGET_FILE:moiety::worker>)"; }
]=])
set_property(TARGET moiety::engine APPEND PROPERTY INTERFACE_SOURCES ${moiety_worker_source})
