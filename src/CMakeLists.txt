find_package(fmt REQUIRED)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(spdlog REQUIRED)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET hwloc)
pkg_check_modules(re2 REQUIRED IMPORTED_TARGET re2)
pkg_check_modules(zmq REQUIRED IMPORTED_TARGET libzmq cppzmq libsodium)
# Header-only. Its own CMake package would pull in Boost, which it does not need.
find_path(MSGPACK_INCLUDE_DIR msgpack.hpp REQUIRED)
add_library(moiety_msgpack INTERFACE)
target_include_directories(moiety_msgpack SYSTEM INTERFACE ${MSGPACK_INCLUDE_DIR})
target_compile_definitions(moiety_msgpack INTERFACE MSGPACK_NO_BOOST)
# Only the headers: the library is loaded when a rank needs it.
find_path(UCX_INCLUDE_DIR ucp/api/ucp.h REQUIRED)

# One library for each folder, linked to the one below it.
function(moiety_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "ABOVE" "USES")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "_main\\.cpp$")
  add_library(moiety_${name} STATIC ${sources})
  target_link_libraries(moiety_${name} PRIVATE ${layer_USES})
  if(layer_ABOVE)
    target_link_libraries(moiety_${name} PUBLIC moiety_${layer_ABOVE})
  endif()
endfunction()

moiety_layer(base USES PkgConfig::hwloc spdlog::spdlog)
moiety_layer(ops ABOVE base USES hwy::hwy)
moiety_layer(transport ABOVE ops USES moiety_msgpack ${CMAKE_DL_LIBS})
moiety_layer(ep ABOVE transport)
moiety_layer(checkpoint ABOVE ep USES nlohmann_json::nlohmann_json PkgConfig::re2)
moiety_layer(moe ABOVE checkpoint)
moiety_layer(model ABOVE moe)
moiety_layer(engine ABOVE model USES PkgConfig::zmq moiety_msgpack)

# Each of these includes itself once for every instruction set.
file(GLOB kernels ops/cpu/*_kernels.cpp)
set_source_files_properties(${kernels} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(CMAKE_CXX_FLAGS_DEBUG MATCHES "-fsanitize=address")
  # Its hundreds of unrolled tiles take minutes to compile with every check. Their bounds are what matters.
  set_source_files_properties(ops/cpu/gemm_kernels.cpp PROPERTIES COMPILE_OPTIONS
                              "-fno-sanitize=undefined;-fno-sanitize-address-use-after-scope")
endif()

target_include_directories(moiety_base PUBLIC ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(moiety_base PUBLIC fmt::fmt Threads::Threads)
target_compile_definitions(moiety_ops PRIVATE ${MOIETY_HIGHWAY_DEFINITIONS})
target_compile_definitions(moiety_transport PUBLIC MOIETY_VERSION="${PROJECT_VERSION}")
target_include_directories(moiety_transport SYSTEM PRIVATE ${UCX_INCLUDE_DIR})

add_executable(moiety-worker engine/worker/worker_main.cpp)
target_link_libraries(moiety-worker PRIVATE moiety_engine)

# What programs link, moiety::engine, moiety::moe and moiety::ep: the public headers alone.
foreach(name engine moe ep)
  add_library(moiety_public_${name} INTERFACE)
  add_library(moiety::${name} ALIAS moiety_public_${name})
  target_include_directories(moiety_public_${name} INTERFACE ${PROJECT_SOURCE_DIR}/include)
  target_compile_features(moiety_public_${name} INTERFACE cxx_std_20)
  target_link_libraries(moiety_public_${name} INTERFACE $<LINK_ONLY:moiety_${name}>)
endforeach()
target_link_libraries(moiety_public_moe INTERFACE $<LINK_ONLY:moiety_model>)  # For the families.
add_dependencies(moiety_public_engine moiety-worker)
