add_subdirectory(attention)
add_subdirectory(delta_rule)
add_subdirectory(narrow)
add_subdirectory(wide)
