# Only the readers, so that a second compiler has little to build.
set(src ${PROJECT_SOURCE_DIR}/src)
file(GLOB families CONFIGURE_DEPENDS ${src}/model/families/*.cpp)
file(GLOB readers CONFIGURE_DEPENDS ${src}/checkpoint/*.cpp)
list(FILTER readers EXCLUDE REGEX "fingerprint|mapped_table|part_load|weight_loader")
set(base checksum dtype error file_io io_queue)
list(TRANSFORM base REPLACE .+ ${src}/base/\\0.cpp)
add_executable(readers-fuzzer readers_fuzzer.cpp ${readers} ${families} ${base}
               ${src}/model/model_config.cpp ${src}/model/rope.cpp ${src}/moe/moe_config.cpp
               ${src}/ops/encoding.cpp ${src}/ops/panel.cpp)
target_include_directories(readers-fuzzer PRIVATE ${PROJECT_SOURCE_DIR}/include ${src})
target_link_libraries(readers-fuzzer PRIVATE fmt re2 xxhash)

set(corpus ${CMAKE_CURRENT_BINARY_DIR}/corpus)
file(MAKE_DIRECTORY ${corpus})
add_test(NAME readers-fuzzer COMMAND readers-fuzzer -seed=1 -runs=5000 -timeout=10 -verbosity=0
                                     ${corpus} ${CMAKE_CURRENT_SOURCE_DIR}/seeds)
