# Installs lib/, include/ and a relocatable package for `find_package(sofa_kernels)`.
include(CMakePackageConfigHelpers)

install(TARGETS sofa_kernels EXPORT sofa_kernels LIBRARY DESTINATION lib)
install(DIRECTORY include/ DESTINATION include)
install(EXPORT sofa_kernels NAMESPACE sofa_kernels:: FILE sofa_kernelsConfig.cmake DESTINATION lib/cmake/sofa_kernels)
write_basic_package_version_file(sofa_kernelsConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/sofa_kernelsConfigVersion.cmake DESTINATION lib/cmake/sofa_kernels)
