include(GNUInstallDirs)
include(${PROJECT_SOURCE_DIR}/cmake/dependencies.cmake)

# Only the build needs these. msgpack's own CMake package would pull in Boost, and UCX is loaded when a rank
# needs it.
function(moiety_headers name header)
  find_path(${name}_INCLUDE_DIR ${header})
  set(${name}_FOUND ${${name}_INCLUDE_DIR})
  moiety_require(${name})
  include_directories(SYSTEM ${${name}_INCLUDE_DIR})
endfunction()

moiety_headers(cppzmq zmq.hpp)
moiety_headers(json nlohmann/json.hpp)
moiety_headers(msgpack msgpack.hpp)
moiety_headers(ucx ucp/api/ucp.h)
add_compile_definitions(MSGPACK_NO_BOOST)

# One library for each folder, linked to the one below it.
function(moiety_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "ABOVE" "USES")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "_main\\.cpp$|/ops/cuda/[a-z_]+\\.cpp$")
  add_library(moiety_${name} STATIC ${sources})
  target_link_libraries(moiety_${name} PRIVATE ${layer_USES})
  if(layer_ABOVE)
    target_link_libraries(moiety_${name} PUBLIC moiety_${layer_ABOVE})
  endif()
  set(moiety_layers ${moiety_layers} moiety_${name} PARENT_SCOPE)
endfunction()

moiety_layer(base USES PkgConfig::hwloc PkgConfig::xxhash spdlog::spdlog)
moiety_layer(ops ABOVE base USES hwy::hwy)
moiety_layer(transport ABOVE ops USES ${CMAKE_DL_LIBS})
moiety_layer(ep ABOVE transport)
moiety_layer(checkpoint ABOVE ep USES Iconv::Iconv PkgConfig::re2)
moiety_layer(moe ABOVE checkpoint)
moiety_layer(model ABOVE moe)
moiety_layer(engine ABOVE model USES PkgConfig::zmq)

if(MOIETY_HAS_CUDA)
  include(${PROJECT_SOURCE_DIR}/cmake/cuda.cmake)
endif()

# Each of these includes itself once for every instruction set.
file(GLOB kernels ops/cpu/*_kernels.cpp)
set_source_files_properties(${kernels} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(CMAKE_CXX_FLAGS_DEBUG MATCHES "-fsanitize=")
  # The sanitizer builds are not optimised, so that they compile sooner. The kernels would then run too slowly.
  target_compile_options(moiety_ops PRIVATE -O1)
  # The hundreds of unrolled GEMM tiles take minutes to compile with every check. Their bounds are what matters.
  set_source_files_properties(ops/cpu/float_gemm_kernels.cpp ops/cpu/integer_gemm_kernels.cpp PROPERTIES COMPILE_OPTIONS
                              "-fno-sanitize=undefined;-fno-sanitize-address-use-after-scope")
endif()

set(public_headers $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(moiety_base PUBLIC ${public_headers} $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_link_libraries(moiety_base PUBLIC fmt::fmt Threads::Threads)
target_compile_definitions(moiety_ops PRIVATE ${MOIETY_HIGHWAY_DEFINITIONS})
target_compile_definitions(moiety_transport PUBLIC MOIETY_VERSION="${PROJECT_VERSION}")

add_executable(moiety-worker engine/worker/worker_main.cpp)
target_link_libraries(moiety-worker PRIVATE moiety_engine)
add_executable(moiety::worker ALIAS moiety-worker)
set_target_properties(moiety-worker PROPERTIES EXPORT_NAME worker)

# What programs link, moiety::engine, moiety::moe and moiety::ep: the public headers alone.
foreach(name engine moe ep)
  add_library(moiety_public_${name} INTERFACE)
  add_library(moiety::${name} ALIAS moiety_public_${name})
  target_include_directories(moiety_public_${name} INTERFACE ${public_headers})
  set_target_properties(moiety_public_${name} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(moiety_public_${name} INTERFACE cxx_std_20)
  target_link_libraries(moiety_public_${name} INTERFACE $<LINK_ONLY:moiety_${name}>)
endforeach()
target_link_libraries(moiety_public_moe INTERFACE $<LINK_ONLY:moiety_model>)  # For the families.
add_dependencies(moiety_public_engine moiety-worker)

if(PROJECT_IS_TOP_LEVEL AND NOT MOIETY_PYTHON)
  include(${PROJECT_SOURCE_DIR}/cmake/install.cmake)
endif()
