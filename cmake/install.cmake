include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/moiety)
install(TARGETS ${moiety_layers} moiety_public_engine moiety_public_moe moiety_public_ep moiety-worker EXPORT moiety)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/moiety TYPE INCLUDE)
install(EXPORT moiety NAMESPACE moiety:: FILE moiety-targets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(moiety-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/moiety-config.cmake ${CMAKE_CURRENT_LIST_DIR}/dependencies.cmake
              ${CMAKE_CURRENT_LIST_DIR}/debian-packages.txt ${CMAKE_CURRENT_BINARY_DIR}/moiety-config-version.cmake
        DESTINATION ${package_folder})
