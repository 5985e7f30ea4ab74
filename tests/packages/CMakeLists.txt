# A user's project. scripts/check-packages builds it against an installed moiety.
cmake_minimum_required(VERSION 3.25)
project(user CXX)
find_package(moiety 0.1 REQUIRED)

add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE moiety::engine)
add_executable(layer layer.cpp)
target_link_libraries(layer PRIVATE moiety::moe)
add_executable(exchange exchange.cpp)
target_link_libraries(exchange PRIVATE moiety::ep)
