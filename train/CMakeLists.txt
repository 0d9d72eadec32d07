add_subdirectory(cpu)
add_subdirectory(data)
add_subdirectory(state)
